"""Drawing the sample of the user's data on which a verb calibrates, and holding a part out for checks."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from numbers import Integral
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader

from thinner.calibration.decoder_targets import (
    generates,
    lacks_targets,
    with_generated_targets,
    with_start_token,
    with_targets,
)
from thinner.calibration.pinned_decisions import PinnedBatch
from thinner.core.batches import Batch, read_batches
from thinner.core.distributed import broadcast
from thinner.core.errors import DataError
from thinner.core.layout import channels_last, takes_channels_last
from thinner.core.nests import tensors_in, walk
from thinner.core.outputs import are_close
from thinner.core.progress import track
from thinner.core.state import evaluating, seeded
from thinner.core.streams import MOST_SAMPLES, EndlessDataError
from thinner.core.torch_private import tree_flatten, tree_leaves, tree_unflatten
from thinner.core.weights import check_device, device_of

_HELD_OUT = 1 / 8
_UNEVEN = 1.25
"""Sizes vary if the largest is so many times the median."""
_FAIR_STARTS = (32, 128)
"""Where sizes vary, so many fitting samples are batched apart, so that the first batches hold all sizes."""
_LENGTH_STEP = 8
_VALUES, _TOKENS, _ROWS = 2_500_000, 1024, 64
"""The most floating-point values, tokens and samples in one batch of the sample."""


@dataclass(frozen=True)
class Sample:
    """Batches to fit on and batches to check on, all on the model's device."""

    fitting: list[Batch]
    unseen: list[Batch]
    """The batches that were really held out. There are none if the data is too small to split."""
    capped: bool
    """Whether the data holds more than was drawn."""
    example: Batch
    """The largest single input."""
    stopped_at: int | None = None
    """If the data did not end, the number of samples that were read."""
    positions: list[int] = field(default_factory=list)
    """If rows are samples, each unseen and then each reserved one's index in the data or its dataset."""
    reserved: list[Batch] = field(default_factory=list)
    """Further batches that are held out, and serve only to judge finished models."""
    typical: Batch | None = None
    """The input of the median size, where sizes vary."""

    def pinned_to(self, original: nn.Module) -> "Sample":
        """Return the sample with its batches pinned to the decisions of `original`, such as its top-k."""
        return self._map(partial(PinnedBatch.to_match, original))

    def on_device_of(self, original: nn.Module) -> "Sample":
        """Return the sample for a copy of the original that is on another device."""
        moved = self._map(lambda batch: batch.to(device_of(original)))
        return moved.pinned_to(original) if self.pinned else moved

    def prepare(self, original: nn.Module, data: Iterable[Any]) -> Iterable[Any]:
        """Return all of `data`, prepared as the sample was: pinned, or with targets for a decoder."""
        if self.pinned:
            return _Prepared(original, data, PinnedBatch.to_match)
        return _Prepared(original, data, with_targets) if generates(original) else data

    def lay_out_for(self, model: nn.Module) -> None:
        """Lay the images out channels last, one batch at a time, if that suits a model on the CPU."""
        if device_of(model).type == "cpu" and takes_channels_last(model, self.fitting[0], plain_outputs=True):
            for batches in (self.fitting, self.unseen, self.reserved):
                for index, batch in enumerate(batches):
                    batches[index] = channels_last(batch)

    def _map(self, change: Callable[[Batch], Batch]) -> "Sample":
        fitting, unseen, reserved = (list(map(change, b)) for b in (self.fitting, self.unseen, self.reserved))
        return replace(self, fitting=fitting, unseen=unseen, reserved=reserved, example=change(self.example))

    @property
    def with_reserved(self) -> "Sample":
        """The sample with its reserved batches among the unseen ones."""
        return replace(self, unseen=self.unseen + self.reserved, reserved=[])

    @property
    def pinned(self) -> bool:
        """Whether every model decides on the batches as the original does."""
        return isinstance(self.example, PinnedBatch)

    @property
    def held_out(self) -> list[Batch]:
        """The batches to check on: the unseen ones or, without any, the fitting ones."""
        return self.unseen or self.fitting

    @property
    def largest_batch(self) -> Batch:
        """The fitting batch with the most samples."""
        return max(self.fitting, key=lambda batch: batch.size)

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of fitting samples and of samples that were really held out."""
        return sum(batch.size for batch in self.fitting), sum(batch.size for batch in self.unseen)


@dataclass(frozen=True)
class _Prepared:
    """The user's data, with a function applied to each batch as it is read."""

    model: nn.Module
    data: Iterable[Any]
    prepare: Callable[[nn.Module, Batch], Batch]

    @property
    def sampler(self) -> Any:
        """The loader's sampler, which training tells of each new epoch."""
        return getattr(self.data, "sampler", None)

    def __iter__(self) -> Iterator[Batch]:
        return map(partial(self.prepare, self.model), read_batches(self.model, self.data, endless=True))


def draw(
    model: nn.Module, data: Iterable[Any], samples: int = 1024, seed: int = 0, *, reserve: bool = False
) -> Sample:
    """Draw at most `samples` samples evenly from `data`, in one pass, and check that the model takes them.

    Where the rows of a batch are independent, single rows are drawn, trimmed of padding and joined into new
    batches. Otherwise whole batches are drawn. An eighth is held out or, with `reserve`, a half. All
    processes get the same sample.
    """
    random, device = np.random.default_rng(seed), device_of(model)
    check_device(device)
    with seeded(seed), evaluating(model):
        data, indices, narrowed = _narrow(data, samples, random)
        read = read_batches(model, data)
        first = next(read)
        needs_targets = lacks_targets(model, first)
        first, batches = with_start_token(model, first), map(partial(with_start_token, model), read)
        first.check_finite("The data")
        by_row = rows_are_independent(model, first.to(device))
        drawn, capped, stopped_at = _reservoir(chain([first], batches), samples, by_row, random)
        pieces = [piece.to(device) for piece in broadcast([d.piece.to(torch.device("cpu")) for d in drawn])]
        positions = broadcast(_positions(drawn, indices) if by_row else [])

        example = max(pieces, key=_value_count)
        can_stack = by_row and not first.images
        pieces = _without_padding(model, pieces) if can_stack else pieces
        one_of_each_shape = {str([(t.shape, t.dtype) for t in piece.tensors]): piece for piece in pieces}
        for piece in one_of_each_shape.values():
            piece.attempt(model)

        median = sorted(pieces, key=_value_count)[len(pieces) // 2]
        typical = median if _UNEVEN * _value_count(median) <= _value_count(example) else None

        count = max(1, round(len(pieces) * _HELD_OUT)) if len(pieces) > 1 else 0
        stop = max(count, len(pieces) // 2) if reserve else count
        parts = [pieces[stop:], pieces[:count], pieces[count:stop]]
        if positions and count:
            orders = [chain(*_by_shape(part)) if can_stack else range(len(part)) for part in parts[1:]]
            positions = [
                positions[start + i] for start, order in zip((0, count), orders, strict=True) for i in order
            ]
        if can_stack:
            runs = pairwise((0, *_FAIR_STARTS, None) if typical else (0, None))
            parts[0] = [batch for start, end in runs for batch in _merge(parts[0][start:end])]
            parts[1:] = map(_merge, parts[1:])
        if needs_targets:
            complete = partial(with_generated_targets, model)
            example, typical = complete(example), typical and complete(typical)
            parts = [list(map(complete, track(part, "Generating targets"))) for part in parts]
    fitting, unseen, reserved = parts
    return Sample(fitting, unseen, capped or narrowed, example, stopped_at, positions, reserved, typical)


def draw_rows(batches: Iterator[Batch], samples: int, seed: int) -> list[Batch]:
    """Draw at most `samples` rows evenly, in one pass and in a random order, without running any model."""
    return [drawn.piece for drawn in _reservoir(batches, samples, True, np.random.default_rng(seed))[0]]


def some_of(batches: Sequence[Batch], count: int) -> list[Batch]:
    """Return evenly spaced batches that together hold about `count` samples."""
    total = sum(batch.size for batch in batches)
    return list(batches[:: max(1, total // count)])


def _narrow(data: Any, samples: int, random: np.random.Generator) -> tuple[Any, list[Any], bool]:
    """Restrict a plain DataLoader to the samples that will be used, so that no others are loaded.

    Also returns their indices in the dataset, and whether there are more.
    """
    if type(data) is not DataLoader or type(data.batch_sampler) is not BatchSampler:
        return data, [], False
    if isinstance(data.dataset, torch.utils.data.IterableDataset):
        return data, [], False
    indices: list[Any] = sorted(islice(data.sampler, length_hint(data.sampler, MOST_SAMPLES)))
    chosen = [indices[i] for i in random.permutation(len(indices))[: max(samples, data.batch_size or 1)]]
    options = {
        key: getattr(data, key)
        for key in ("batch_size", "collate_fn", "num_workers", "worker_init_fn", "drop_last")
    }
    return DataLoader(data.dataset, sampler=chosen, **options), chosen, len(indices) > samples


def rows_are_independent(model: nn.Module, batch: Batch) -> bool:
    """Return whether the first axis counts samples, as it does not in a graph or where time comes first."""
    if batch.images:
        batch.rows([0]).attempt(model)
        return True
    try:
        pair = dict(walk(batch.rows([0, batch.size - 1]).run(model)))
        alone = dict(walk(batch.rows([batch.size - 1]).feed(model)))
    except Exception:
        batch.attempt(model)
        return False
    matches = [
        are_close(pair[name][len(one) :], one)
        for name, one in alone.items()
        if one.ndim and one.is_floating_point() and pair[name].shape == (2 * len(one), *one.shape[1:])
    ]
    return bool(matches) and all(matches)


def _without_padding(model: nn.Module, rows: list[Batch]) -> list[Batch]:
    """Trim most of the padding off each row, if the most padded row shows that the model ignores it."""
    trimmed = [_trim(row) for row in rows]
    versions = zip(rows, trimmed, strict=True)
    long, short = max(versions, key=lambda pair: _value_count(pair[0]) - _value_count(pair[1]))
    if short is long:
        return trimmed
    with suppress(Exception):
        pairs = zip(tensors_in(long.run(model)), tensors_in(short.run(model)), strict=True)
        if all(are_close(a[tuple(map(slice, b.shape))], b) for a, b in pairs if b.is_floating_point()):
            return trimmed
    return rows


def _trim(row: Batch) -> Batch:
    if (mask := row.mask) is None or not mask.any():
        return row
    length = (int(mask[0].nonzero().max()) // _LENGTH_STEP + 1) * _LENGTH_STEP
    if length >= mask.shape[1]:
        return row
    return row.map(lambda t: t[:, :length] if t.shape[:2] == mask.shape else t)


def _value_count(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in batch.tensors)


class _Drawn(NamedTuple):
    key: float
    position: int
    piece: Batch


def _reservoir(
    batches: Iterator[Batch], samples: int, by_row: bool, random: np.random.Generator
) -> tuple[list[_Drawn], bool, int | None]:
    """Give each row, or each batch, a random key and return those with the highest, in the keys' order.

    Also returns whether there were more and, if the data did not end, how many samples were read.
    """
    heap: list[_Drawn] = []
    seen, kept, stopped_at = 0, 0, None
    try:
        for batch in batches:
            batch.check_finite("The data")
            size = batch.size
            keys = random.random(size if by_row else 1)
            for row in np.flatnonzero(keys >= (heap[0].key if kept >= samples else 0)).tolist():
                key = float(keys[row])
                if kept < samples or key > heap[0].key:
                    piece = _piece(batch, row if by_row else None)
                    heapq.heappush(heap, _Drawn(key, seen + row, piece))
                    kept += piece.size
                while kept > samples and len(heap) > 2:
                    kept -= heapq.heappop(heap).piece.size
            seen += size
    except EndlessDataError as error:
        stopped_at = seen
        if _is_sorted_by_class([drawn.piece for drawn in sorted(heap, key=lambda drawn: drawn.position)]):
            raise DataError(
                f"The data is sorted by class and has not ended after {seen:,} samples, so a sample would "
                "miss the later classes. Shuffle it, or give it a __len__ to have all of it read."
            ) from error
    return sorted(heap), seen > kept, stopped_at


def _positions(drawn: list[_Drawn], indices: list[Any]) -> list[int]:
    """Return where the rows are in the data or, if they were loaded by `indices`, in the dataset."""
    positions = [row.position for row in drawn]
    if not indices:
        return positions
    is_one_to_one = max(positions) < len(indices) and isinstance(indices[0], Integral)
    return [int(indices[position]) for position in positions] if is_one_to_one else []


def _piece(batch: Batch, row: int | None) -> Batch:
    if row is not None:
        # Labels that are not one to a row serve no metric of ours.
        batch = batch if has_row_labels(batch) else Batch(batch.args, batch.kwargs)
        batch = batch.rows(slice(row, row + 1))
    return batch.map(lambda tensor: tensor.detach().clone())


def _is_sorted_by_class(rows: list[Batch]) -> bool:
    """Return whether the rows have several classes, each in one run. Among few rows that could be chance."""
    labels = [row.labels.item() for row in rows if isinstance(row.labels, Tensor) and row.labels.numel() == 1]
    runs = 1 + sum(before != after for before, after in pairwise(labels))
    return 1 < runs == len(set(labels)) <= len(labels) / 16


def has_row_labels(batch: Batch) -> bool:
    """Return whether there are labels, and one for each sample."""
    if batch.images:
        return isinstance(batch.labels, list | tuple | Tensor) and len(batch.labels) == batch.size
    return all(_has_rows(t) and len(t) == batch.size for t in tree_leaves(batch.labels))


def _by_shape(rows: list[Batch]) -> list[list[int]]:
    alike = defaultdict(list)
    for index, row in enumerate(rows):
        leaves, structure = tree_flatten((row.args, row.kwargs, row.labels))
        key = [(t.shape, t.dtype) if _has_rows(t) else t for t in leaves]
        alike[repr((structure, key))].append(index)
    return list(alike.values())


def _merge(rows: list[Batch]) -> list[Batch]:
    """Join rows of one shape into batches that are quick to run and light on memory."""
    batches = []
    for indices in _by_shape(rows):
        members = [tree_flatten((rows[i].args, rows[i].kwargs, rows[i].labels)) for i in indices]
        row, structure = rows[indices[0]], members[0][1]
        room = min(
            (_VALUES if t.is_floating_point() or t.ndim > 2 else _TOKENS) // max(t.numel(), 1)
            for t in row.tensors
        )
        room = min(max(room, 1), _ROWS)
        for start in range(0, len(members), room):
            columns = zip(*(leaves for leaves, _ in members[start : start + room]), strict=True)
            joined = [torch.cat(column) if _has_rows(column[0]) else column[0] for column in columns]
            batches.append(Batch(*tree_unflatten(joined, structure)))
    return batches


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0
