"""From recorded runs to channel groups: the positions, across all tensors, that can go only together.

`Coupling` applies the op rules, and freezes what the record cannot show to be safe. `find_groups` then
gathers the tied positions.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from thinner.core.errors import ThinnerError, brief
from thinner.core.weights import named_tensors
from thinner.graph.flow import Facts, Flow, Sink
from thinner.graph.labels import Axis, Labels, Reason
from thinner.graph.rules import rule_for
from thinner.graph.trace import Op, Trace, Value

Role: TypeAlias = Literal["produces", "consumes", "carries"]
"""A weight's axis makes the channels or sums over them; a bias, norm or depthwise filter carries them."""


class _Axes(dict[Value, list[Axis]]):
    """The axes of every value. A value that no op made gets its axes when first asked for."""

    def __init__(self, labels: Labels, tensors: dict[str, list[Axis]]) -> None:
        self.labels, self.tensors = labels, tensors

    def __missing__(self, value: Value) -> list[Axis]:
        if value.name in self.tensors:
            return self.setdefault(value, self.tensors[value.name])
        if value.producer:
            op = value.producer
            reason = Reason("the op's rule says nothing of this output", op.name, op.module)
        elif value.source == "input":
            reason = Reason("the model's input")
        else:
            module = value.readers[0].module if value.readers else ""
            reason = Reason("it meets a tensor that is neither a parameter nor a buffer", module=module)
        return self.setdefault(value, [self.labels.fixed(size, reason) for size in value.shape])


class Coupling:
    """The labels of every axis in some runs of one model, and the facts about every op."""

    def __init__(self, model: nn.Module, traces: list[Trace], protected: Collection[str]) -> None:
        self.labels = Labels()
        self.facts: dict[Op, Facts] = {}
        self.unknown: dict[str, str] = {}
        """Each op without a rule, with a module that runs it."""
        tensors = named_tensors(model)
        self.tensors = {
            name: [self.labels.fresh(n) for n in tensor.shape] for name, tensor in tensors.items()
        }
        self.axes = _Axes(self.labels, self.tensors)

        read = {name for trace in traces for name in trace.tensors}
        for name, tensor in tensors.items():
            if name in protected:
                self.labels.freeze(self.tensors[name], Reason("protected by ignore", module=owner(name)))
            elif not tensor.is_floating_point():
                why = f"it meets a tensor of {tensor.dtype}"
                self.labels.freeze(self.tensors[name], Reason(why, module=owner(name)))
        for trace in traces:
            for op in trace.ops:
                self._apply_rule(op)
            self._tie_attention_widths(trace)
            self._pair_heads(model, trace)
            self._tie_state(trace)
            self._freeze_exits(trace)
        unread = {name: t for name, t in tensors.items() if name not in read and t.is_floating_point()}
        self._freeze_around_unread(traces, unread)
        self.labels.resolve_grids()

    def _apply_rule(self, op: Op) -> None:
        flow = Flow(op, self.labels, self.axes)
        why = "no rule says how channels cross this op"
        if rule := rule_for(op.function):
            try:
                rule(flow)
            except Exception as error:
                if not getattr(rule, "__module__", "").startswith("thinner."):
                    raise ThinnerError(
                        f"The rule for op {op.name!r} failed in module {op.module!r} ({brief(error)}). "
                        "Mend or replace it with thinner.op_rule."
                    ) from error
                why = "the op's rule does not cover these arguments"
            else:
                self.facts[op] = flow.facts
                return
        self.facts[op], reason = Facts(), flow.reason(why)
        self._freeze_values(op.inputs, reason)
        for value in op.outputs:
            self.axes[value] = [self.labels.fixed(size, reason) for size in value.shape]
        if op.outputs and any(value.from_data for value in op.inputs):
            self.unknown.setdefault(op.name, op.module)

    def _tie_attention_widths(self, trace: Trace) -> None:
        """Tie the input, the heads and the output of torch's attention, which insists on one width."""
        calls: dict[int, list[Op]] = defaultdict(list)
        for op in trace.ops:
            if op.name == "linear" and op.site and op.site.function == "multi_head_attention_forward":
                calls[id(op.site)].append(op)
        for query, *_, output in calls.values():
            for axis in self.axes[output.args["weight"]]:
                self.labels.tie(axis, self.axes[query.args["input"]][-1])

    def _pair_heads(self, model: nn.Module, trace: Trace) -> None:
        """Tie heads in pairs, as the fused path of `nn.TransformerEncoder` for padded batches needs."""
        for call in trace.calls:
            module = model.get_submodule(call.module)
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                self.labels.tie(*np.split(self.axes[call.inputs[0]][-1], 2))

    def _tie_state(self, trace: Trace) -> None:
        """Tie a tensor that a run leaves on a module to the one that it replaces in the next call."""
        for old, new in trace.carried:
            for before, after in zip(self.axes[old], self.axes[new], strict=False):
                if len(before) == len(after):
                    self.labels.tie(before, after)

    def _freeze_exits(self, trace: Trace) -> None:
        """Freeze what the model returns, and everything in reach of code that branches on data."""
        self._freeze_values(trace.outputs, Reason("the model's output"))
        scalars = [op for op in trace.ops if op.decision is not None and not op.outputs]
        reads = trace.escapes + [(op.name, op.inputs[0], op.call) for op in scalars]
        for function, value, call in reads:
            self._freeze_values([value], Reason("Python reads its values", function, call.module))
        branching = {call: function for function, value, call in reads if value.from_data}
        for call, function in branching.items():
            reason = Reason("the code may branch on data, and only one path was seen", function, call.module)
            self._freeze_values(trace.visible(call), reason)

    def _freeze_around_unread(self, traces: list[Trace], unread: dict[str, Tensor]) -> None:
        """Freeze all that could feed a parameter which no run read: all that the nearest module sees.

        A buffer is no layer, and only holds the axes that are as long as one of its own.
        """
        calls = defaultdict(list)
        for trace in traces:
            for call in trace.calls:
                calls[call.module].append((trace, call))
        done = set()
        for name, tensor in unread.items():
            module = owner(name)
            while module not in calls:
                module = owner(module)
            if module in done:
                continue
            visible = (value for trace, call in calls[module] for value in trace.visible(call))
            axes = [axis for value in visible for axis in self.axes[value]]
            if isinstance(tensor, nn.Parameter):
                done.add(module)
            else:
                axes = [axis for axis in axes if len(axis) in tensor.shape]
            why = f"it could feed {name!r}, which no example uses; add one that does"
            self.labels.freeze(axes, Reason(why, module=module))

    def _freeze_values(self, values: Iterable[Value], reason: Reason) -> None:
        self.labels.freeze((axis for value in values for axis in self.axes[value]), reason)


def owner(name: str) -> str:
    """Return the name of the module that holds this tensor or module."""
    return name.rpartition(".")[0]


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
    return groups, np.append(unit_of_root[roots], -1)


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
