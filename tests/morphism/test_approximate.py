import pytest
import torch
from torch import nn

import thinner
from tests.graph.nets import conv
from tests.morphism.models import gap, images, labelled, lively, resnet, weights
from thinner import Batch
from thinner.core.digests import digest_weights
from thinner.graph.costs import count_macs


@pytest.mark.parametrize(
    ("how", "at"),
    [("prune", "one.1.conv1"), ("remove", "one.1"), ("remove", "one.1.conv2"), ("separable", "two.0.conv2")],
)
def test_the_cost_falls_and_repair_narrows_the_gap(how, at, tmp_path):
    model, data = resnet(), labelled()
    rough, fitted, repaired = (
        thinner.morph(model, images(), "approx-morph", how=how, at=at, **options)
        for options in ({}, {"data": data}, {"data": data, "steps": 12})
    )
    x = torch.cat([x for x, _ in data])
    gaps = [(child(x) - model(x)).square().mean() for child in (repaired, fitted, rough)]
    assert weights(repaired) == weights(rough) < weights(model) and gaps[0] < 1.001 * gaps[1] < gaps[2]
    assert torch.equal(rough.stem[0].weight, model.stem[0].weight)
    thinner.save(repaired, tmp_path / "child")
    assert gap(thinner.load(tmp_path / "child", resnet()), repaired) == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("how", ["prune", "remove", "separable"])
def test_a_fit_keeps_modes_flags_and_what_is_ignored(how, dtype):
    model, data = resnet().to(dtype).train().requires_grad_(False), [x.to(dtype) for x, _ in labelled()]
    for given in (None, data):
        child = thinner.morph(model, data[0], "approx-morph", how=how, at="one.1", data=given, ignore="two")
        assert all(m.training for m in child.modules()) and weights(child) < weights(model)
        assert all(p.dtype == dtype and not p.requires_grad for p in child.parameters())
        assert torch.equal(child.stem[1].running_mean, model.stem[1].running_mean)
        assert digest_weights(child.two) == digest_weights(model.two)


def test_a_separable_weight_is_recovered():
    model = lively(nn.Sequential(conv(3, 5, 3)))
    model[0].weight.data = images(5, 3, 1, 1) * images(1, 3, 3, 3)
    child = thinner.morph(model, images(), "approx-morph", how="separable", at="0", share=0.55)
    assert child[0][1].groups == 3 and gap(child, model) < 0.01 * model(images()).abs().max()


def test_a_strided_layer_loses_its_share_of_the_macs():
    model, x = nn.Sequential(nn.Conv2d(8, 16, 4, stride=4)), torch.randn(2, 8, 8, 8)
    child = thinner.morph(model, x, "approx-morph", how="separable", at="0")
    assert 0.4 < count_macs(child, Batch((x,))) / count_macs(model, Batch((x,))) <= 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say where"),
        ({"at": "one", "steps": 3}, "needs data"),
        ({"at": "stem", "how": "remove"}, "another shape"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.morph(resnet(), images(), "approx-morph", **options)
