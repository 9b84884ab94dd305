"""Structured pruning: removing channels, hidden units and attention heads."""

from collections.abc import Callable, Mapping, Sequence
from math import gcd

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from thinner.calibration.refit import closest_on
from thinner.calibration.taps import columns_of
from thinner.core.progress import track
from thinner.graph import Axis, Cut, Graph, Group
from thinner.graph.layers import Layer
from thinner.graph.zeros import sparse_weights
from thinner.pruning import channels
from thinner.pruning.channels import compensate
from thinner.transforms.calibrator import Calibrator, tail_sums
from thinner.transforms.config import SlicedModel
from thinner.transforms.transform import TRANSFORMS, ChangedLayers, SizeGrid, Transform


class Channels(Transform[Group, int]):
    """Narrows a group of coupled channels. The option is the number of units that stay.

    Widths are what every cost is a function of, so this transform needs no `cost_share`.
    """

    name, by_default, order, writes_weights = "channels", True, 0, False

    def find_parts(self, graph: Graph) -> list[Group]:
        """Return the groups that matter in eval mode, where their damage can be seen."""
        evaluated = set(graph.traces[0].ops)
        return [group for group in graph.free if any(op in evaluated for op, _ in group.sinks)]

    def options(self, part: Group, grid: SizeGrid) -> range:
        channel_step = grid.step(part.width * part.step)
        # A unit holds `part.step` channels, as a head does.
        step = (
            channel_step // gcd(channel_step, part.step) if grid.round_to else -(-channel_step // part.step)
        )
        return range((part.width - 1) // step * step, 0, -step)

    def calibrated(self, parts: Sequence[Group], calibrator: Calibrator) -> list[Group]:
        return [group for group in parts if group in removal_orders(calibrator)]

    def damage(self, part: Group, options: Sequence[int], calibrator: Calibrator) -> ArrayLike:
        return tail_sums(removal_orders(calibrator)[part].damage.flip(0))[list(options)]

    def adjusted(self, part: Group, option: int, cut: Cut) -> int | None:
        return option if part in cut.removed else None

    def apply(self, sliced: SlicedModel, part: Group, option: int) -> None:
        """Do nothing, since a sliced model has had its cut."""

    def apply_fitted(self, sliced: SlicedModel, calibrator: Calibrator) -> ChangedLayers:
        """Let each layer that has lost inputs make up for them with the others."""
        readers = [layer for layer in calibrator.layers if sliced.cut.kept(layer.inputs) is not None]
        if calibrator.refit and not sliced.trained:
            sparse = sparse_weights(calibrator.graph.model)
            for layer in track(readers, "Repairing layers"):
                if layer in calibrator.statistics.moments and not sliced.config.drops(layer.name):
                    _compensate(sliced.model, layer, sliced.cut, calibrator, layer.weight in sparse)
        return {layer: layer for layer in readers}

    def describe(self, part: Group, option: int) -> tuple[str, int, int]:
        return self.name, part.width * part.step, option * part.step


TRANSFORMS.add(Channels.name, Channels)


def removal_orders(calibrator: Calibrator) -> dict[Group, channels.RemovalOrder]:
    """Return the order in which each group's units go, with the damage of each step."""
    return calibrator.once(_order_units)


def cut_to(graph: Graph, widths: Mapping[Group, int], order: Callable[[Group], Tensor]) -> Cut:
    """Return the cut that brings the groups to these widths, by removing their first units in `order`."""
    narrower = {group: width for group, width in widths.items() if width < group.width and not group.frozen}
    return Cut(graph, {group: order(group)[: group.width - width] for group, width in narrower.items()})


def kept_positions(cut: Cut, axis: Axis) -> Tensor:
    """Return the positions of an axis that survive a cut."""
    kept = cut.kept(axis)
    return torch.arange(len(axis)) if kept is None else torch.as_tensor(kept)


def kept_entries(cut: Cut, layer: Layer) -> tuple[Tensor, Tensor]:
    """Return the rows and the columns of a layer's matrix that survive a cut."""
    return kept_positions(cut, layer.outputs), columns_of(layer, kept_positions(cut, layer.inputs))


def _order_units(calibrator: Calibrator) -> dict[Group, channels.RemovalOrder]:
    groups = calibrator.parts.get(Channels.name, ())
    scores = calibrator.scorer(groups) if calibrator.scorer else None
    return channels.removal_orders(
        calibrator.graph, groups, calibrator.statistics, scores=scores, repaired=calibrator.refit
    )


def _compensate(model: nn.Module, layer: Layer, cut: Cut, calibrator: Calibrator, is_sparse: bool) -> None:
    moments, (rows, columns) = calibrator.statistics.moments[layer], kept_entries(cut, layer)
    before = layer.matrix(calibrator.graph.model)[rows].to(moments.mean)
    after = compensate(before, moments.inputs, columns.to(before.device))
    if is_sparse:
        left = before[:, columns]
        after = closest_on(left != 0, after, moments.inputs[columns][:, columns], start=left)
    layer.set_matrix(model, after)
    layer.shift(model, before @ moments.mean - after @ moments.mean[columns])
