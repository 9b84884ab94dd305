"""The channel graph of a model, and a cut: a choice of channels to remove from it."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, suggest
from thinner.core.torch_private import COMPILED_CHILD
from thinner.core.weights import check_device, device_of, named_tensors
from thinner.graph.coupling import Coupling
from thinner.graph.groups import Group, find_groups
from thinner.graph.inputs import describe_inputs, set_inputs
from thinner.graph.labels import Axis, is_fixed
from thinner.graph.runs import generations, record_runs
from thinner.graph.trace import Value
from thinner.nn.routers import check_static
from thinner.nn.switch import refuse_elastic


class Graph:
    """The groups of coupled channels in a model, found by recording runs of it.

    Args:
        model: A private copy of the user's model, since the form of its inputs is noted on it.
        example: The input to record. Variants of it are recorded too.
        ignore: Names or patterns of the modules that must not change.
        extra: Further inputs, which take paths that the example does not.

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
        return generations(self.model, self.traces[0].batch)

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
        self._gone = np.zeros(sum(group.width for group in graph.groups) + 1, bool)
        for group, units in self.removed.items():
            assert not group.frozen and len(units) < group.width, "a cut leaves each group a unit"
            self._gone[group.start + units] = True
        self._kept: dict[int, tuple[Axis, NDArray[np.int64] | None]] = {}

    def kept(self, axis: Axis) -> NDArray[np.int64] | None:
        """Return the surviving positions of an axis, or None if all survive."""
        if is_fixed(axis):
            return None
        if id(axis) not in self._kept:
            gone = self._gone[self.graph.units(axis)]
            self._kept[id(axis)] = axis, np.flatnonzero(~gone) if gone.any() else None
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
