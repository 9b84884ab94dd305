"""Which runs to record, so that the graph holds for more inputs than the example."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError
from thinner.core.outputs import outputs_on
from thinner.graph.recorder import record
from thinner.graph.trace import Trace

_CACHES = ("cache", "past_key_values", "cache_params")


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
    """The call that generates from the example, if the model takes it."""
    with suppress(Exception):
        outputs_on(model, [call := _Generation(example.args, example.kwargs)])
        return [call]
    return []


def _first(
    model: nn.Module, batches: Iterable[Batch], sound: Callable[[Trace], bool] = bool, *, training: bool
) -> list[Trace]:
    """The record of the first batch that the model accepts, if any."""
    for batch in batches:
        with suppress(DataError):
            if sound(trace := record(model, batch, training=training)):
                return [trace]
    return []


def _keeps_rows(example: Trace, other: Trace) -> bool:
    """False where `view(-1, n)` let a larger image through by making several samples of each."""
    before, after = ([value.shape[:1] for value in trace.outputs[:1]] for trace in (example, other))
    return before != [(example.batch.size,)] or after in ([], [()], before, [(other.batch.size,)])


def variants_of(example: Batch, *, takes_mask: bool) -> Iterator[Batch]:
    """The example with another number of rows, and with other lengths and padding where they may fit."""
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
    """Lengths that may be those of a sequence or an image, about halved or else doubled. Last, none."""
    tokens = {t.shape[1] for t in example.tensors if t.ndim == 2 and not t.is_floating_point()}
    shape = next((t.shape for t in example.tensors if t.is_floating_point()), ())
    guesses = [set(shape[-2:])] if len(shape) > 3 else [{length} for length in shape[1:]]
    for lengths in filter(None, (guess | tokens for guess in (*guesses, set()))):
        yield {n: 2 * n if n < 8 else n // 2 if n < 64 else -(-n // 64) * 32 for n in lengths}
        yield {n: 2 * n for n in lengths}
    yield {}


def _resample(lengths: dict[int, int], tensor: Tensor) -> Tensor:
    """A copy with other lengths on its last two axes. Both ends stay."""
    for dim in range(max(1, tensor.ndim - 2), tensor.ndim):
        if new := lengths.get(old := tensor.shape[dim]):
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
