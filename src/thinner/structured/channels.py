"""The units (channels or heads) that a method may remove, their budget, and the layers that read them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinner.calibration.taps import Taps, columns_of, input_rows, positions
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.outputs import outputs_on
from thinner.core.torch_private import child_table
from thinner.core.weights import device_of
from thinner.graph import Graph, Group, Member
from thinner.graph.costs import Counted
from thinner.graph.layers import Layer, find_layers
from thinner.pruning.units import along
from thinner.strategies.offer import Offer, cost_at, slopes
from thinner.strategies.strategy import check_reach


class Slices(NamedTuple):
    """An axis of a tensor, and the unit at each of its positions. A number past the last unit means none."""

    tensor: str
    axis: int
    units: Tensor

    def shaped(self, values: Tensor, ndim: int) -> Tensor:
        """Reshape a value for each position to broadcast against the tensor."""
        return values.view(-1, *[1] * (ndim - self.axis - 1))


class CandidateUnits:
    """The units of some channel groups, which must shrink until the model keeps `share` of its cost.

    A tensor with a value for each unit holds the groups one after another.
    """

    def __init__(self, offer: Offer, groups: Sequence[Group], share: float) -> None:
        self.offer, self.groups, self.share = offer, list(groups), share
        self.graph, self.cost = offer.space.parts.graph, offer.space.cost
        self.reserve(0)
        self.device, self.widths = device_of(self.graph.model), [group.width for group in groups]
        *starts, self.count = accumulate(self.widths, initial=0)
        self.starts = dict(zip(groups, starts, strict=True))
        self.owners = torch.as_tensor(np.repeat(np.arange(len(groups)), self.widths), device=self.device)
        """The number of each unit's group."""
        unit_costs = torch.tensor([*slopes(self.cost, offer.whole).values()], device=self.device)
        unit_costs = unit_costs[[list(offer.whole).index(group) for group in groups]].float().clamp(min=1e-12)
        self.unit_costs = unit_costs[self.owners]
        """What each unit costs in the whole model."""

    def reserve(self, parameters: int) -> None:
        """Leave room in the budget for new parameters, and refuse a budget that cannot be met."""
        rate = self.cost.weights.get("params", 0) if isinstance(self.cost, Counted) else 0
        least = self.offer.cost({group: self.offer.least[group] for group in self.groups})
        check_reach(least + rate * parameters, self.share)
        self.share -= rate * parameters

    def split(self, values: Tensor) -> dict[Group, Tensor]:
        """Split a value for each unit into a view for each group."""
        return dict(zip(self.groups, values.split(self.widths), strict=True))

    def slices(self, members: Callable[[Group], Iterable[Member]]) -> list[Slices]:
        """Find the axes on which the chosen members of each group lie."""
        found: dict[tuple[str, int], np.ndarray] = {}
        for group, start in self.starts.items():
            for member in members(group):
                length = len(self.graph.tensors[member.tensor][member.axis])
                units = found.setdefault((member.tensor, member.axis), np.full(length, self.count))
                units[member.positions] = start + np.arange(group.width)[:, None]
        return [Slices(*key, torch.as_tensor(units, device=self.device)) for key, units in found.items()]

    def consumer_slices(self, groups: Iterable[Group] | None = None) -> list[Slices]:
        """Find the axes of the weights that read some groups, by default all."""
        chosen = set(self.groups if groups is None else groups)
        return self.slices(lambda group: group.with_role("consumes") if group in chosen else ())

    def totals(self, parts: Iterable[tuple[Slices, Tensor]]) -> Tensor:
        """Sum some tensors over each unit's slices."""
        sums = self.unit_costs.new_zeros(self.count + 1)
        for slices, tensor in parts:
            sums.index_add_(0, slices.units, along(tensor.float(), slices.axis))
        return sums[:-1]

    def by_group(self, values: Tensor, reduce: str) -> Tensor:
        """Give each unit the "mean" or the "amax" of the values in its group."""
        return reduced(values, self.owners, len(self.groups), reduce)[self.owners]

    def margin(self, scores: Tensor) -> float:
        """Find the lowest threshold such that the model meets the budget without the units at or under it."""
        return self._cut(scores)[0]

    def choose(self, scores: Tensor) -> Tensor:
        """Mark the units to remove: those under one threshold, rounded to the widths that are allowed."""
        scores = broadcast(scores.cpu())
        sizes = self.offer.scaled(self._cut(scores)[1], self.share)
        ranks = {group: part.argsort(stable=True).argsort() for group, part in self.split(scores).items()}
        return torch.cat([ranks[group] < group.width - sizes[group] for group in ranks]).to(self.device)

    def kept(self, removed: Tensor) -> dict[Group, int]:
        """Count the units that each group keeps."""
        return {group: int((~part).sum()) for group, part in self.split(removed.cpu()).items()}

    def _cut(self, scores: Tensor) -> tuple[float, dict[Group, int]]:
        """Find the threshold and the widths that it leaves. Equal scores are taken from all groups evenly."""
        ranked = [
            np.sort(part.numpy())[: len(part) - self.offer.least[group]]
            for group, part in self.split(scores.detach().cpu()).items()
        ]
        values, owners = np.concatenate(ranked), np.repeat(np.arange(len(ranked)), [*map(len, ranked)])
        order = np.lexsort((np.concatenate([np.linspace(0, 1, len(row)) for row in ranked]), values))

        def widths(count: int) -> dict[Group, int]:
            lost = np.bincount(owners[order[:count]], minlength=len(ranked))
            return dict(zip(self.groups, (self.widths - lost).tolist(), strict=True))

        count = bisect_left(
            range(len(order)), True, key=lambda n: cost_at(self.cost, widths(n)) <= self.share + 1e-13
        )
        return float(values[order[count - 1]]) if count else -inf, widths(count)


def reduced(values: Tensor, index: Tensor, count: int, reduce: str) -> Tensor:
    """Take the "mean" or the "amax" of the values that have each index."""
    return values.new_zeros(count).scatter_reduce(0, index, values, reduce, include_self=False)


def with_tensors(parts: Iterable[Slices], tensors: Mapping[str, Tensor]) -> Iterator[tuple[Slices, Tensor]]:
    """Pair each axis with its tensor."""
    return ((slices, tensors[slices.tensor]) for slices in parts)


def at_positions(factors: Tensor, units: Tensor) -> Tensor:
    """Look up the factor at each position of an axis, which is 1 where there is no unit."""
    return torch.cat([factors, factors.new_ones(1)])[units]


@torch.no_grad()
def scale(parts: Iterable[tuple[Slices, Tensor]], factors: Tensor) -> None:
    """Multiply each unit's slices by its factor, in place."""
    for slices, tensor in parts:
        tensor.mul_(slices.shaped(at_positions(factors, slices.units), tensor.ndim))


class DenseReader(NamedTuple):
    """A dense layer, and the units along its input."""

    layer: Layer
    slices: Slices

    @property
    def dim(self) -> int:
        """The axis of its input and its output that holds the channels."""
        return _dim(self.layer)


def readers(channels: CandidateUnits, axes: Sequence[Slices]) -> list[DenseReader]:
    """Pick those of the slices that belong to dense layers."""
    layers = {layer.weight: layer for layer in find_layers(channels.graph)}
    return [DenseReader(layers[slices.tensor], slices) for slices in axes if slices.tensor in layers]


def is_module(graph: Graph, layer: Layer) -> bool:
    """Tell whether the layer is a module of its own, from one tensor to one, which hooks can watch."""
    return all(
        op.module == layer.name
        and not child_table(graph.model.get_submodule(op.module))
        and len(op.call.inputs) == len(op.call.outputs) == 1
        and op.call.inputs[0].ndim == op.call.outputs[0].ndim > 1
        and np.array_equal(graph.units(graph.axes[op.call.inputs[0]][_dim(layer)]), graph.units(layer.inputs))
        for op in layer.ops
    )


def contributions(
    model: nn.Module, found: Sequence[DenseReader], chosen: Tensor, batches: Sequence[Batch]
) -> dict[Layer, Tensor]:
    """Average what the chosen units add to each layer's output, for the layers where that is not zero.

    For a channel that is constant, it is all that the channel does, but for the borders of a padded layer.
    """
    means: dict[Layer, list[Tensor]] = defaultdict(list)

    def note(layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        y = compute()
        if layer.window.kernel:
            rows = input_rows(layer, x.mean(0, keepdim=True), torch.arange(positions(layer, y[:1])))
        else:
            rows = x.reshape(-1, x.shape[-1])
        means[layer].append(rows.mean(0))
        return y

    stays = 1.0 - chosen.float()
    inputs = {layer: (at_positions(stays, at.units) == 0).nonzero()[:, 0].cpu() for layer, at in found}
    with Taps(model, [layer for layer in inputs if len(inputs[layer])], note):
        outputs_on(model, batches)
    shifts: dict[Layer, Any] = {}
    for layer, _ in found:
        matrix, columns = layer.matrix(model), columns_of(layer, inputs[layer])
        mean = torch.stack(means[layer] or [matrix.new_zeros(matrix.shape[1])]).mean(0)
        shifts[layer] = matrix[:, columns].to(mean) @ mean[columns]
    agreed = zip(shifts, broadcast([shift.cpu() for shift in shifts.values()]), strict=True)
    return {layer: shift.to(chosen.device) for layer, shift in agreed if shift.any()}


def _dim(layer: Layer) -> int:
    return 1 if layer.window.kernel else -1
