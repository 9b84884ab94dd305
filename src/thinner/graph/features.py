"""The features that pass between modules, and the chain of modules that hands them from input to output."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

from thinner.graph.trace import Call, Op, Trace, Value


def in_flight(trace: Trace) -> list[int]:
    """Count the activations that are waiting to be read, after each number of ops."""
    changes = [0] * (len(trace.ops) + 2)
    for op in trace.ops:
        for value in op.outputs:
            if is_activation(value) and value.readers:
                changes[op.index + 1] += 1
                changes[max(reader.index for reader in value.readers) + 1] -= 1
    return list(accumulate(changes))


def channel_axis(trace: Trace, call: Call) -> int:
    """Return the channel axis of a call's output, 1 or the last, going by the latest layer of its shape."""
    value = feature_of(call)
    assert value is not None
    for op in reversed(trace.ops[: call.stop]):
        first = any(word in op.name for word in ("conv", "batch_norm", "group_norm", "instance_norm"))
        is_layer = first or "layer_norm" in op.name or has_weights(op)
        if is_layer and op.outputs and op.outputs[0].shape == value.shape:
            return 1 if first else value.ndim - 1
    return 1 if value.ndim > 3 else value.ndim - 1


def feature_of(call: Call) -> Value | None:
    """Return the call's first floating-point output, if it has more than a batch axis."""
    value = next((value for value in call.outputs if value.dtype.is_floating_point), None)
    return value if value and value.ndim > 1 else None


def is_activation(value: Value) -> bool:
    """Return whether a value is computed from the input, and is no mask or position."""
    return value.from_input and value.from_data


def has_weights(op: Op) -> bool:
    """Return whether the op applies a learned matrix, kernel or table to the input."""
    learned = any(v.from_data and not v.from_input and sum(n > 1 for n in v.shape) > 1 for v in op.inputs)
    return learned and any(value.from_input for value in op.inputs)


@dataclass(frozen=True)
class Link:
    """A module in the chain from input to output: it has weights, runs once and opens no side path."""

    name: str
    axis: int
    """Where its output has the channels."""
    width: int
    size: tuple[int, ...]
    """The other axes of its output on the example, without the batch."""
    length: int | None
    """The length of the tuple that it returns, if it returns one."""
    stop: int
    """How many ops have run when it ends."""

    @property
    def dims(self) -> int:
        """The number of axes of positions in `maps`."""
        return max(len(self.size), 1)

    def maps(self, output: Any) -> Tensor:
        """Return a copy of the module's output as (samples, channels, *positions)."""
        features = (output if self.length is None else output[0]).clone()
        return features.movedim(self.axis, 1) if self.size else features[..., None]

    def output(self, maps: Tensor, like: Any = None) -> Any:
        """Invert `maps`. The further items of a tuple are those of `like`, or None."""
        features = maps.movedim(1, self.axis) if self.size else maps[..., 0]
        features = features if self.axis == 1 else features.contiguous()
        return features if self.length is None else (features, *(like or [None] * self.length)[1:])


def find_links(trace: Trace, lengths: Mapping[str, int | None]) -> list[Link]:
    """Return the shortest links, in order. `lengths` has each candidate's `Link.length`."""
    waiting = in_flight(trace)
    children: dict[Call | None, list[Call]] = defaultdict(list)
    for call in trace.calls:
        children[call.parent].append(call)

    def products(call: Call) -> int:
        """Count the call's products. Adding a table of positions is none."""
        return sum(has_weights(op) and op.name != "add" for op in trace.ops[call.start : call.stop])

    def is_link(call: Call) -> bool:
        value = feature_of(call)
        return (
            bool(call.module and value and value is call.outputs[0] and is_activation(value))
            and call.module in lengths
            and trace.call_counts[call.module] == 1
            and any(map(is_activation, call.inputs))
            and waiting[call.stop] <= max(waiting[call.start], 1)
            and products(call) > 0
        )

    def shortest(call: Call) -> list[Call]:
        parts = [link for child in children[call] for link in shortest(child)]
        if not is_link(call):
            return parts
        parts = [part for part in parts if waiting[part.stop] <= waiting[call.stop]]
        return parts if len(parts) > 1 and sum(map(products, parts)) == products(call) else [call]

    return [_link(trace, call, lengths[call.module]) for call in shortest(trace.calls[0])]


def _link(trace: Trace, call: Call, length: int | None) -> Link:
    axis, shape = channel_axis(trace, call), call.outputs[0].shape
    size = tuple(n for index, n in enumerate(shape) if index not in (0, axis))
    return Link(call.module, axis, shape[axis], size, length, call.stop)
