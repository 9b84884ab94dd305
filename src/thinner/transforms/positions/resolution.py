"""Lowering the resolution of images, spectrograms and video, by resizing or by cropping."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinner.core.nests import walk
from thinner.core.outputs import outputs_on
from thinner.graph import Graph, Op, Trace, record
from thinner.graph.costs import Widths, Work, macs_by_op
from thinner.graph.edits.plan import Edit
from thinner.nn.resample import Coordinates, sides_of
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.positions.base import LeftAlone, PositionTransform, Reference, edited, shapes_on
from thinner.transforms.positions.geometry import powers_of
from thinner.transforms.positions.placement import TYPICAL, Placement, PlacementFinder
from thinner.transforms.transform import TRANSFORMS, SizeGrid

_MOST_COLUMNS = 512
_READS = 4
"""A resized value takes about as long as so many are written."""
_CROPS = 3


class Size(NamedTuple):
    """The new length of a placement's lead, which is first cut to its central `crop` if there is one."""

    placement: Placement
    length: int
    crop: int | None = None


class _Effect(NamedTuple):
    """What a size does to the example's run: the share that each op keeps, all their MACs, and new work."""

    shares: dict[Op, float]
    macs: float
    added: Work


@dataclass(eq=False)
class Input:
    """A model's input, with the placements that are on offer. Calibration may put a better one first."""

    finder: PlacementFinder
    placements: list[Placement]
    name: str = ""
    effects: dict[Any, _Effect | None] = field(default_factory=dict)

    def effect(self, size: Size) -> _Effect | None:
        """Return what a size does, or None if the model cannot take it."""
        key = size.placement.module, size.placement.shrinks, size.length
        if key not in self.effects:
            self.effects[key] = _effect(self.finder.graph, size.placement.edits(size.length))
        return self.effects[key]


class Resolution(PositionTransform[Input, Size]):
    """Resizes the input, or an early stage's output, and restores any maps and coordinates."""

    name, by_default, order = "resolution", True, 10

    def find_parts(self, graph: Graph) -> list[Input]:
        finder = PlacementFinder(graph)
        try:
            placement = finder.at_input()
        except LeftAlone as reason:
            self.notes, placement = [f"The resolution is left alone: {reason}."], None
        return [Input(finder, [placement])] if placement else []

    def options(self, part: Input, grid: SizeGrid) -> list[Size]:
        sizes = (size for placement in part.placements for size in self._sizes(placement))
        return [size for size in sizes if (effect := part.effect(size)) and effect.macs < 1]

    def touched(self, part: Input, graph: Graph) -> Collection[Op | str]:
        return graph.traces[0].ops

    def share_of(self, item: Op | str, part: Input, option: Size, widths: Widths) -> float:
        effect = part.effect(option)
        return effect.shares[item] if effect and isinstance(item, Op) else 1.0

    def added_work(self, part: Input, option: Size) -> Work | None:
        return (effect := part.effect(option)) and effect.added

    def calibrated(self, parts: Sequence[Input], calibrator: Calibrator) -> Sequence[Input]:
        for part in parts:
            calibrator.once(_choose_placement, part)
        return parts

    def damage(self, part: Input, options: Sequence[Size], calibrator: Calibrator) -> list[float]:
        return [calibrator.once(_damage, size) for size in options]

    def edits(self, part: Input, option: Size) -> list[Edit]:
        return option.placement.edits(option.length, option.crop)

    def describe(self, part: Input, option: Size) -> tuple[str, int, int]:
        way = f"{self.name} at {option.placement.module}" if option.placement.module else self.name
        return way, option.placement.lead, option.length

    def _sizes(self, placement: Placement) -> Iterator[Size]:
        return (Size(placement, length) for length in placement.lengths)


class Crop(Resolution):
    """Keeps the centre of the input. Beside "resolution", it takes that one's place and resizes too."""

    name, by_default = "crop", False
    resizes = False

    def calibrated(self, parts: Sequence[Input], calibrator: Calibrator) -> Sequence[Input]:
        self._finds_objects = calibrator.outputs.finds_objects
        return super().calibrated(parts, calibrator)

    def describe(self, part: Input, option: Size) -> tuple[str, int, int]:
        way = "crop" if option.crop == option.length else f"resolution, of a crop of {option.crop}"
        return way if option.crop else "resolution", option.placement.lead, option.length

    _finds_objects = False

    def _sizes(self, placement: Placement) -> Iterator[Size]:
        """What is cropped away has no place in a map, so a model that locates things is only resized."""
        locates = placement.maps or placement.coordinates or self._finds_objects
        for length in placement.lengths:
            crops = [None, *placement.lengths[:_CROPS]] if self.resizes else [length]
            yield from (Size(placement, length, c) for c in crops if not c or (c >= length and not locates))


TRANSFORMS.add(Resolution.name, Resolution)
TRANSFORMS.add(Crop.name, Crop)


def _effect(graph: Graph, edits: list[Edit]) -> _Effect | None:
    """Record the edited model. It must run the original's products, and give outputs of its shapes."""
    before, model = graph.traces[0], edited(graph.model, edits)
    try:
        after = record(model, before.batch)
    except Exception:  # the model does not take this size
        return None
    macs, old, new = macs_by_op(model, after), _by_place(before), _by_place(after)
    products = {place: op for place, op in old.items() if graph.facts[op].macs}
    if (
        [value.shape for value in before.outputs] != [value.shape for value in after.outputs]
        or products.keys() != {place for place, op in new.items() if macs.get(op)}
        or sum(map(_pools_unevenly, after.ops)) > sum(map(_pools_unevenly, before.ops))
    ):
        return None
    whole = {
        op: sum(f * prod(map(len, axes)) for f, axes in graph.facts[op].macs) for op in products.values()
    }
    shares = {
        op: macs[new[place]] / whole[op] if op in whole else _values(new.get(place, op)) / max(_values(op), 1)
        for place, op in old.items()
    }
    added = [op for place, op in new.items() if place not in old and op.name.startswith("upsample")]
    work = Work(calls=len(added), values=_READS * sum(map(_values, added)))
    return _Effect(shares, sum(macs.values()) / sum(whole.values()), work)


def _by_place(trace: Trace) -> dict[tuple[str, str, int], Op]:
    """Return the ops by their module, their name, and how many such came before."""
    seen, found = Counter[tuple[str, str]](), {}
    for op in trace.ops:
        found[op.module, op.name, seen[op.module, op.name]] = op
        seen[op.module, op.name] += 1
    return found


def _values(op: Op) -> int:
    return sum(prod(value.shape) for value in op.outputs)


def _pools_unevenly(op: Op) -> bool:
    """Return whether an op pools to a size that does not divide its input's, which ONNX cannot express."""
    if not op.name.startswith("adaptive_"):
        return False
    return any(n % m for n, m in zip(op.inputs[0].shape, op.outputs[0].shape, strict=True))


def _damage(calibrator: Calibrator, size: Size, share: float = 1.0) -> float:
    model = edited(calibrator.graph.model, size.placement.edits(size.length, size.crop))
    return calibrator.once(Reference).damage(model, share)


def _choose_placement(calibrator: Calibrator, part: Input) -> None:
    """Fit each placement to the data, and put first the one with the least damage for what it saves."""

    def loss(placement: Placement) -> float:
        size = Size(placement, placement.near(TYPICAL))
        effect = part.effect(size)
        return _damage(calibrator, size, 0.25) / (1 - effect.macs) ** 2 if effect and effect.macs < 1 else inf

    first, *others = (
        _fitted(calibrator, p) for p in (*part.placements, *part.finder.others(*part.placements))
    )
    part.placements = list(dict.fromkeys([min([first, *others], key=loss) if others else first, first]))


def _fitted(calibrator: Calibrator, placement: Placement) -> Placement:
    """Return a placement that knows the smallest input in the data, and which outputs are in pixels."""
    example, count = calibrator.graph.batches[0], len(placement.sides)
    usual, *others = (sides_of((b.args, b.kwargs), count) for b in (example, *calibrator.sample.fitting))
    leads = [
        min(n for n, shrinks in zip(s, placement.shrinks, strict=True) if shrinks)
        for s in (usual, *others)
        if s
    ]
    placement = replace(placement, smallest=min(leads) / leads[0] if usual else 1.0)
    if tuple(usual) != placement.sides or set(calibrator.outputs.kinds.values()) == {"logits"}:
        return placement
    try:
        return replace(placement, coordinates=tuple(_coordinates(calibrator, placement)))
    except Exception:  # the model's sides cannot shrink one at a time
        return placement


def _coordinates(calibrator: Calibrator, placement: Placement) -> Iterator[Coordinates]:
    """Shrink each side alone, and see which columns of the outputs shrink with it."""
    model, batches = calibrator.graph.model, calibrator.once(Reference).batches[:4]
    channels = {name: 1 - len(shape) for name, shape in shapes_on(model, batches[0]).items()}
    axes = {
        each.output: channels[each.output]
        for each in placement.maps
        if len(each.axes) == len(each.strides) and min(each.axes) > channels[each.output]
    }

    def columns(edits: list[Edit]) -> dict[str, Tensor]:
        found: dict[str, list[Tensor]] = {}
        for name, y in (
            pair for output in outputs_on(edited(model, edits), batches) for pair in walk(output)
        ):
            if y.ndim > 1 and y.shape[axes.get(name, -1)] <= _MOST_COLUMNS and y.dtype != torch.bool:
                found.setdefault(name, []).append(y.movedim(axes.get(name, -1), -1).flatten(0, -2).float())
        return {name: torch.cat(parts) for name, parts in found.items()}

    want = {name: y for name, y in columns([]).items() if calibrator.outputs.kinds.get(name) != "logits"}
    powers: dict[str, list[tuple[int, ...]]] = {name: [] for name in want}
    for side, shrinks in enumerate(placement.shrinks):
        alone = replace(placement, shrinks=tuple(other == side for other in range(len(placement.sides))))
        length = alone.near(TYPICAL) if shrinks else alone.lead
        got = columns(alone.edits(length)) if shrinks else want
        for name in want:
            powers[name].append(powers_of(alone.lead / length, got[name], want[name]))
    for name, found in powers.items():
        if any(map(any, found)):
            yield Coordinates(name, axes.get(name, -1), tuple(found))
