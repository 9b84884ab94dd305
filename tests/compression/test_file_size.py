"""A budget in the bytes of the served file."""

import pytest
import torch
from torch import nn

import thinner
from thinner.core.errors import BudgetError


def mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
    return model.eval(), list(torch.randn(8, 64, 32))


def test_the_saved_weights_fit(tmp_path):
    thinner.compress(*mlp(), max_bytes="40 kB", steps=2).save(tmp_path / "small")
    assert 36_000 < (tmp_path / "small" / "weights.safetensors").stat().st_size <= 40_000


@pytest.mark.parametrize(("limit", "is_cut"), [(40_000, False), (20_000, True)])
def test_an_int8_file_is_cut_only_if_it_must_be(limit, is_cut, tmp_path, clock):
    pytest.importorskip("onnxruntime")
    result = thinner.compress(*mlp(), max_bytes=limit, precision="int8")
    assert result.export(tmp_path / "model.onnx").bytes == result.report.after.bytes <= limit
    assert bool(result.report.parts) == is_cut


@pytest.mark.parametrize(
    ("size", "words"), [(100, "within reach"), ("big", "such as"), (-1, "such as"), (True, "such as")]
)
def test_bad_sizes_are_refused(size, words):
    with pytest.raises(BudgetError, match=words):
        thinner.compress(*mlp(), max_bytes=size)
