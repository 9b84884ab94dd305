import pytest
import torch
from torch import nn

import thinner
from thinner.calibration.moments import Moments
from thinner.core.batches import Batch
from thinner.core.state import clone
from thinner.graph import Graph
from thinner.graph.layers import Window, find_layers
from thinner.transforms.lowrank import LowRank, Separable, SpatialSplit, analyse, factorize

THREE = Window((3, 3), (1, 1), (1, 1), (1, 1))


def random_moments(outputs, inputs):
    a, g = (torch.randn(3 * n, n, dtype=torch.float64) for n in (inputs, outputs))
    return Moments(torch.zeros(inputs), a.T @ a, g.T @ g)


@pytest.mark.parametrize("shape", [(7, 12), (12, 7)])
def test_svd_loses_the_dropped_singular_values(shape):
    torch.manual_seed(0)
    weight = torch.randn(shape, dtype=torch.float64)
    plain = Moments(torch.zeros(shape[1]), *(torch.eye(n, dtype=torch.float64) for n in shape[::-1]))
    first, second = LowRank(weight, plain, Window()).factors(3)
    assert first.numel() + second.numel() == 3 * sum(shape)
    assert (weight - second @ first).square().sum() == pytest.approx(
        torch.linalg.svdvals(weight)[3:].square().sum()
    )

    form = LowRank(weight, random_moments(*shape), Window())
    assert form.moments.damage(weight - form.product(form.factors(3))) == pytest.approx(form.lost[3:].sum())


def test_the_split_is_exact_at_a_planted_rank():
    torch.manual_seed(0)
    weight = torch.einsum("orj,rci->ocij", torch.randn(6, 2, 3), torch.randn(2, 5, 3)).flatten(1).double()
    form = SpatialSplit(weight, random_moments(6, 45), THREE)
    assert form.lost[2:].sum() < 1e-9 * form.lost.sum()
    assert torch.allclose(form.product(form.factors(2)), weight, atol=1e-4)


def test_alternating_improves_the_split(monkeypatch):
    torch.manual_seed(0)
    form = SpatialSplit(torch.randn(6, 45, dtype=torch.float64), random_moments(6, 45), THREE)
    improved = form.moments.damage(form.weight - form.product(form.factors(5)))
    monkeypatch.setattr("thinner.transforms.lowrank.spatial._ALTERNATIONS", 0)
    assert improved < 0.99 * form.moments.damage(form.weight - form.product(form.factors(5)))


def test_the_separable_form_finds_a_planted_rank():
    torch.manual_seed(0)
    factors = (torch.randn(size, 4, dtype=torch.float64) for size in (8, 5, 9))
    form = Separable(torch.einsum("or,cr,kr->ock", *factors).flatten(1), random_moments(8, 45), THREE)
    assert form.moments.damage(form.weight - form.product(form.factors(4))) < 1e-3 * form.lost.sum()


def test_the_separable_estimate_is_near_the_damage_and_falls_with_the_rank():
    torch.manual_seed(0)
    form = Separable(torch.randn(16, 144, dtype=torch.float64), random_moments(16, 144), THREE)
    assert (form.lost >= 0).all()
    for rank in (8, 14, 24):
        damage = form.moments.damage(form.weight - form.product(form.factors(rank)))
        assert 0.5 < form.lost[rank:].sum() / damage < 2


@pytest.mark.parametrize(
    ("kind", "geometry", "sides"),
    [
        (nn.Conv1d, {"kernel_size": 5, "stride": 2, "padding": 3}, (31,)),
        (
            nn.Conv2d,
            {"kernel_size": (3, 5), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)},
            (13, 14),
        ),
        (nn.Conv3d, {"kernel_size": 3, "padding": 1}, (5, 6, 7)),
    ],
)
def test_separable_factors_equal_the_rebuilt_kernel(kind, geometry, sides):
    torch.manual_seed(0)
    model, x = nn.Sequential(kind(6, 7, **geometry)), torch.randn(2, 6, *sides)
    (layer,) = find_layers(Graph(model, Batch((x,))))
    a, g = torch.eye(6 * layer.area), torch.eye(7)
    form, small = analyse(model, layer, Moments(torch.zeros(len(a)), a, g))[Separable], clone(model)
    factorize(small, layer, form, 5)
    layer.set_matrix(model, form.product(form.factors(5)))
    assert torch.allclose(small(x), model(x), atol=1e-4)


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": (3, 5), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)},
        {"kernel_size": (3, 3), "stride": (1, 3), "padding": (2, 1), "dilation": (2, 1)},
        {"kernel_size": (3, 3), "padding": "same"},
    ],
)
@pytest.mark.parametrize("equation", ["orj,rci->ocij", "or,rcij->ocij"])
def test_factors_keep_a_convolutions_geometry(geometry, equation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(12, 16, **geometry))
    sizes = dict(zip("ocijr", (*model[0].weight.shape, 2), strict=True))
    factors = [
        torch.randn([sizes[letter] for letter in term]) for term in equation.partition("->")[0].split(",")
    ]
    model[0].weight.data = torch.einsum(equation, *factors)
    small = thinner.compress(model, [torch.randn(16, 12, 13, 14) + 1], macs=0.4, method="svd").model
    x = torch.randn(2, 12, 17, 19)
    assert torch.allclose(small(x), model(x), atol=2e-2)
