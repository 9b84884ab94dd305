"""Token merging as a transform: how many tokens each layer of a transformer encoder keeps.

The damage of merging to any count at any layer is estimated from a few trials. Dynamic programming turns that
into the best schedule for each cost, and some schedules are then measured whole, since the damage of one
merge depends on those before it.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from thinner.backends.harness import LatencyCost
from thinner.core.progress import track
from thinner.graph import Graph, Op
from thinner.graph.costs import MACS_PER_VALUE, Widths, Work
from thinner.graph.edits.plan import Edit
from thinner.graph.edits.positions import MergeTokens
from thinner.graph.layers import read_product
from thinner.nn.merging import Quota
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.positions.base import LeftAlone, PositionTransform, Reference, edited, verify_shapes
from thinner.transforms.positions.merge_damage import estimate_merges
from thinner.transforms.positions.stacks import Stack, find_stacks
from thinner.transforms.transform import TRANSFORMS, SizeGrid

_RATIO, _COUNTS = 2**-0.25, 18
"""Each count on offer is this share of the one before, and there are at most so many."""
_FINEST, _MEASURED = 0.015, (0.85, 0.65, 0.45, 0.25)
"""Schedules differ in cost by at least this share. Those that keep about these shares are measured whole."""
_FREE = 1e-5
"""A schedule with under this share of the most damage merges what nothing reads, and tells of no other."""
_ROUGHLY = 0.25
"""The share of the reference's samples on which a single merge is tried."""
_CALLS, _PASSES_OVER_TOKENS, _PASSES_OVER_PAIRS = 40, 6, 6
"""The ops of one merge, and how often they write a value for each token's channel and each pair of tokens."""


class Schedule(NamedTuple):
    """The tokens that are left after each attention of a stack, and whether the merges are guided."""

    counts: tuple[int, ...]
    guided: bool


@dataclass(eq=False)
class Encoder:
    """A stack, with the cost and the damage of the counts that its layers could keep."""

    stack: Stack
    graph: Graph
    schedules: dict[bool, list[Schedule]] = field(default_factory=dict)
    """Those on offer, for a budget in time and for another."""

    def __post_init__(self) -> None:
        self.name, self.length, sums = self.stack.name, self.stack.shape[1], self.stack.sums
        fewest = self.stack.first + self.stack.last + 1
        self.counts = [*dict.fromkeys(max(fewest, round(self.length * _RATIO**k)) for k in range(_COUNTS))]
        ends, blocks = [op.index for op in sums], self.stack.blocks
        ops = self.graph.traces[0].ops[ends[0] + 1 : blocks[-1].call.stop]
        self.places = {op: (bisect_left(ends, op.index) - 1, self._power(op)) for op in ops}
        """For each op, the merge that it follows, and the power of the count with which its cost grows."""
        # Until it is measured, a merge is taken to do more damage the earlier it comes.
        self.damage = np.outer(np.arange(len(sums), 0, -1), np.log(self.length / np.array(self.counts)) ** 2)
        self.guided = False

    def quotas(self, schedule: Schedule) -> list[Quota]:
        """Return the quota for each attention."""
        ends = self.stack.first, self.stack.last
        return [Quota(count, self.length, *ends, schedule.guided) for count in schedule.counts]

    def even(self, last: int, guided: bool) -> Schedule:
        """Return the schedule that merges as many tokens at each attention, down to a last count."""
        counts = np.linspace(self.length, last, len(self.damage) + 1)[1:]
        return Schedule(tuple(counts.astype(int).tolist()), guided)

    def merge_work(self, before: Any, after: Any) -> Work:
        """Return the work of one merge. Its MACs include the first token's attention. Arrays broadcast."""
        samples, _, width = self.stack.shape
        values = before * (_PASSES_OVER_TOKENS * width + _PASSES_OVER_PAIRS * before)
        return Work(_CALLS, samples * before * width * (before + after + 1 + 4), samples * values)

    def predicted(self, schedule: Schedule) -> float:
        """Return a schedule's damage, as the sum of its merges'."""
        levels = [0, *map(self.counts.index, schedule.counts)]
        return float(sum(self._steps[site][pair] for site, pair in enumerate(pairwise(levels))))

    def best_schedules(self, timed: bool) -> list[Schedule]:
        """Return the schedules of least damage for their cost, the mildest first."""
        counts = np.array(self.counts, float)
        work = self.merge_work(counts[:, None], counts)
        merging = (MACS_PER_VALUE * work.size if timed else work.macs) * (counts[:, None] > counts)
        costs = np.array([merging + macs for macs in self._macs])
        fronts = _best_paths(self._steps, costs / (costs[:, 0, 0].sum() or 1))
        return [
            Schedule(tuple(self.counts[level] for level in path), self.guided) for path in fronts if any(path)
        ]

    @property
    def _steps(self) -> np.ndarray:
        """The damage of going from one count to another at each merge. Counts never grow."""
        levels = np.arange(len(self.counts))
        steps = self.damage[:, None, :] - self.damage[:, :, None]
        return np.where(levels[:, None] <= levels, steps, np.inf)

    @cached_property
    def _macs(self) -> np.ndarray:
        """The MACs from each merge to the next, at each count."""
        macs, shares = np.zeros_like(self.damage), np.array(self.counts) / self.length
        for op, (site, power) in self.places.items():
            macs[site] += (
                sum(f * prod(map(len, axes)) for f, axes in self.graph.facts[op].macs) * shares**power
            )
        return macs

    def _power(self, op: Op) -> int:
        if not any(value.from_input for value in op.inputs):
            return 0
        if self.graph.facts[op].macs:
            return 1 if read_product(op) else 2
        return 2 if "softmax" in op.name else 1


class TokenMerging(PositionTransform[Encoder, Schedule]):
    """Merges tokens that are alike after attention, and gives each position its token back afterwards."""

    name, by_default, order = "tokens", True, 11

    def find_parts(self, graph: Graph) -> list[Encoder]:
        (stacks, reasons), found = find_stacks(graph), []
        for stack in stacks:
            encoder = Encoder(stack, graph)
            try:
                schedule = encoder.even(encoder.counts[-1], guided=True)
                verify_shapes(graph, edited(graph.model, self.edits(encoder, schedule)))
                found.append(encoder)
            except LeftAlone as reason:
                reasons.append(str(reason))
        where = " in some layers" if found else ""
        self.notes = [f"Tokens are not merged{where}: {reason}." for reason in reasons[:1]]
        return found

    def options(self, part: Encoder, grid: SizeGrid) -> list[Schedule]:
        timed = isinstance(grid.cost, LatencyCost)
        if timed not in part.schedules:
            part.schedules[timed] = part.best_schedules(timed)
        return part.schedules[timed]

    def touched(self, part: Encoder, graph: Graph) -> Collection[Op | str]:
        return part.places.keys()

    def share_of(self, item: Any, part: Encoder, option: Schedule, widths: Widths) -> float:
        site, power = part.places.get(item, (0, 0))
        return (option.counts[site] / part.length) ** power

    def added_work(self, part: Encoder, option: Schedule) -> Work:
        steps = pairwise([part.length, *option.counts])
        return Work(*map(sum, zip(*(part.merge_work(a, b) for a, b in steps if a > b), strict=True)))

    def calibrated(self, parts: Sequence[Encoder], calibrator: Calibrator) -> Sequence[Encoder]:
        for part in parts:
            calibrator.once(self._calibrate, part)
        return parts

    def damage(self, part: Encoder, options: Sequence[Schedule], calibrator: Calibrator) -> np.ndarray:
        """Measure a few of the schedules, and correct the others' estimates by their neighbours'."""
        logs = np.log([part.predicted(option) + 1e-30 for option in options])
        shares = np.array([np.mean(option.counts) / part.length for option in options])
        shares[logs < logs.max() + np.log(_FREE)] = np.inf
        some = sorted({int(abs(shares - goal).argmin()) for goal in _MEASURED}, key=logs.__getitem__)
        measured = [calibrator.once(self._measure, part, options[i]) for i in track(some, "Merging tokens")]
        return np.exp(logs + np.interp(logs, logs[some], np.log(np.add(measured, 1e-30)) - logs[some]))

    def edits(self, part: Encoder, option: Schedule) -> list[Edit]:
        quotas = iter(part.quotas(option))
        edits = (
            MergeTokens(module=b.call.module, quotas=[*islice(quotas, len(b.sums))])
            for b in part.stack.blocks
        )
        return [edit for edit in edits if edit.quotas[-1].keep < part.length]

    def describe(self, part: Encoder, option: Schedule) -> tuple[str, int, int]:
        return "tokens, mean over layers", part.length, round(np.mean(option.counts))

    def report_fields(self, chosen: Mapping[Encoder, Schedule]) -> dict[str, Any]:
        counts = [
            f"Of {part.length:,} tokens, the layers of {part.name} keep {', '.join(map(str, option.counts))}."
            for part, option in chosen.items()
        ]
        return {"notes": [*counts, *self.notes]}

    def _calibrate(self, calibrator: Calibrator, part: Encoder) -> None:
        """Find whether the first token's attention is a good guide, and then the damage of each merge."""
        roughly, last = (
            partial(self._measure, calibrator, part, share=_ROUGHLY),
            part.counts[len(part.counts) // 2],
        )
        part.guided = roughly(part.even(last, guided=True)) < roughly(part.even(last, guided=False))
        part.damage = estimate_merges(
            lambda counts: roughly(Schedule(tuple(counts), part.guided)), len(part.damage), part.counts
        )
        part.schedules.clear()

    def _measure(self, calibrator: Calibrator, part: Encoder, option: Schedule, share: float = 1.0) -> float:
        model = edited(calibrator.graph.model, self.edits(part, option))
        return calibrator.once(Reference).damage(model, share)


TRANSFORMS.add(TokenMerging.name, TokenMerging)


def _best_paths(damage: np.ndarray, costs: np.ndarray) -> list[tuple[int, ...]]:
    """Return the path from level 0 of least damage at each cost. The arrays are (site, from, to)."""
    fronts: dict[int, list[_Path]] = {0: [_Path(0.0, 0.0, ())]}
    for lost, spent in zip(damage.tolist(), costs.tolist(), strict=True):
        fronts = {
            to: _unbeaten(
                _Path(path.damage + lost[at][to], path.cost + spent[at][to], (*path.levels, to))
                for at, paths in fronts.items()
                for path in (paths if at <= to else ())
            )
            for to in range(len(lost))
        }
    return [path.levels for path in _unbeaten(chain(*fronts.values()))]


class _Path(NamedTuple):
    damage: float
    cost: float
    levels: tuple[int, ...]


def _unbeaten(paths: Iterable[_Path]) -> list[_Path]:
    """Return the paths from the least damage on, of which each costs noticeably less than the last."""
    found: list[_Path] = []
    for path in sorted(paths):
        if not found or path.cost < found[-1].cost * (1 - _FINEST):
            found.append(path)
    return found
