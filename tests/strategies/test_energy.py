"""Energy as a budget."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import thinner
from tests.compression.models import mlp, noise, trained, unlabelled
from thinner.compression.meter import bilinear


def analytic(model, x):
    """The model of the manual, from hooks."""
    spent = []

    def add(layer, args, y):
        moved = args[0].numel() + layer.weight.numel() + y.numel()
        spent.append(y.numel() * layer.weight[0].numel() + 200 * moved)

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(add)
    model(x)
    return sum(spent)


@pytest.mark.parametrize("method", [None, "energy-aware", "cp", "enc-map"])
def test_the_analytic_budget_is_met(method):
    result, x = thinner.compress(trained(), unlabelled(2), energy=0.6, method=method), unlabelled()[0][:1]
    assert 0.55 <= analytic(result.model, x) / analytic(trained(), x) <= 0.6
    assert any("analytic model" in note for note in result.report.notes)


@pytest.mark.parametrize("method", ["ecc-energy", "width-mult", "svd"])
def test_a_meter_has_the_last_word(method):
    def meter(model, example):  # a square root, which the bilinear model cannot follow
        with FlopCounterMode(display=False) as counter:
            example.run(model)
        return counter.get_total_flops() ** 0.5

    model = mlp(24, 64, 64, 4)
    result = thinner.compress(model, noise(32, 24), energy=0.55, meter=meter, method=method)
    assert 0.48 <= meter(result.model, result.example) / meter(model, result.example) <= 0.55
    assert any("by your meter" in note for note in result.report.notes)


def test_the_meter_is_handed_copies():
    def meter(model, example):
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        return sum(p.numel() for p in model.parameters())

    result = thinner.compress(mlp(8, 32, 4), noise(32, 8), energy=0.7, meter=meter)
    assert result.report.agreement.damage < 1


def test_the_fit_recovers_planted_coefficients_and_is_never_negative():
    random = np.random.default_rng(0)
    s = random.integers(1, 64, (60, 5))
    products, planted = s[:, :-1] * s[:, 1:], np.array([3.0, 0.0, 0.5, 7.0])
    idle, rates = bilinear(products, 900 + products @ planted)
    assert idle == pytest.approx(900, rel=1e-3) and rates == pytest.approx(planted, abs=1e-3)
    for _ in range(10):
        idle, rates = bilinear(products, products @ planted + random.normal(0, 4000, 60))
        assert idle >= 0 and (rates >= 0).all()
