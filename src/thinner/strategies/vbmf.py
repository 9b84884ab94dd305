"""Ranks from variational Bayesian matrix factorization."""

from math import ceil
from typing import ClassVar

import numpy as np
import torch

from thinner.graph.layers import Layer
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext
from thinner.strategies.strategy import Strategy
from thinner.transforms.lowrank import SpatialSplit

_VARIANCES = 512
"""So many noise variances are tried between the bounds. The objective has several minima."""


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
