"""Strategies that choose ranks from the layers' spectra: ENC, and variational Bayesian factorization."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import groupby
from math import ceil
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from thinner.core.progress import track
from thinner.graph.layers import Layer
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext
from thinner.strategies.offer import Offer, Sizes
from thinner.strategies.strategy import Strategy
from thinner.transforms.lowrank import SpatialSplit

_PAPER = "Efficient Neural Network Compression, Kim 2019"
_PROBES = (0.1, 0.3, 0.6)
"""A layer is measured at these shares of the highest rank that pays."""
_NEAR = (0.7, 0.85, 1.0, 1.15, 1.3)
"""The search tries these multiples of the mapped ranks."""
_BEAM = 8192

Curves = Mapping[Layer, np.ndarray]
"""For each layer, y at each of its ranks on offer. It is 1 for the whole layer."""
_VARIANCES = 512
"""The number of noise variances to try between the bounds. The objective has several minima."""


@register("enc-map", "strategy", paper=_PAPER, needs=("data",))
class EncMap(Strategy):
    """Give every layer the rank at which it reaches one common level, the highest within the budget.

    A layer's level is y(r) = (c(r) - c(1)) / (c(full) - c(1)), with c its cumulative singular values. The
    factors are those of `svd`: a k x k convolution becomes a k x 1 and a 1 x k.
    """

    measured: bool = False
    """Whether y is instead measured, as exp(-added error) with only that layer cut."""

    way: ClassVar[str] = "rank"

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        curves = measured(context) if self.measured else spectral(context)
        return Proposal(mapped(context.offer, curves, share))


@register("enc-search", "strategy", paper=_PAPER, needs=("data",))
class EncSearch(Strategy):
    """Among the ranks near those of `enc-map`, predict the best from per-layer curves, and try the top few.

    Ap and Am are the products of the layers' spectral and measured y. Adjacent layers of equal cost per rank
    move together. Measured accuracy is exp(-added error), which needs no labels. Where the combinations are
    too many to list, only the best partial one at each cost is carried on.
    """

    metric: Literal["combined", "spectral", "measured"] = "combined"
    """What orders the combinations: Ap times the cost plus Am, Ap alone, or Am alone."""
    validated: int = Field(default=20, ge=1)
    """How many of the best are built and evaluated (ENC-Inf). With 1, the prediction stands (ENC-Model)."""

    way: ClassVar[str] = "rank"

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        curves = spectral(context)
        centre = mapped(context.offer, curves, share)
        probed = curves if self.metric == "spectral" else measured(context)
        moves = neighbours(context.offer, centre)
        top = ranked(context.offer, moves, (curves, probed), share, self.metric)[: self.validated]
        best = [Proposal(sizes) for sizes in top if context.offer.cost(sizes) <= share] or [Proposal(centre)]
        return min(track(best, "Validating"), key=lambda found: context.error(context.build(found).model))


def spectral(context: StrategyContext) -> Curves:
    """Return each layer's y from its singular values."""
    curves = {}
    for layer, ranks in context.offer.sizes.items():
        c = spectrum(context, layer)[0].cumsum()
        curves[layer] = (c[ranks - 1] - c[0] + 1e-300) / (c[-1] - c[0] + 1e-300)
    return curves


def measured(context: StrategyContext) -> Curves:
    """Return y from the error with one layer cut, at a few ranks and along straight lines between them."""
    offer, curves, base = context.offer, {}, context.error(context.graph.model)
    for layer, ranks in track(offer.sizes.items(), "Measuring layers"):
        probes = sorted({offer.nearest(layer, share * ranks[1]) for share in _PROBES})
        added = np.array([context.error(context.build(Proposal({layer: r})).model) - base for r in probes])
        kept = np.maximum.accumulate(np.exp(-added.clip(0)))
        curves[layer] = np.interp(ranks, [0, *probes, ranks[0]], [0, *kept, 1])
    return curves


def at_level(offer: Offer, curves: Curves, level: float) -> Sizes:
    """Return each layer's lowest rank that reaches a level."""
    return {layer: int(offer.sizes[layer][y >= level][-1]) for layer, y in curves.items()}


def mapped(offer: Offer, curves: Curves, share: float) -> Sizes:
    """Return the ranks of the highest level within a share."""
    levels = np.unique(np.concatenate([*curves.values()])).clip(max=1)
    over = bisect_left(levels, True, key=lambda level: offer.cost(at_level(offer, curves, level)) > share)
    return at_level(offer, curves, levels[max(over - 1, 0)])


def neighbours(offer: Offer, centre: Sizes) -> list[list[Sizes]]:
    """Return, for each run of layers of equal cost per rank, the ranks that it may take."""

    def per_rank(layer: Layer) -> float:
        high, low = (offer.cost({layer: int(rank)}) for rank in offer.sizes[layer][[1, -1]])
        return round((high - low) / max(offer.sizes[layer][1] - offer.least[layer], 1), 10)

    moves = []
    for _, layers in groupby(centre, per_rank):
        run = list(layers)
        ranks = (tuple(offer.nearest(layer, factor * centre[layer]) for layer in run) for factor in _NEAR)
        moves.append([dict(zip(run, each, strict=True)) for each in dict.fromkeys(ranks)])
    return moves


def ranked(
    offer: Offer, moves: Sequence[Sequence[Sizes]], curves: Sequence[Curves], share: float, metric: str
) -> list[Sizes]:
    """Return the combinations of moves that keep within a share, the best by the metric first."""

    def effect(move: Sizes) -> list[float]:
        ys = [[y[layer][offer.sizes[layer] == rank][0] for layer, rank in move.items()] for y in curves]
        return [offer.cost(move) - offer.cost({}), *np.log(np.clip(ys, 1e-300, 1)).sum(1)]

    def merit(sums: np.ndarray) -> np.ndarray:
        cost, ap, am = sums.T
        combined = np.logaddexp(ap + np.log(cost.clip(1e-300)), am)
        return {"combined": combined, "spectral": ap, "measured": am}[metric]

    sums, picks = np.array([[offer.cost({}), 0, 0]]), np.zeros((1, 0), int)  # cost, ln Ap, ln Am
    for options in moves:
        old, new = np.divmod(np.arange(len(sums) * len(options)), len(options))
        sums, picks = sums[old] + np.array([*map(effect, options)])[new], np.c_[picks[old], new]
        order = np.argsort(-merit(sums), kind="stable")
        if len(order) > _BEAM:  # keep the best at each cost
            _, firsts = np.unique((sums[order, 0] * _BEAM).round(), return_index=True)
            order = order[np.sort(firsts)]
        sums, picks = sums[order], picks[order]
    combinations = []
    for row in picks[sums[:, 0] <= share]:
        chosen = [options[pick] for options, pick in zip(moves, row, strict=True)]
        combinations.append({layer: rank for move in chosen for layer, rank in move.items()})
    return combinations


@register(
    "vbmf",
    "strategy",
    paper="Global Analytic Solution of Fully-observed VB Matrix Factorization, Nakajima 2013",
    needs=("data",),
)
class VBMF(Strategy):
    """Give each layer the rank of the signal that empirical VBMF tells from the noise in its weights.

    The paper knows no budget, so all ranks are then scaled by one factor to meet it. A spectrum so flat that
    no signal stands out, as a classifier's is, counts as of full rank. The factors are those of `svd`: a
    k x k convolution becomes a k x 1 and a 1 x k.
    """

    way: ClassVar[str] = "rank"

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        ranks = {
            layer: signal_rank(*spectrum(context, layer)) or full
            for layer, full in context.offer.whole.items()
        }
        return Proposal(context.offer.scaled(ranks, share))


def spectrum(context: StrategyContext, layer: Layer) -> tuple[np.ndarray, int]:
    """Return the singular values of the matrix that a layer's form splits, and its longer side's length."""
    matrix = layer.matrix(context.graph.model).cpu().double()
    if context.offer.forms[layer] is SpatialSplit:  # (output, column) by (input, row)
        matrix = matrix.unflatten(1, (-1, layer.window.kernel[1])).mT.flatten(0, 1)
    return torch.linalg.svdvals(matrix).numpy(), max(matrix.shape)


def signal_rank(singular: np.ndarray, longer: int) -> int:
    """Return the rank of an L x M matrix, from its L singular values, largest first, and M >= L."""
    if not singular[0]:
        return 0
    a, power = len(singular) / longer, np.square(singular / singular[0]).clip(1e-14)
    u = 2.5129 * a**0.5
    edge, noise = (1 + u) * (1 + a / u), power[ceil(len(power) / (1 + a)) - 1 :]
    x = power / np.geomspace(max(noise[0] / edge, noise.mean()), power.mean(), _VARIANCES)[:, None]
    half = (x.clip(edge) - 1 - a) / 2
    t = half + np.sqrt(half**2 - a)
    objective = x - np.log(x) + (x > edge) * (np.log1p(t) + a * np.log1p(t / a) - t)
    return int((x[objective.sum(1).argmin()] > edge).sum())
