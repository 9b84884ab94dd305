"""Each mistake is named before calibration starts."""

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import digits, mlp, noise, same_state, trained, unlabelled


@pytest.fixture(autouse=True)
def no_long_work(monkeypatch):
    monkeypatch.setattr(
        "thinner.transforms.calibrator.gather", lambda *a, **k: pytest.fail("calibration began")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"macs": 0.5, "params": 0.5}, "several budgets"),
        *(({"macs": share}, r"in \(0, 1\]") for share in (0, -1, 50, float("nan"), "half", True)),
        ({"macs": 1e-5}, r"smallest model within reach keeps 0\.\d+ of the MACs"),
        ({"macs": 0.5, "ignore": "blcks.0"}, "Closest: 'blocks.0'"),
        ({"macs": 0.5, "ignore": "*"}, "nothing to cut"),
        ({"macs": 0.5, "method": "l1"}, "Closest: 'l1-norm'"),
        ({"macs": 0.5, "method": "svd", "using": "channels"}, "works on rank"),
        ({"macs": 0.5, "using": "chanels"}, "Closest: 'channels'"),
        ({"macs": 0.5, "steps": -1}, "steps must be"),
        ({"macs": 0.5, "steps": 4, "train_on": "toaster"}, "no device"),
        ({"macs": 0.5, "steps": 4, "train_on": "cpu", "method": "slimming"}, "trains where the model is"),
        ({"macs": 0.5, "outputs": "logit"}, "no output 'logit'"),
        ({"macs": 0.5, "eval_data": [torch.ones(2, 1, 8, 8)]}, "integer labels"),
        ({"macs": 0.5, "eval_data": [(torch.ones(1, 1, 8, 8), torch.tensor([10]))]}, "Label 10"),
        ({"max_drop": 1, "metric": "top-1"}, "needs data to score on"),
        ({"max_drop": -1}, "at least 0"),
        ({"max_drop": 1, "eval_data": [], "metric": lambda m, d: 0}, "higher_is_better"),
        ({"macs": 0.5, "eval_data": [], "metric": "top1"}, "Closest: 'top-1'"),
    ],
)
def test_options(options, message):
    model = trained()
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.compress(model, unlabelled(), **options)
    assert same_state(model, trained())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (torch.ones(4, 1, 8, 8), "iterable of batches"),
        ([torch.ones(4, 3, 8, 8)], "rejects its input.*'stem'"),
        ([torch.ones(4, 1, 8, 8), torch.ones(4, 2, 4, 4)], "rejects its input"),
        ([torch.ones(4, 1, 8, 8).double()], "float64"),
        ([torch.ones(4, 1, 8, 8), torch.full((4, 1, 8, 8), torch.nan)], "NaN"),
        ([(torch.ones(4, 1, 8, 8),) * 3], "ambiguous"),
        (["text"], "no tensor"),
    ],
)
def test_data(data, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.compress(trained(), data, macs=0.5)


def test_weights_and_outputs_must_be_finite():
    model = trained()
    model.blocks[0].conv1.weight.data[0] = torch.inf
    with pytest.raises(thinner.ThinnerError, match=r"blocks\.0\.conv1\.weight.*infinity"):
        thinner.compress(model, digits()[0], macs=0.5)
    model = nn.Sequential(mlp(4, 8, 4), nn.Threshold(1e9, float("inf")))
    with pytest.raises(thinner.ThinnerError, match=r"output.*infinity"):
        thinner.compress(model, noise(8, 4), macs=0.5)


@pytest.mark.parametrize("model", [nn.ReLU(), nn.Linear(4, 1)])
def test_nothing_to_cut(model):
    with pytest.raises(thinner.ThinnerError, match="nothing to cut"):
        thinner.compress(model, noise(8, 4), macs=0.5)
