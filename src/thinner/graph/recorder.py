"""Recording one run of a model as a `Trace`."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from thinner.core.batches import Batch
from thinner.core.nests import tensors_in
from thinner.core.torch_private import OpOverload, schema_of, tree_leaves, tree_map_only
from thinner.core.weights import named_tensors
from thinner.graph.intercept import Interceptor, defaults, execute
from thinner.graph.trace import Call, Op, Source, Trace, Value, flatten, is_templated, storage_of

_PACKING = ("_pack_padded_sequence", "_pad_packed_sequence")
"""Ops whose integer results count positions, whatever the data."""


def record(model: nn.Module, batch: Batch, *, training: bool = False) -> Trace:
    """Run the model on a copy of `batch` and return what happened. The model is left as it was."""
    batch = batch.plain
    recorder = _Recorder(model, Trace(batch, training))
    inputs = batch.map(lambda tensor: tensor.detach().clone())
    for tensor in inputs.tensors:
        recorder.track(tensor, "input", from_input=True, from_data=tensor.is_floating_point())
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, ScriptModule):  # which takes no hooks; its ops count as its parent's
                enter = partial(recorder.enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        try:
            output = recorder.run(model, inputs, training=training)
        except Exception as error:
            raise batch.rejected(model, error) from error
    recorder.trace.outputs = [recorder.value(tensor) for tensor in tensors_in(output)]
    for value in recorder.trace.outputs:
        value.returned = True
    return recorder.trace


class _Recorder(Interceptor):
    def __init__(self, model: nn.Module, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self.seen: dict[int, tuple[Value, Tensor]] = {}  # holding the tensor keeps its id unique
        self.written: dict[object, Value] = {}
        self.held = _held_tensors(model)
        self.stack: list[Call] = []
        self.counts: Counter[str] = Counter()

    def track(self, tensor: Tensor, source: Source, **fields: Any) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, source, **fields)
        self.seen[id(tensor)] = value, tensor
        return value

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) in self.seen:
            value = self.seen[id(tensor)][0]
            if value.producer and self.written and (part := self.written.get(storage_of(tensor))):
                value.from_input |= part.from_input  # data was written into a view of it
                value.from_data = True
            return value
        if (name := self.names.get(id(tensor))) is None:
            return self.track(tensor, "constant")
        learned = isinstance(tensor, nn.Parameter)
        value = self.track(tensor, "parameter" if learned else "buffer", name=name, from_data=learned)
        self.trace.tensors[name] = value
        return value

    def values(self, nest: Any) -> list[Value]:
        return [self.value(leaf) for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        parent = self.stack[-1] if self.stack else None
        call = Call(name, self.counts[name], parent, self.values((args, kwargs)), start=len(self.trace.ops))
        call.plain = not kwargs and all(isinstance(arg, Tensor) for arg in args)
        self.counts[name] += 1
        self.trace.calls.append(call)
        self.stack.append(call)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self.stack.pop()
        call.outputs, call.stop = self.values(output), len(self.trace.ops)
        call.plain &= isinstance(output, Tensor)
        if not self.stack:
            for place, new in _held_tensors(module).items():
                if (old := self.held.get(place)) is not new and id(old) in self.seen:
                    self.trace.carried.append((self.seen[id(old)][0], self.value(new)))

    def escape(self, function: str, tensor: Tensor) -> None:
        self.value(tensor).returned = True
        self.trace.escapes.append((function, self.value(tensor), self.stack[-1]))

    def measure(self, tensor: Tensor) -> None:
        if self.stack and id(tensor) in self.seen:
            self.stack[-1].measures |= self.seen[id(tensor)][0].from_input

    def handle(self, function: OpOverload, name: str, args: dict[str, Any]) -> Any:
        described = {key: self.describe(arg) for key, arg in (defaults(function) | args).items()}
        inputs = flatten(list(described.values()), Value)
        call = self.stack[-1] if self.stack else self.trace.calls[0]
        op = Op(function, name, described, inputs, call, self.site, len(self.trace.ops))
        result = execute(function, args)
        from_input = any(value.from_input for value in inputs)
        from_data = any(value.from_data for value in inputs) and not is_templated(name)
        for tensor in flatten(result):
            counts = name in _PACKING and not tensor.is_floating_point()
            value = self.track(
                tensor, "op", producer=op, from_input=from_input, from_data=from_data and not counts
            )
            op.outputs.append(value)
            if from_data and schema_of(function).is_mutable:
                self.written[storage_of(tensor)] = value
        for value in inputs:
            value.readers.append(op)
        if from_data and name not in _PACKING and _decides(function, result):
            op.decision = tree_map_only(Tensor, Tensor.clone, result)
        self.trace.ops.append(op)
        return result

    def describe(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self.describe(item) for item in arg]
        return self.value(arg) if isinstance(arg, Tensor) else arg


def _held_tensors(model: nn.Module) -> dict[tuple[int, str], Tensor]:
    """Return the buffers and tensor attributes of every module."""
    return {
        (id(module), name): item
        for module in model.modules()
        for name, item in (
            *vars(module).items(),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        )
        if isinstance(item, Tensor)
    }


def _decides(function: OpOverload, result: Any) -> bool:
    """Return whether the op makes a Python number, or a new tensor of indices or truth values."""
    if any(returned.alias_info for returned in schema_of(function).returns):
        return False
    tensors = flatten(result)
    if not tensors:
        return result is not None
    return not all(t.is_floating_point() or t.is_complex() for t in tensors)
