"""The channel graph of a model, and choices of channels to remove from it (`Cut`) or to copy (`Growth`)."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, suggest
from thinner.core.outputs import outputs_on
from thinner.core.torch_private import COMPILED_CHILD
from thinner.core.weights import check_device, device_of, named_tensors
from thinner.graph.coupling import Coupling, Group, find_groups
from thinner.graph.labels import Axis, is_fixed
from thinner.graph.runs import Generation, describe_inputs, record_runs, set_inputs
from thinner.graph.trace import Value
from thinner.nn.routers import check_static
from thinner.nn.switch import refuse_elastic


class Graph:
    """The groups of coupled channels in a model, found by recording runs of it.

    `model` must be a private copy, since the form of its inputs is noted on it. The runs are on `example`,
    on variants of it, and on any `extra` inputs. The modules that match `ignore` must not change.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> [(group.name, group.width) for group in Graph(model, Batch((torch.ones(1, 4),))).free]
    [('0', 8)]
    """

    def __init__(
        self,
        model: nn.Module,
        example: Batch,
        *,
        ignore: str | Iterable[str] = (),
        extra: Sequence[Batch] = (),
    ) -> None:
        refuse_elastic(model)
        check_static(model)
        check_device(device_of(model))
        self.model = model
        set_inputs(model, describe_inputs(example))
        self.protected = protected_by(model, ignore)
        """The parameters and buffers that must not change."""
        self.traces = record_runs(model, example, extra)
        """The first is the example, in eval mode."""
        coupling = Coupling(model, self.traces, self.protected)
        self.axes, self.tensors, self.facts = coupling.axes, coupling.tensors, coupling.facts
        self.unknown_ops = coupling.unknown
        self.groups, self._unit_of = find_groups(coupling)
        self._group_of = np.repeat(np.arange(len(self.groups)), [group.width for group in self.groups])
        self._counts: dict[int, tuple[Axis, dict[Group, float]]] = {}
        for op, facts in self.facts.items():
            for sink in facts.sinks:
                for group in self.groups_on(self.axes[sink.value][sink.dim]):
                    group.sinks.append((op, sink))

    @property
    def free(self) -> list[Group]:
        """The groups that can be cut."""
        return [group for group in self.groups if not group.frozen]

    @property
    def batches(self) -> list[Batch]:
        """The inputs on which a changed model is compared with this one."""
        return [trace.batch for trace in self.traces]

    @cached_property
    def generations(self) -> list[Batch]:
        """A short call of `generate`, if the model has that method, whose code also reads the modules."""
        calls: list[Batch] = [Generation(self.batches[0].args, self.batches[0].kwargs)]
        try:
            outputs_on(self.model, calls)
        except Exception:  # the model has no such method, or rejects the call
            return []
        return calls

    @property
    def runs(self) -> list[Batch]:
        """All the calls that must go on working when a module is replaced."""
        return self.batches + self.generations

    def units(self, axis: Axis) -> NDArray[np.int64]:
        """Return the number of the unit at each position of an axis, or -1 where there is none."""
        return self._unit_of[np.maximum(axis, -1)]

    def groups_on(self, axis: Axis) -> dict[Group, float]:
        """Return the groups that lie on an axis, each with its mean number of positions for a unit."""
        if is_fixed(axis):
            return {}
        if id(axis) not in self._counts:
            units = self.units(axis)
            indices, counts = np.unique(self._group_of[units[units >= 0]], return_counts=True)
            pairs = zip([self.groups[index] for index in indices], counts.tolist(), strict=True)
            self._counts[id(axis)] = axis, {group: count / group.width for group, count in pairs}
        return self._counts[id(axis)][1]

    def positions(self, group: Group, axis: Axis) -> NDArray[np.int64] | None:
        """Return each unit's positions on an axis, as (width, k), or None unless all have equally many."""
        local = self.units(axis) - group.start
        at = np.flatnonzero((local >= 0) & (local < group.width))
        counts = np.bincount(local[at], minlength=group.width)
        if not len(at) or (counts != counts[0]).any():
            return None
        return at[np.argsort(local[at], kind="stable")].reshape(group.width, -1)


class Cut:
    """A choice of units to remove from each group, and what that leaves of every axis."""

    def __init__(self, graph: Graph, removed: Mapping[Group, ArrayLike]) -> None:
        self.graph = graph
        arrays = {group: np.asarray(units, np.int64) for group, units in removed.items()}
        self.removed = {group: units for group, units in arrays.items() if len(units)}
        self._copies = np.ones(sum(group.width for group in graph.groups) + 1, np.int64)
        """How often each unit occurs afterwards. The last item is for the positions that have no unit."""
        for group, units in self.removed.items():
            assert not group.frozen and len(units) < group.width, "a cut leaves each group a unit"
            self._copies[group.start + units] = 0
        self._kept: dict[int, tuple[Axis, NDArray[np.int64] | None]] = {}

    def kept(self, axis: Axis) -> NDArray[np.int64] | None:
        """Return the old position of each one that an axis has afterwards, or None if it stays as it is."""
        if is_fixed(axis):
            return None
        if id(axis) not in self._kept:
            units = self.graph.units(axis)
            copies = self._copies[units]
            self._kept[id(axis)] = axis, _repeat_runs(units, copies) if (copies != 1).any() else None
        return self._kept[id(axis)][1]

    def length(self, axis: Axis) -> int:
        """Return the length of an axis after the cut."""
        kept = self.kept(axis)
        return len(axis if kept is None else kept)

    def shape(self, value: Value) -> tuple[int, ...]:
        """Return the shape of a value after the cut."""
        return tuple(map(self.length, self.graph.axes[value]))

    def adjust(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """Change the kept values of a parameter with these axes, in place. Only `Growth` has need to."""
        return tensor

    def groups_in(self, values: Iterable[Value]) -> set[Group]:
        """Return the cut groups that run through these values."""
        axes = (axis for value in values for axis in self.graph.axes[value])
        return {group for axis in axes for group in self.graph.groups_on(axis) if group in self.removed}


def _repeat_runs(units: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the source of each new position. A run of one unit's, such as a head's, repeats whole."""
    runs = np.cumsum(np.diff(units, prepend=units[0]) != 0)
    sources = np.repeat(np.arange(len(units)), counts)
    copy = np.arange(len(sources)) - np.repeat(np.cumsum(counts) - counts, counts)
    return sources[np.lexsort((sources, copy, runs[sources]))]


def protected_by(model: nn.Module, patterns: str | Iterable[str]) -> set[str]:
    """Name the tensors of the modules that match a pattern, with or without a wrapper's prefix."""
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise ThinnerError(
                f"ignore takes module names or patterns such as 'head.*', not {type(pattern).__name__}."
            )
        bare = pattern.removeprefix(f"{COMPILED_CHILD}.").removeprefix("module.")
        matches = [m for name, m in modules.items() if fnmatchcase(name, pattern) or fnmatchcase(name, bare)]
        if not matches:
            raise ThinnerError(
                f"No module matches ignore={pattern!r}.{suggest(pattern, filter(None, modules))}"
            )
        chosen.update(tensor for module in matches for tensor in named_tensors(module).values())
    return {name for name, tensor in named_tensors(model).items() if tensor in chosen}


class Growth(Cut):
    """How often each unit of some groups is to occur. It is a cut that keeps positions more than once.

    A copy follows its original on every axis, so sums, concatenations and reshapes still line up.
    `noise`, from 0 to 1, is how unevenly the copies share each weight that read the original.
    """

    def __init__(
        self, graph: Graph, counts: Mapping[Group, NDArray[np.int64]], noise: float = 0.0, seed: int = 0
    ) -> None:
        super().__init__(graph, {})
        self.removed = {group: np.empty(0, np.int64) for group in counts}
        self.noise, self.seed = noise, seed
        for group, times in counts.items():
            assert not group.frozen and min(times) >= 1, "growth removes nothing"
            self._copies[group.start : group.start + group.width] = times
        readers = (member for group in counts for member in group.with_role("consumes"))
        self._summed = {id(graph.tensors[member.tensor][member.axis]) for member in readers}

    def adjust(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """Share each weight that sums over a unit among the unit's copies, in place."""
        for dim, axis in enumerate(axes):
            if id(axis) in self._summed and (sources := self.kept(axis)) is not None:
                generator = torch.Generator().manual_seed(self.seed + int(axis[0]))
                _share(tensor.movedim(dim, -1), sources, self.noise, generator)
        return tensor


def _share(weight: Tensor, sources: NDArray[np.int64], noise: float, generator: torch.Generator) -> None:
    """Divide weights among copies along the last axis: each takes its part and leaves the rest to the next.

    Of the two subtractions, one has an operand of at least half the other and so does not round.
    The parts therefore add up to the weight exactly, in any dtype.
    """
    order, counts = np.argsort(sources, kind="stable"), np.bincount(sources)
    firsts = np.cumsum(counts) - counts
    for turn in range(counts.max() - 1):
        shared = counts > turn + 1
        this, following = (torch.as_tensor(order[firsts[shared] + turn + step]) for step in (0, 1))
        whole = weight[..., this]
        jitter = torch.empty(whole.shape).uniform_(1 - noise, 1 + noise, generator=generator)
        rest = whole - whole * (jitter / torch.as_tensor(counts[shared] - turn)).to(whole)
        weight[..., this], weight[..., following] = whole - rest, rest
