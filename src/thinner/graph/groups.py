"""Channel groups: the sets of positions, across all tensors, that can be removed only together."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinner.graph.coupling import Coupling, owner
from thinner.graph.flow import Sink
from thinner.graph.labels import Axis, Reason, is_fixed
from thinner.graph.trace import Op, Value

Role: TypeAlias = Literal["produces", "consumes", "carries"]
"""A weight's axis makes the channels or sums over them; a bias, norm or depthwise filter carries them."""


@dataclass(frozen=True, eq=False)
class Member:
    """The part of one axis of a parameter or a buffer that belongs to a group."""

    tensor: str
    axis: int
    role: Role
    positions: NDArray[np.int64]
    """Shape (width, k): row u holds the positions along the axis that go with unit u."""


@dataclass(eq=False)
class Group:
    """Units that are alike, such as a layer's channels or heads, each with a slice of the same tensors.

    A unit is the least that can be removed. `frozen` says why none can be, if that is so.
    """

    name: str
    members: list[Member]
    start: int
    """The number of its first unit, among all the units of the model."""
    frozen: Reason | None = None
    sinks: list[tuple[Op, Sink]] = field(default_factory=list, repr=False)
    """Every place where an op reduces over the group's channels."""

    @property
    def width(self) -> int:
        """The number of units."""
        return len(self.members[0].positions)

    @property
    def step(self) -> int:
        """How many of a layer's channels make one unit, such as the size of a head."""
        return min(member.positions.shape[1] for member in self.with_role("produces") or self.members)

    @property
    def exact(self) -> bool:
        """Whether a cut equals zeroing. If not, a norm takes its statistic over the survivors."""
        return not any(sink.statistic for _, sink in self.sinks)

    def with_role(self, role: Role) -> list[Member]:
        """Return the members that have this role."""
        return [member for member in self.members if member.role == role]


def find_groups(coupling: Coupling) -> tuple[list[Group], NDArray[np.int64]]:
    """Return the groups in the order of the model's tensors, and each label's unit, or -1.

    A unit is a set of tied labels. Units form a group when they have equally many positions
    on the same axes, and are frozen for the same reason or not at all.
    """
    labels = coupling.labels
    everything = np.arange(labels.count)
    roots, frozen = labels.find(everything), labels.frozen(everything)
    read = {value.name for value in coupling.axes}
    axes = {
        (name, dim): roots[axis]
        for name, row in coupling.tensors.items()
        for dim, axis in enumerate(row)
        if name in read
    }
    # Units that are alike get the same signature: the sum of a random number for each axis they lie on.
    salts = np.random.default_rng(0).integers(1, 2**63, len(axes), np.uint64)
    signature = np.zeros(labels.count, np.uint64)
    for salt, units in zip(salts, axes.values(), strict=True):
        np.add.at(signature, units, salt)
    signature += (frozen > 0).astype(np.uint64)

    roles = _roles(coupling)
    members: dict[int, list[Member]] = defaultdict(list)
    units_of: dict[int, Axis] = {}
    for (name, dim), units in axes.items():
        for key in np.unique(signature[units]).tolist():
            at = np.flatnonzero(signature[units] == key)
            units_of[key] = np.unique(units[at])
            positions = at[np.argsort(units[at], kind="stable")].reshape(len(units_of[key]), -1)
            members[key].append(Member(name, dim, roles.get((name, dim), "carries"), positions))

    groups: list[Group] = []
    unit_of_root, start, names = np.full(labels.count, -1), 0, defaultdict[str, int](int)
    for key, units in units_of.items():
        number = int(frozen[units[0]])
        group = Group("", members[key], start, labels.reasons[number - 1] if number else None)
        makers = group.with_role("produces")
        if group.width > 1 and (makers or not group.frozen):
            first = (makers or group.members)[0].tensor
            base = owner(first).removesuffix(".parametrizations.weight") or first
            names[base] += 1
            group.name = base if names[base] == 1 else f"{base}#{names[base]}"
            unit_of_root[units] = np.arange(start, start + group.width)
            start += group.width
            groups.append(group)
    unit_of = np.append(unit_of_root[roots], -1)
    _attach_sinks(coupling, groups, unit_of)
    return groups, unit_of


def _attach_sinks(coupling: Coupling, groups: list[Group], unit_of: NDArray[np.int64]) -> None:
    starts = [group.start for group in groups]
    for op, facts in coupling.facts.items():
        for sink in facts.sinks:
            axis = coupling.axes[sink.value][sink.dim]
            if not is_fixed(axis):
                units = unit_of[np.maximum(axis, -1)]
                for index in np.unique(np.searchsorted(starts, units[units >= 0], "right")):
                    groups[index - 1].sinks.append((op, sink))


def _roles(coupling: Coupling) -> dict[tuple[str, int], Role]:
    roles: dict[tuple[str, int], Role] = {}
    for facts in coupling.facts.values():
        uses: list[tuple[Value, int, Role]] = [(value, dim, "produces") for value, dim in facts.sources]
        uses += [(sink.value, sink.dim, "consumes") for sink in facts.sinks if facts.macs]
        for value, dim, role in uses:
            if not value.from_input and (weight := _weight_behind(value)):
                passed = [axis is coupling.axes[value][dim] for axis in coupling.axes[weight]]
                if any(passed) or weight.ndim == value.ndim:
                    roles.setdefault((weight.name, passed.index(True) if any(passed) else dim), role)
    return roles


def _weight_behind(value: Value) -> Value | None:
    """Return the parameter from which a weight is computed, following the largest input of each op."""
    while value.producer and value.producer.inputs:
        value = max(value.producer.inputs, key=lambda source: np.prod(source.shape))
    return value if value.source == "parameter" else None
