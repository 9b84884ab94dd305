"""The passes that may run in bfloat16, and the sample's layout."""

import pytest
import torch
from torch import nn

import thinner
from thinner.calibration import bfloat16
from thinner.calibration.bfloat16 import Bfloat16Products, bfloat16_pays
from thinner.calibration.sample import draw
from thinner.core.outputs import Outputs


@pytest.fixture
def always_long(monkeypatch):
    monkeypatch.setattr(bfloat16, "_LONG_PASS", 0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8))


def pays(model, data):
    sample = draw(model.eval(), data)
    return bfloat16_pays(model, sample, Outputs.of(model, sample.fitting, None))


def test_only_large_layers_are_rounded_and_they_hand_on_float32():
    model, x = wide(), torch.randn(64, 256)
    with Bfloat16Products():
        large, small, few_rows = model[0](x), model[4](x), model[0](x[:4])
    assert large.dtype == torch.float32 and 0 < torch.dist(large, model[0](x)) < 0.01 * large.norm()
    assert torch.equal(small, model[4](x)) and torch.equal(few_rows, model[0](x[:4]))


def test_a_short_pass_stays_exact():
    assert not pays(wide(), list(torch.randn(4, 64, 256)))


@pytest.mark.usefixtures("always_long")
def test_inputs_that_vary_little_about_their_mean_stay_exact():
    model, data = wide(), torch.randn(4, 64, 256)
    assert pays(model, list(data))
    model[0].bias.data -= 1000 * model[0].weight.data.sum(1)
    assert not pays(model, list(data + 1000))


def test_calibrating_in_bfloat16_gives_as_good_a_model(request):
    model = wide()
    data = list(torch.randn(16, 64, 24) @ torch.randn(24, 256))
    exact = thinner.compress(model, data, macs=0.3)
    request.getfixturevalue("always_long")
    rough = thinner.compress(model, data, macs=0.3)
    assert {parameter.dtype for parameter in rough.model.parameters()} == {torch.float32}
    assert not torch.equal(rough.model(data[0]), exact.model(data[0]))
    assert rough.report.agreement.damage < 1.15 * exact.report.agreement.damage


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()), True),
        (nn.Conv2d(3, 4, 3), False),
        (Viewing(3, 4, 3), False),
        (nn.Sequential(nn.Conv2d(3, 4, 1, 2), nn.Flatten()), False),
    ],
    ids=["classifier", "map", "view", "strided 1x1"],
)
def test_images_go_channels_last_only_where_that_is_safe(model, changes):
    sample = draw(model, list(torch.randn(2, 8, 3, 8, 8)))
    before = sample.fitting[0].args[0]
    sample.lay_out_for(model)
    after = sample.fitting[0].args[0]
    assert torch.equal(before, after) and after.is_contiguous() != changes
