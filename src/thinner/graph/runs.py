"""Choosing the runs to record, so that the graph holds beyond the example, and naming untried paths."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError
from thinner.core.outputs import outputs_on
from thinner.core.torch_private import child_table
from thinner.graph.recorder import record
from thinner.graph.trace import Trace

_CACHES = ("cache", "past_key_values", "cache_params")
_HOUSEKEEPING = ("_", "set_", "reset", "init", "load_", "resize_", "tie_", "freeze", "unfreeze")
"""The beginnings of the names of methods that are private, or that change a model and do not run it."""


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


def generations(model: nn.Module, example: Batch) -> list[Batch]:
    """Return a call of `generate` from the example in a list, which is empty if the model rejects it."""
    with suppress(Exception):
        calls: list[Batch] = [_Generation(example.args, example.kwargs)]
        outputs_on(model, calls)
        return calls
    return []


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


class _Generation(Batch):
    """Two new tokens. They are not returned, since rounding may change which ones win."""

    def feed(self, model: Any) -> Any:
        self.generate(model, 2)


def untraced_paths(model: nn.Module, batches: Sequence[Batch]) -> list[str]:
    """Name the options of `forward` that no batch tries, and the other methods that use the layers."""
    return [*_untried_options(model, batches), *_other_methods(model)]


def _untried_options(model: nn.Module, batches: Sequence[Batch]) -> Iterator[str]:
    parameters = inspect.signature(model.forward).parameters
    calls = [dict(zip(parameters, batch.args, strict=False)) | batch.kwargs for batch in batches]
    for name, parameter in parameters.items():
        default = parameter.default
        given = [call.get(name, default) for call in calls]
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"**{name}"
        elif isinstance(default, bool):
            yield from (f"{name}={flag}" for flag in (True, False) if all(v is not flag for v in given))
        elif default is not parameter.empty and all(_is_default(value, default) for value in given):
            yield f"{name}=..."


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
