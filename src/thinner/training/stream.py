"""Feeding the caller's data to the loop: pass after pass, without held-out rows, in the fastest layout."""

import itertools
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from thinner.calibration.sample import has_row_labels, rows_are_independent
from thinner.core import distributed
from thinner.core.batches import Batch, read_batches
from thinner.core.digests import digest_of
from thinner.core.errors import DataError
from thinner.core.state import evaluating, seeded
from thinner.core.weights import device_of
from thinner.training.replicas import true_everywhere

_COMPARED, _READINGS = 8, 4
"""Data repeats itself if so many first batches are the same in so many more readings."""


def check_repeatable(data: Iterable[Any], steps: int) -> None:
    """Refuse a one-shot iterator as data for training, which reads it more than once."""
    if steps and isinstance(data, Iterator) and not isinstance(data, itertools.cycle):
        raise DataError(
            f"The data is a {type(data).__name__}, which can be read only once, and {steps} steps read it "
            "again. Pass list(data), a DataLoader, or any object whose __iter__ starts afresh."
        )


def derive_seed(*parts: object) -> int:
    """Make a seed that depends on all the parts, and on nothing else."""
    return random.Random(repr(parts)).getrandbits(32)


def digest_batch(batch: Batch) -> str:
    """Hash a batch's inputs and labels."""
    return digest_of((batch.args, batch.kwargs, batch.labels))


def digest_holdings(data: Iterable[Any]) -> str:
    """Hash the samples, paths and code that the data holds, without iterating over it."""
    return digest_of(data, ordered=False)


def draws_anew(
    model: nn.Module, data: Iterable[Any], reset: Callable[[], AbstractContextManager[None]] = nullcontext
) -> bool:
    """Tell whether the data gives other batches at each reading, however the global generators are seeded.

    Each reading takes place inside `reset()`.
    """

    def first_batches() -> tuple[str, ...]:
        with seeded(0), reset():
            batches = itertools.islice(read_batches(model, data, endless=True), _COMPARED)
            return tuple(map(digest_batch, batches))

    if isinstance(data, Iterator):
        return False
    first = first_batches()
    return any(first_batches() != first for _ in range(_READINGS))


def endless(
    model: nn.Module,
    data: Iterable[Any],
    seed: int,
    held_out: Sequence[Batch] = (),
    note: Callable[[Batch], None] | None = None,
    vary: Callable[[Batch], Batch] | None = None,
) -> Iterator[tuple[Batch, float]]:
    """Yield this process's batches, each with the weight of its loss in the average over processes.

    Shuffling and augmentation draw from seeds of their own, so the stream can be replayed without the model.
    Processes that read the same batches divide each of them; data that is already sharded is left as it is.
    `note` is told of each batch before it is divided. `vary` changes a batch that has all come before.
    """
    batches = _passes(model, data, {mark for batch in held_out for mark in _fingerprints(batch)})
    rank, size = distributed.world()
    same, seen = False, set[int]()
    for index in itertools.count():
        with seeded(derive_seed(seed, "data", index)):
            batch, separable = next(batches)
            if vary and separable:
                marks = _fingerprints(batch)
                batch = vary(batch) if seen.issuperset(marks) else batch
                seen.update(marks)
        if note:
            note(batch)
        if index == 0 and size > 1:
            same = true_everywhere(_fingerprints(batch) == distributed.broadcast(_fingerprints(batch)))
        if same and separable and batch.size >= 2 * size:
            part = batch.rows(slice(rank, None, size))
            yield part, part.size * size / batch.size
        else:
            yield batch, 1.0


def _passes(model: nn.Module, data: Iterable[Any], held_out: set[int]) -> Iterator[tuple[Batch, bool]]:
    """Repeat the data, without held-out rows unless there are no others. Also tell if rows are separable."""
    largest, separable = 0, None
    for epoch in itertools.count():
        sampler = getattr(data, "sampler", None)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        gave = False
        for whole in read_batches(model, data, endless=True):
            largest = max(largest, whole.size)
            separable = _is_separable(model, whole) if separable is None else separable
            batch = _without(whole, held_out, separable)
            # A lone row left over from larger batches would break BatchNorm and relational losses.
            if batch is not None and (batch.size > 1 or largest == 1 or not separable):
                gave = True
                yield batch, separable
        if not gave:
            held_out, largest = set(), 0


def _is_separable(model: nn.Module, batch: Batch) -> bool:
    """Tell whether any subset of a batch's rows makes a batch, labels included."""
    if batch.labels is not None and not has_row_labels(batch):
        return False
    with evaluating(model):
        return rows_are_independent(model, batch.to(device_of(model)))


def _without(batch: Batch, held_out: set[int], separable: bool) -> Batch | None:
    if not held_out:
        return batch
    kept = [row for row, mark in enumerate(_fingerprints(batch)) if mark not in held_out]
    if not kept:
        return None
    return batch.rows(kept) if separable and len(kept) < batch.size else batch


def _fingerprints(batch: Batch) -> list[int]:
    """Compute a checksum of each sample's inputs, which padding does not change."""
    if batch.images:
        return [mark for image in batch.images for mark in _fingerprints(Batch((image[None],)))]
    size, mask = batch.size, batch.mask
    marks = [0] * size
    for tensor in batch.tensors:
        if not tensor.ndim:
            continue
        tensor = tensor.detach().cpu()
        padded = mask is not None and tensor.shape[:2] == mask.shape
        for index, row in enumerate(tensor if len(tensor) == size else [tensor]):
            real = row[mask[index].cpu()] if padded and mask is not None else row
            content = real.flatten().contiguous().view(torch.uint8).numpy().data
            marks[index] = zlib.crc32(content, marks[index])
    return marks
