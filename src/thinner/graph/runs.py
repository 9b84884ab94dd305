"""Recording runs of a model, chosen so that its graph holds beyond the example, and naming untried paths.

The form of the example then travels on the model, so that a saved folder can hold a probe.
"""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError
from thinner.core.nests import encode, tensors_in
from thinner.core.torch_private import OpOverload, child_table, schema_of, tree_leaves, tree_map_only
from thinner.core.weights import named_tensors
from thinner.graph.intercept import Interceptor, defaults, execute
from thinner.graph.trace import Call, Op, Source, Trace, Value, flatten, is_templated, storage_of

_PACKING = ("_pack_padded_sequence", "_pad_packed_sequence")
"""Ops whose integer results count positions, whatever the data."""
_CACHES = ("cache", "past_key_values", "cache_params")
_HOUSEKEEPING = ("_", "set_", "reset", "init", "load_", "resize_", "tie_", "freeze", "unfreeze")
"""The beginnings of the names of methods that are private, or that change a model and do not run it."""
_ATTRIBUTE = "_thinner_inputs"
_MOST_SETTINGS = 16
"""More plain values than this among the arguments are data."""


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
        index = self.trace.call_counts[name]
        call = Call(name, index, parent, self.values((args, kwargs)), start=len(self.trace.ops))
        call.plain = not kwargs and all(isinstance(arg, Tensor) for arg in args)
        self.trace.call_counts[name] += 1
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


def record_runs(model: nn.Module, example: Batch, extra: Sequence[Batch] = ()) -> list[Trace]:
    """Record the example in eval mode, the most unlike batch that trains, and a step of cached decoding.

    Each `extra` example is recorded in every mode that takes it, and one must.
    """
    traces = [record(model, example)]
    keywords = inspect.signature(model.forward).parameters
    variants = list(variants_of(example, takes_mask=MASK in keywords))
    sound = partial(_keeps_rows, traces[0])
    unlike = _first(model, [*variants, example], sound, training=True)
    traces += unlike or _first(model, variants, sound, training=False)
    if "use_cache" in keywords and any(name in keywords for name in _CACHES):
        named = dict(zip(keywords, example.args, strict=False)) | example.kwargs
        traces += _first(model, [_Decoding((), named)], training=False)
    for batch in extra:
        trained = _first(model, [batch], training=True)
        traces += trained + (_first(model, [batch], training=False) if trained else [record(model, batch)])
    return traces


def _first(
    model: nn.Module, batches: Iterable[Batch], sound: Callable[[Trace], bool] = bool, *, training: bool
) -> list[Trace]:
    """Return the record of the first batch that the model accepts, if any."""
    for batch in batches:
        with suppress(DataError):
            trace = record(model, batch, training=training)
            if sound(trace):
                return [trace]
    return []


def _keeps_rows(example: Trace, other: Trace) -> bool:
    """Return False where `view(-1, n)` let a larger image through by making several samples of each."""
    before, after = ([value.shape[:1] for value in trace.outputs[:1]] for trace in (example, other))
    return before != [(example.batch.size,)] or after in ([], [()], before, [(other.batch.size,)])


def variants_of(example: Batch, *, takes_mask: bool) -> Iterator[Batch]:
    """Yield the example with another number of rows, and with other lengths and padding that may fit."""
    for lengths in _guess_lengths(example):
        batch = example.rows([0, 1, 0] if example.size == 2 else [0, -1]).map(partial(_resample, lengths))
        first, mask = batch.tensors[0], batch.kwargs.get(MASK)
        if example.size == 1 and first.is_floating_point() and first.ndim > 1:
            first[-1] = first[-1].roll(1) / 2  # batch statistics need rows that differ
        if mask is None and takes_mask and first.ndim > 1:
            mask = first.new_ones(first.shape[:2], dtype=torch.long)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = mask.clone()
            mask[-1, max(1, mask.shape[1] * 3 // 4) :] = 0
            yield Batch(batch.args, batch.kwargs | {MASK: mask})
        yield batch


def _guess_lengths(example: Batch) -> Iterator[dict[int, int]]:
    """Yield new lengths for what may be a sequence or an image: about half, then double, and last none."""
    tokens = {t.shape[1] for t in example.tensors if t.ndim == 2 and not t.is_floating_point()}
    shape = next((t.shape for t in example.tensors if t.is_floating_point()), ())
    guesses = [set(shape[-2:])] if len(shape) > 3 else [{length} for length in shape[1:]]
    for lengths in filter(None, (guess | tokens for guess in (*guesses, set()))):
        yield {n: 2 * n if n < 8 else _about_half(n) for n in lengths}
        yield {n: 2 * n for n in lengths}
    yield {}


def _about_half(length: int) -> int:
    """Halve a length. A long one stays a multiple of 32, which strided networks need."""
    return length // 2 if length < 64 else math.ceil(length / 64) * 32


def _resample(lengths: dict[int, int], tensor: Tensor) -> Tensor:
    """Return a copy with other lengths on its last two axes. Both ends stay."""
    for dim in range(max(1, tensor.ndim - 2), tensor.ndim):
        old = tensor.shape[dim]
        if new := lengths.get(old):
            index = torch.arange(new, device=tensor.device) * (old - 1) // (new - 1)
            tensor = tensor.index_select(dim, index)
    return tensor.clone()


class _Decoding(Batch):
    """A prompt, and then one more token with the cache that the prompt left."""

    def feed(self, model: Callable[..., Any]) -> Any:
        output = model(**self.kwargs | {"use_cache": True})
        cache = next(name for name in _CACHES if output.get(name) is not None)
        tokens = "decoder_input_ids" if "decoder_input_ids" in self.kwargs else "input_ids"
        encoder = {
            k: v for k, v in self.kwargs.items() if tokens != "input_ids" and not k.startswith("decoder")
        }
        step = {tokens: self.kwargs[tokens][:, -1:], cache: output[cache], "use_cache": True}
        return output, model(**encoder | step)


class Generation(Batch):
    """A call of `generate` for two tokens. They are not returned, since rounding may change them."""

    def feed(self, model: Any) -> Any:
        self.generate(model, 2)


def untraced_paths(model: nn.Module, batches: Sequence[Batch]) -> list[str]:
    """Name the options of `forward` that no batch tries, and the other methods that use the layers."""
    paths = []
    parameters = inspect.signature(model.forward).parameters
    calls = [dict(zip(parameters, batch.args, strict=False)) | batch.kwargs for batch in batches]
    for name, parameter in parameters.items():
        default = parameter.default
        given = [call.get(name, default) for call in calls]
        if parameter.kind is parameter.VAR_KEYWORD:
            paths.append(f"**{name}")
        elif isinstance(default, bool):
            paths += [f"{name}={flag}" for flag in (True, False) if all(v is not flag for v in given)]
        elif default is not parameter.empty and all(_is_default(value, default) for value in given):
            paths.append(f"{name}=...")
    return [*paths, *_other_methods(model)]


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _other_methods(model: nn.Module) -> Iterator[str]:
    """Yield the methods of the model's own class that take an input and name a child module."""
    for name, member in vars(type(model)).items():
        if name != "forward" and not name.startswith(_HOUSEKEEPING) and inspect.isfunction(member):
            function = inspect.unwrap(member)
            code, optional = function.__code__, len(function.__defaults__ or ())
            if code.co_argcount - optional > 1 and not child_table(model).keys().isdisjoint(code.co_names):
                yield f"{name}()"


def describe_inputs(example: Batch) -> Any:
    """Return the call as JSON, with only a shape and a dtype for each tensor.

    It is None if data comes in anything but tensors, such as text, since no data may travel.
    """
    call = example.args, example.kwargs
    settings = [leaf for leaf in tree_leaves(call) if not isinstance(leaf, Tensor)]
    if len(settings) > _MOST_SETTINGS or not all(isinstance(item, int | float | None) for item in settings):
        return None
    try:
        return encode(call, lambda t: {"shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")})
    except TypeError:
        return None


def set_inputs(model: nn.Module, inputs: Any) -> None:
    """Put a description on a model, as text, so that copies and pickles carry it without needing us."""
    vars(model)[_ATTRIBUTE] = json.dumps(inputs)


def inputs_of(model: nn.Module) -> Any:
    """Return the description that travels on a model, or None."""
    return json.loads(vars(model).get(_ATTRIBUTE, "null"))
