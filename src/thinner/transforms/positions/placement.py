"""Where a model's input can be resized.

The graph proposes places, and each is tried. The outputs must keep the original's shapes, at the example's
size and at others.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import gcd, inf, prod
from typing import NamedTuple

from thinner.calibration.pinned_decisions import picks_outputs
from thinner.core.batches import failing_module
from thinner.core.errors import brief
from thinner.graph import Call, Graph, Value
from thinner.graph.edits.plan import Edit
from thinner.graph.edits.positions import Resize, ResizeTable, Restore
from thinner.graph.layers import VIEWS, read_product
from thinner.nn.resample import Coordinates, Map, Resizing, Side
from thinner.transforms.positions.base import LeftAlone, edited, shapes_on, verify_shapes
from thinner.transforms.positions.geometry import STRIDE, Geometry

_SHORTEST, _SMALLEST = 8, 0.4
"""No side under 8 shrinks, and none to under 0.4 of itself."""
TYPICAL = 0.72
"""Placements are tried and compared at about this share of the sides."""
_STAGES = 2


class PositionTable(NamedTuple):
    """A weight with an entry for each point of a grid, as `ResizeTable` takes it."""

    weight: str
    axis: int
    flat: bool
    prefix: int
    grid: tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """A module whose input is resized on some of its `sides`, with all that goes with that."""

    module: str
    sides: tuple[int, ...]
    shrinks: tuple[bool, ...]
    unit: int
    """The sides stay multiples of this, which is the stride of the first convolution."""
    table: PositionTable | None = None
    maps: tuple[Map, ...] = ()
    coordinates: tuple[Coordinates, ...] = ()
    smallest: float = 1.0
    """The size of the smallest input that was calibrated on, as a share of the example's."""

    @property
    def lead(self) -> int:
        """The shortest side that shrinks, by whose new length a size is known."""
        return min(side for side, shrinks in zip(self.sides, self.shrinks, strict=True) if shrinks)

    @property
    def lengths(self) -> list[int]:
        """The lengths on offer for the lead, the longest first."""
        step = self._step(self.lead // 8)
        return [n for n in range((self.lead - 1) // step * step, 0, -step) if n >= _SMALLEST * self.lead]

    def near(self, share: float) -> int:
        """Return the length on offer that is nearest to a share of the lead."""
        return min(self.lengths, key=lambda length: abs(length - share * self.lead))

    def edits(self, length: int, crop: int | None = None) -> list[Edit]:
        """Return the edits that bring the lead to a length, after cropping it to `crop`."""
        step = self._step(min(STRIDE, self.unit * gcd(length // self.unit, STRIDE)))
        least, sides = max(1, round(self.smallest * length / step)) * step, []
        for old, shrinks in zip(self.sides, self.shrinks, strict=True):
            new = min(old, max(1, round(old * length / self.lead / step)) * step) if shrinks else old
            window = max(new, old * crop // self.lead) if crop and shrinks else old
            sides.append(Side(old, new, window, step, least))
        edits: list[Edit] = [Resize(module=self.module, sides=sides)]
        if self.table:
            weight, axis, flat, prefix, grid = self.table
            small = [n * side.new // side.old for n, side in zip(grid, sides, strict=True)]
            edits += [ResizeTable(weight=weight, axis=axis, flat=flat, prefix=prefix, old=[*grid], new=small)]
        if self.maps or self.coordinates:
            edits += [Restore(sides=sides, maps=[*self.maps], coordinates=[*self.coordinates])]
        return edits

    def _step(self, most: int) -> int:
        """Return the unit, doubled as often as it stays within `most`."""
        return self.unit * 2 ** max(0, (most // self.unit).bit_length() - 1)


class PlacementFinder:
    """Finds the placements that work for a model that has a convolution."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.trace = graph, graph.traces[0]
        products = ((op, read_product(op)) for op in self.trace.ops)
        self.convs = {op: product.window for op, product in products if product and product.window.kernel}
        self.geometry = Geometry(graph, self.convs)

    def at_input(self) -> Placement | None:
        """Return the first placement that works, None if nothing has a resolution, or raise LeftAlone.

        The first convolution is tried before the model itself, whose code then still sees the caller's size.
        """
        stem = next(iter(self.convs), None)
        if not stem or max(stem.inputs[0].shape[2:]) < _SHORTEST:
            return None
        if Resizing.acts_in(self.graph.model):
            raise LeftAlone("it has been lowered already, so compress the original to a smaller budget")
        if any(value.name in self.graph.protected for value in stem.inputs):
            raise LeftAlone("the first convolution is to stay unchanged")
        if picks_outputs(self.trace):
            raise LeftAlone("the model picks its outputs by their scores, among candidates for each position")
        reasons = []
        for call in dict.fromkeys([stem.call, self.trace.calls[0]]):
            for placement in self._proposed(call, max(self.convs[stem].stride)):
                try:
                    return self._completed(placement)
                except LeftAlone as reason:
                    reasons.append(reason)
        if reasons:
            raise reasons[0]
        return None

    def others(self, first: Placement) -> Iterator[Placement]:
        """Yield the others that work: at the same place on fewer sides, and after the early stages."""
        call = next(call for call in self.trace.calls if call.module == first.module)
        later = (placement for stage in self._stages() for placement in self._proposed(stage, 1)[:1])
        for placement in (*self._proposed(call, first.unit), *later):
            if (placement.module, placement.shrinks) != (first.module, first.shrinks):
                with suppress(LeftAlone):
                    yield self._completed(placement)

    def _proposed(self, call: Call, unit: int) -> list[Placement]:
        """Propose to shrink all the long sides, and then those of each length alone, such as only time."""
        count = self.geometry.count
        image = next((v for v in call.inputs if v.dtype.is_floating_point and v.ndim > count), None)
        if not image:
            return []
        sides = image.shape[-count:]
        long = [side for side in sides if side >= _SHORTEST]
        groups = [long, *([side] for side in reversed(long))] if long else []
        choices = dict.fromkeys(tuple(side in group for side in sides) for group in groups)
        placements = (Placement(call.module, sides, shrinks, unit) for shrinks in choices)
        return [placement for placement in placements if placement.lengths]

    def _stages(self) -> list[Call]:
        """Return, for the next few resolutions, the first module through whose input all the data passes."""
        values = [*self.trace.calls[0].inputs, *(value for op in self.trace.ops for value in op.outputs)]
        spans = {value: _span(value) for value in values if value.from_input and value.from_data}
        image, found = next(iter(self.convs)).inputs[0], dict[tuple[int, ...], Call]()
        for call in self.trace.calls:
            x = next(iter(call.inputs), image)
            if x.ndim == image.ndim and x.shape[2:] not in (*found, image.shape[2:]) and len(found) < _STAGES:
                live = [value for value, (made, read) in spans.items() if made < call.start <= read]
                has_conv = any(call.start <= op.index < call.stop for op in self.convs)
                if live == [x] and spans[x][1] < call.stop and has_conv:
                    found[x.shape[2:]] = call
        return list(found.values())

    def _completed(self, proposed: Placement) -> Placement:
        """Return a placement with its table and its maps, once that has verified."""
        placement, length, shapes = self._running(proposed)
        with suppress(LeftAlone):  # a coarse map may keep its size at one length
            shapes = self._shapes(placement, placement.lengths[-1])
        maps = self.geometry.maps(shapes, placement.sides, placement.shrinks)
        placement = replace(placement, maps=tuple(maps))
        model = edited(self.graph.model, placement.edits(length))
        verify_shapes(self.graph, model, self.geometry.unusual_inputs())
        return placement

    def _running(self, proposed: Placement) -> tuple[Placement, int, dict[str, tuple[int, ...]]]:
        """Return a placement and a length at which the model runs, and the shapes of its outputs there."""
        tries = [(proposed, TYPICAL), (proposed, 0.5)]
        tries += [(replace(proposed, table=table), TYPICAL) for table in self._tables()]
        reasons = []
        for placement, share in tries:
            try:
                return placement, placement.near(share), self._shapes(placement, placement.near(share))
            except LeftAlone as reason:
                reasons.append(reason)
        raise reasons[0]

    def _shapes(self, placement: Placement, length: int) -> dict[str, tuple[int, ...]]:
        model = self.graph.model
        try:
            model = edited(model, placement.edits(length))
            return shapes_on(model, self.trace.batch)
        except Exception as error:
            where = failing_module(model, error) or "the model"
            raise LeftAlone(f"{where} fixes the size of its input ({brief(error)})") from None

    def _tables(self) -> Iterator[PositionTable]:
        """Yield the weights that are added to a map, or to its points in a row."""
        for name, table in self.trace.tensors.items():
            if name in self.graph.protected or not _is_added(table):
                continue
            for axis, length in enumerate(table.shape):
                grids = (grid for grid in self.geometry.grids if table.shape[axis : axis + len(grid)] == grid)
                if grid := next(grids, None):
                    yield PositionTable(name, axis, False, 0, grid)
                elif grid := self.geometry.flattened(length):
                    yield PositionTable(name, axis, True, length - prod(grid), grid)


def _span(value: Value) -> tuple[float, float]:
    """Return the numbers of the ops that make a value and that last read it."""
    read = inf if value.returned else max((op.index for op in value.readers), default=-1)
    return value.producer.index if value.producer else -1, read


def _is_added(value: Value) -> bool:
    """Return whether all that is done with a value is to add it to something."""
    return bool(value.readers) and all(
        op.name == "add" or (op.name in VIEWS | {"unsqueeze", "expand"} and _is_added(op.outputs[0]))
        for op in value.readers
    )
