"""Choosing each tensor's range, and predicting the damage of rounding it, from the model's gradients.

An error in a value does damage in proportion to the squared gradient there. So a histogram of a tensor's
values, weighted by their squared gradients, gives the damage of any range.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from thinner.core.progress import track
from thinner.quantization.qdq.graph import Feed, OnnxGraph
from thinner.quantization.qdq.layers import Layer, find_layers

Form: TypeAlias = Literal["shifted", "symmetric", "signed", "narrow"]
"""A shifted range has any zero point. A symmetric one has none, and is signed only if it must be. A narrow
one is signed, and keeps the data within seven bits, as the second operand of a product needs."""
Run: TypeAlias = Callable[[Feed], list[Tensor]]
Objective: TypeAlias = Callable[[Run], Tensor]
"""Runs a batch through a graph, and returns a random projection of the outputs, as `Probe` does."""

_BINS = 2**16
_VALUES = torch.arange(_BINS, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).double()
"""A value's bin is its bfloat16, so a histogram needs no range beforehand."""
_SHARES = torch.logspace(0, -6, 49, base=2, dtype=torch.float64)
"""The shares of each extreme that are tried as the end of a range."""
_CLIPPING = 8.0
"""Clipping counts this many times its squared error, as its errors add up and other data goes further."""
_PRIOR = 0.02
"""Each value weighs at least this share of the mean, since a few gradients can miss that it matters."""
_BLIND = 1e-30
"""The weight of a value that no gradient reaches."""


class Range(NamedTuple):
    """A tensor's grid: whole multiples of `scale`, from `low` to `high` of them."""

    scale: float
    low: int
    high: int
    signed: bool
    damage: float


@dataclass
class Sensitivity:
    """What rounding would do to a graph's activations and weights."""

    histograms: dict[str, tuple[Tensor, Tensor]]
    """Each tensor's distinct values, and the squared gradients at each."""
    weights: dict[str, Tensor]
    """For each weight, the sum of its squared gradients at each of its scales."""

    def range_of(self, name: str, form: Form, ceiling: float = torch.inf) -> Range:
        """Return the range of that form with the least damage, for the values up to a `ceiling`."""
        values, weights = self.histograms[name]
        low, high = min(float(values.min()), 0.0), max(min(float(values.max()), ceiling), 0.0)
        signed = form in ("signed", "narrow") or (form == "symmetric" and low < 0)
        lows, highs = (
            (max(-low, high) * _SHARES * sign for sign in (-1, 1))
            if signed
            else (low * _SHARES, high * _SHARES)
        )
        below = (lows[:, None] - values).clamp(min=0).square() @ weights
        above = (values - highs[:, None]).clamp(min=0).square() @ weights
        steps = (highs - lows[:, None]) / (128 if form == "narrow" else 254 if signed else 255)
        damage = _CLIPPING * (below[:, None] + above) + weights[values != 0].sum() * steps.square() / 12
        if signed:
            steps, damage, lows = (t.diagonal()[:, None] for t in (steps, damage, lows.diag()))
        i, j = divmod(int(damage.argmin()), damage.shape[1])
        scale = max(float(steps[i, j]), 1e-20) if high > low else 1.0
        first = -128 if signed else round(float(lows[i]) / scale)
        return Range(scale, first, first + 255, signed, float(damage[i, j]))


def measure_sensitivity(
    graph: OnnxGraph,
    tensors: Collection[str],
    axes: dict[str, int],
    objectives: Sequence[Objective],
    samples: int,
) -> Sensitivity:
    """Differentiate each objective by some tensors, and by the weights whose scales run along `axes`.

    What feeds an op without a gradient, such as an LSTM, is kept for its own sake, like an output.
    """
    counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(_BINS, dtype=torch.float64))
    weights = {name: torch.zeros(graph.constants[name].shape[axis]) for name, axis in axes.items()}
    generator = torch.Generator().manual_seed(0)
    centred = {
        n: layer for n, layer in find_layers(graph).items() if layer.can_change and layer.bias is not None
    }

    def count(name: str, x: Tensor, gradient: Tensor) -> None:
        squares = gradient.flatten().square()
        squares += _PRIOR * squares.mean().nan_to_num(0, 0, 0)
        counts[name] += _bins(x).bincount(squares, _BINS).nan_to_num(0, 0, 0).cpu()

    def run(feed: Feed) -> list[Tensor]:
        values = leaves | {x: t.detach().requires_grad_(t.is_floating_point()) for x, t in feed.items()}
        unseen = set(tensors)
        for node in graph.nodes:
            read = {name: values[name] for name in node.reads if name in values}
            for name in unseen.intersection(read):
                unseen.remove(name)
                if (x := read[name]).numel():
                    counts[name] += (
                        _BLIND * _bins(torch.stack(x.detach().aminmax())).bincount(None, _BINS).double().cpu()
                    )
                    x.requires_grad_().register_hook(partial(count, name, x.detach()))
            if node in centred and node.inputs[1] in leaves:
                values[node.inputs[2]] = _centred_bias(
                    centred[node], values[node.inputs[0]], leaves[node.inputs[1]]
                )
            graph.step(node, values)
            results = [values[name] for name in node.outputs if name in values]
            if any(y.is_floating_point() and not y.requires_grad for y in results):
                ends.extend(_projection(x, generator) for x in read.values() if x.requires_grad)
        return [values[name] if name in values else graph.constants[name] for name in graph.outputs]

    for objective in track(objectives, "Choosing ranges"):
        leaves = {name: graph.constants[name].detach().requires_grad_() for name in axes}
        ends: list[Tensor] = []
        with torch.enable_grad():
            torch.stack([objective(run), *ends]).sum().backward()
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                weights[name] += leaf.grad.square_().movedim(axes[name], 0).flatten(1).sum(1).cpu() / samples

    def filled(name: str) -> tuple[Tensor, Tensor]:
        kept = (counts[name] > 0) & _VALUES.isfinite()
        kept[0] = True
        return _VALUES[kept], counts[name][kept] / samples

    return Sensitivity({name: filled(name) for name in tensors}, weights)


def extremes_only(graph: OnnxGraph, tensors: Collection[str], feed: Feed) -> Sensitivity:
    """Return a stand-in for a model that will only be timed, which gets each tensor's signs right."""
    histograms = {}

    def watch(name: str, x: Tensor) -> None:
        if name in tensors:
            values = torch.stack(torch.cat([x.flatten(), x.new_zeros(1)]).aminmax()).nan_to_num(0, 1, -1)
            histograms[name] = values.double().cpu(), torch.full([2], _BLIND, dtype=torch.float64)

    graph.run(feed, watch)
    return Sensitivity(histograms, {})


def _centred_bias(layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
    """Return a layer's bias, as if it made up for what any change of the weight does to the mean output."""
    means = (
        x.detach().mean([axis for axis in range(x.ndim) if axis != layer.axis % x.ndim])
        if x.ndim > 1
        else x.detach()
    )
    shift = (
        weight.reshape(layer.matrices().shape).sum(3) @ means.view(layer.groups, -1, 1).nan_to_num(0, 0, 0)
    ).flatten()
    return layer.graph.constants[layer.node.inputs[2]] + (shift.detach() - shift)


def _bins(x: Tensor) -> Tensor:
    return x.bfloat16().flatten().view(torch.uint16).int()


def _projection(x: Tensor, generator: torch.Generator) -> Tensor:
    """Project a tensor at random, so that its damage is its squared error as a share of its power."""
    signs = (torch.randint(2, x.shape, generator=generator) * 2 - 1).to(x)
    power = x.detach().square().nan_to_num(0, 0, 0).sum() / max(len(x) if x.ndim else 1, 1)
    return (x * signs).sum() / power.sqrt().clamp(min=1e-15)
