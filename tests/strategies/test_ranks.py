"""CP, Tucker-2, and the rules that choose ranks."""

from itertools import product
from math import prod

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compression.models import mlp, noise
from tests.strategies.contexts import context_for
from thinner.calibration.moments import Moments
from thinner.core.batches import as_example
from thinner.graph import Graph
from thinner.graph.layers import find_layers
from thinner.strategies.ranks import (
    VBMF,
    at_level,
    mapped,
    measured,
    neighbours,
    ranked,
    signal_rank,
    spectral,
)
from thinner.transforms.lowrank import CP, Tucker2, analyse, factorize
from thinner.transforms.lowrank.tucker import tucker2


@pytest.fixture(autouse=True)
def _no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def factorized(conv, x, form, rank):
    """The factorized model, and the kernel that its factors amount to."""
    model = nn.Sequential(conv).eval()
    (layer,) = find_layers(Graph(model, as_example(model, x)))
    outputs, inputs = layer.matrix(model).shape
    found = analyse(model, layer, Moments(torch.zeros(inputs), torch.eye(inputs), torch.eye(outputs)))[form]
    factorize(model, layer, found, rank)
    return model, found.product(found.factors(rank)).view_as(conv.weight)


@pytest.mark.parametrize(
    ("form", "weights"), [(CP, 4 * (6 + 3 + 5 + 8)), (Tucker2, 6 * 4 + 15 * 4 * 4 + 4 * 8)]
)
def test_the_factors_equal_a_convolution_with_the_rebuilt_kernel(form, weights):
    geometry = {"stride": (2, 3), "padding": (1, 3), "dilation": (2, 1)}
    conv, x = nn.Conv2d(6, 8, (3, 5), **geometry), torch.randn(2, 6, 13, 11)
    model, kernel = factorized(conv, x, form, 4)
    assert torch.allclose(model(x), F.conv2d(x, kernel, conv.bias, **geometry), atol=1e-5)
    assert sum(p.numel() for p in model.parameters()) == weights + 8


@pytest.mark.parametrize("sides", [(3,), (3, 3), (3, 2, 3)])
def test_cp_finds_a_planted_rank(sides):
    conv = getattr(nn, f"Conv{len(sides)}d")(8, 10, sides)
    for_each = (torch.cartesian_prod(*map(torch.randn, conv.weight.shape)).prod(1) for _ in range(3))
    conv.weight.copy_(sum(for_each).view_as(conv.weight))
    kernel = factorized(conv, torch.randn(1, 8, *sides), CP, 3)[1]
    assert (kernel - conv.weight).norm() < 0.02 * conv.weight.norm()


def test_tucker2_is_exact_at_planted_ranks_and_hooi_improves_on_hosvd():
    def error(kernel, **options):
        inward, core, outward = tucker2(kernel, 3, 5, **options)
        assert sum(part.numel() for part in (inward, core, outward)) == 8 * 3 + 9 * 3 * 5 + 5 * 12
        return (torch.einsum("sp,qpk,tq->tsk", inward, core, outward) - kernel).norm() / kernel.norm()

    assert error(torch.einsum("sp,qpk,tq->tsk", *map(torch.randn, [(8, 3), (5, 3, 9), (12, 5)]))) < 1e-5
    assert error(kernel := torch.randn(12, 8, 9)) < error(kernel, sweeps=0)


@pytest.mark.parametrize("rank", [0, 3, 11])
def test_vbmf_finds_a_planted_rank_at_any_scale(rank):
    matrix = torch.randn(40, rank) @ torch.randn(rank, 90) + 0.5 * torch.randn(40, 90)
    for same in (matrix, 1e-4 * matrix, 300 * matrix.T):
        assert signal_rank(torch.linalg.svdvals(same.double()).numpy(), 90) == rank


def test_vbmf_gives_planted_ranks_at_their_own_cost():
    model = mlp(40, 40, 40)
    for layer, rank in ((model[0], 3), (model[2], 9)):
        layer.weight.mul_(0.1).add_(torch.randn(40, rank) @ torch.randn(rank, 40) / 6)
    assert list(VBMF().propose(context_for(model, noise(64, 40), "rank"), 0.3).sizes.values()) == [3, 9]


def test_enc_map_favours_flat_spectra_and_takes_the_highest_level():
    model = mlp(32, 32, 32)
    model[0].weight.copy_(torch.eye(32))
    model[2].weight.copy_((0.7 ** torch.arange(32)).diag())
    context = context_for(model, noise(64, 32), "rank")
    offer, curves = context.offer, spectral(context)
    sizes = mapped(offer, curves, 0.5)
    flat, steep = sizes.values()
    assert flat > 2 * steep and offer.cost(sizes) <= 0.5
    level = min(y[offer.sizes[layer] == sizes[layer]][0] for layer, y in curves.items())
    assert offer.cost(at_level(offer, curves, np.nextafter(level, 1))) > 0.5


@pytest.mark.parametrize("metric", ["combined", "spectral", "measured"])
def test_enc_search_equals_enumeration(metric):
    context = context_for(mlp(30, 40, 50, 20), noise(64, 30), "rank")
    offer, curves = context.offer, (spectral(context), measured(context))
    moves = neighbours(offer, mapped(offer, curves[0], 0.5))

    def merit(sizes):
        ap, am = (prod(y[part][offer.sizes[part] == n][0] for part, n in sizes.items()) for y in curves)
        return {"combined": ap * offer.cost(sizes) + am, "spectral": ap, "measured": am}[metric]

    allowed = [a | b | c for a, b, c in product(*moves) if offer.cost(a | b | c) <= 0.5]
    found = ranked(offer, moves, curves, 0.5, metric)
    assert len(allowed) > 20
    assert list(map(merit, found)) == pytest.approx(sorted(map(merit, allowed), reverse=True))
