"""Choosing a format for each matrix, and any cuts, for the least damage within some bytes or some time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import gcd, inf
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from thinner.backends.language import WeightsBackend
from thinner.backends.language.families import Branch
from thinner.compression.allocate import Term, allocate
from thinner.compression.language.decoder import Decoder
from thinner.compression.language.design import Cuts, Design
from thinner.compression.language.stages import Tensors
from thinner.core.pareto import unbeaten
from thinner.nn.weight_formats import BlockFormat, WeightFormat, row_bytes

Resource: TypeAlias = Literal["bytes", "time"]

_PRICE = 4.0
"""Within a budget of bytes, each 1% of speed is worth so many percent of the least damage."""
_ALIGNMENT = 32
_STEPS = 16
"""Units go in steps of about this share of a layer, until half are left."""
_MOST_BLOCKS = 0.25


@dataclass(frozen=True)
class Space:
    """The designs that a model can have in a back end. Nothing here needs data."""

    decoder: Decoder
    backend: WeightsBackend
    allowed: Sequence[BlockFormat]
    ways: Collection[str]
    protected: Collection[str]
    """The layers that stay in 16 bits, and whole."""

    def formats(self, name: str, columns: int) -> list[WeightFormat]:
        """Return what a matrix may be in. If its width rules out what was asked for, the next size up."""
        plain: WeightFormat = self.backend.plain(self.decoder.model)
        if name in self.protected or (name in self.decoder.tables and not self.backend.packs_tables):
            return [plain]
        possible = [plain, *self.backend.formats_for(gcd(columns, self.decoder.shapes[name][1]))]
        if list(self.allowed) == list(self.backend.formats):
            return possible
        larger = [each for each in possible if _bits(each) >= min(map(_bits, self.allowed))]
        return [each for each in possible if each in self.allowed] or [min(larger, key=_bits)]

    def uncut_formats(self) -> dict[str, list[WeightFormat]]:
        """Return each matrix's formats at its full width."""
        return {name: self.formats(name, columns) for name, _, columns in Cuts().shapes(self.decoder)}

    def cost(self, resource: Resource, name: str, rows: int, columns: int, format: WeightFormat) -> float:
        """Return a matrix's bytes, or its time in units of a 16-bit weight's."""
        if resource == "bytes":
            return -(-rows * row_bytes(format, columns) // _ALIGNMENT) * _ALIGNMENT
        is_looked_up = name == self.decoder.family.table and not self.decoder.is_tied
        return 0.0 if is_looked_up else rows * columns * self.backend.relative_time(format)

    def total(self, resource: Resource, design: Design) -> float:
        """Return the cost of all of a design's matrices."""
        shapes = design.cuts.shapes(self.decoder)
        return sum(self.cost(resource, *shape, design.formats[shape[0]]) for shape in shapes)

    def plain(self) -> Design:
        """Return the 16-bit original."""
        return Design(Cuts(), dict.fromkeys(self.decoder.shapes, self.backend.plain(self.decoder.model)))

    def cheapest(self, resource: Resource, cuts: Cuts) -> Design:
        """Return the design of least cost with these cuts."""
        formats = {
            name: min(self.formats(name, columns), key=partial(self.cost, resource, name, rows, columns))
            for name, rows, columns in cuts.shapes(self.decoder)
        }
        return Design(cuts, formats)

    def least(self, resource: Resource, cuts: Cuts) -> float:
        """Return the least cost with these cuts."""
        return self.total(resource, self.cheapest(resource, cuts))

    def widths(self, branch: Branch) -> list[int]:
        """Return the numbers of units that a kind of branch may keep, the most first."""
        decoder, whole = self.decoder, self.decoder.units(branch)
        layers = [decoder.layers(place) for place in decoder.places if place.branch is branch]
        is_fixed = branch.kind == "attention" and not decoder.family.cuts_heads
        if "channels" not in self.ways or is_fixed or any(n in self.protected for ns in layers for n in ns):
            return [whole]
        writer = layers[0][-1]
        columns = decoder.shapes[writer][1]
        known, step = self.formats(writer, columns), 1
        if branch.kind != "attention":
            block = max((each.block for each in known if each.block <= whole // 4), default=32)
            step = max(block, whole // _STEPS // block * block)
        counts = range(whole, (whole - 1) // 2, -step)
        options = {count: self.formats(writer, columns // whole * count) for count in counts}
        return [n for n, its in options.items() if {*its} <= {*known} and len(its) >= min(2, len(known))]

    def droppable(self) -> list[int]:
        """Return the blocks that may go. The first and the last never do."""
        decoder = self.decoder
        kept = {p.block for p in decoder.places if not set(decoder.layers(p)).isdisjoint(self.protected)}
        inner = range(1, decoder.places[-1].block) if "blocks" in self.ways else ()
        return [block for block in inner if block not in kept]

    def most_cuts(self, start: Cuts) -> Cuts:
        """Return cuts that leave as little as any may."""
        units: dict[str, int] = {
            branch.kind: self.widths(branch)[-1] for branch in self.decoder.family.branches
        }
        count = int(_MOST_BLOCKS * len(self.decoder.places) / 2)
        return replace(start, units=units, blocks=frozenset(self.droppable()[:count]))


class Plan(NamedTuple):
    """A design, and the damage that is expected of it."""

    design: Design
    damage: float


@dataclass(frozen=True)
class Planner:
    """Chooses among the designs of a space, from the findings of `study`."""

    space: Space
    findings: Mapping[str, Tensors]

    def best(self, resource: Resource, budget: float, cuts: Cuts) -> Plan:
        """Return the plan of least damage within a budget. Each cut must beat fewer bits, or be needed."""

        def merit(cuts: Cuts) -> tuple[float, float]:
            """Until the budget is in reach, the cut is taken that does the least damage for what it saves."""
            if (least := self.space.least(resource, cuts)) > budget:
                saved = self.space.least(resource, start) - least
                return inf, self._damage_of(cuts) / saved if saved > 0 else inf
            return self._formats(resource, budget, cuts).damage, 0

        start = cuts
        found = merit(start)
        while others := [(merit(other), other) for other in self._further(cuts)]:
            further, other = min(others, key=lambda pair: pair[0])
            if found[0] < inf and further[0] >= found[0]:
                break
            found, cuts = further, other
        plan = self._formats(resource, budget, cuts)
        if resource == "time":
            return plan
        return self._formats(
            resource, budget, cuts, _PRICE * plan.damage / self.space.total("time", plan.design)
        )

    def _further(self, cuts: Cuts) -> Iterator[Cuts]:
        """Yield the next smaller width of each kind, and the model without its least useful block."""
        decoder = self.space.decoder
        for branch in decoder.family.branches:
            now = cuts.units.get(branch.kind, inf)
            if fewer := [count for count in self.space.widths(branch)[1:] if count < now]:
                yield replace(cuts, units={**cuts.units, branch.kind: fewer[0]})
        if len(cuts.blocks) < len(self.space.most_cuts(cuts).blocks):
            left = (block for block in self.space.droppable() if block not in cuts.blocks)
            yield min((replace(cuts, blocks=cuts.blocks | {block}) for block in left), key=self._damage_of)

    def _damage_of(self, cuts: Cuts) -> float:
        """The refit is not counted on, so a cut is taken only where it surely pays."""
        total = 0.0
        for place in self.space.decoder.places:
            found = self.findings[str(place)]
            if place.block in cuts.blocks:
                total += max(float(found["branch"]), float(found["units"].sum()))
            elif count := cuts.units.get(place.branch.kind):
                total += float(found["units"].sum() - found["units"].topk(count).values.sum())
        return total

    def _formats(self, resource: Resource, budget: float, cuts: Cuts, price: float = 0.0) -> Plan:
        """`price` is the damage that a unit of time is worth."""
        space, shapes = self.space, {shape[0]: shape for shape in cuts.shapes(self.space.decoder)}

        def option(stage: str, names: tuple[str, ...], format: WeightFormat) -> _Option:
            damage = sum(self._damages[stage, name][format] for name in names)
            cost = sum(space.cost(resource, *shapes[name], format) for name in names)
            time = sum(space.cost("time", *shapes[name], format) for name in names)
            return _Option(damage + price * time, cost, damage, format.name, format)

        offers = {}
        for stage, names in self._groups(cuts):
            shared = set.intersection(*({*space.formats(name, shapes[name][2])} for name in names))
            options = sorted(option(stage, names, format) for format in shared)
            offers[names] = unbeaten(options, lambda each: (each.loss, each.cost))
        costs = {names: np.array([option.cost for option in options]) for names, options in offers.items()}
        losses = {names: np.array([option.loss for option in options]) for names, options in offers.items()}
        choice = allocate(losses, [Term(partial(_cost, n, c), (), n) for n, c in costs.items()], budget)
        chosen = {names: options[choice[names]] for names, options in offers.items()}
        formats = {name: option.format for names, option in chosen.items() for name in names}
        return Plan(Design(cuts, formats), self._damage_of(cuts) + sum(o.damage for o in chosen.values()))

    @cached_property
    def _damages(self) -> dict[tuple[str, str], dict[WeightFormat, float]]:
        known = self.space.uncut_formats()
        return {
            (stage, name): dict(
                zip(known[name], self.findings[stage][f"{name}.damage"].tolist(), strict=True)
            )
            for stage, names in self._groups(Cuts())
            for name in names
        }

    def _groups(self, cuts: Cuts) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yield the matrices that take one format together, with the name of their findings."""
        decoder = self.space.decoder
        yield from (("tables", (name,)) for name in decoder.tables)
        for place in cuts.places(decoder):
            *readers, writer = decoder.layers(place)
            groups = [tuple(readers)] if self.space.backend.fuses_readers else [(name,) for name in readers]
            yield from ((str(place), names) for names in (*groups, (writer,)))


def kept_units(findings: Tensors, count: int) -> Tensor:
    """Return the units that a branch keeps, in order."""
    return torch.topk(findings["units"], count).indices.sort().values


class _Option(NamedTuple):
    loss: float
    """The damage, with the price of the time."""
    cost: float
    damage: float
    name: str
    format: WeightFormat


def _cost(variable: Any, costs: np.ndarray, choice: Mapping[Any, Any]) -> Any:
    return costs[choice[variable]]


def _bits(format: WeightFormat) -> float:
    return 8 * format.block_bytes / format.block
