"""One seeded, capped sample of the data, split into a fitting part and a held-out part."""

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

from thinner.calibration.selection import Held
from thinner.calibration.targets import answered, completed, generates, lacks_targets, started
from thinner.core.batches import Batch, read_batches
from thinner.core.distributed import broadcast
from thinner.core.errors import DataError, ThinnerError
from thinner.core.outputs import are_close, walk
from thinner.core.progress import track
from thinner.core.state import check_device, device_of, evaluating, seeded
from thinner.core.streams import MOST_SAMPLES, EndlessDataError
from thinner.core.torch_private import tree_flatten, tree_leaves, tree_unflatten

_HELD_OUT = 1 / 8
_LENGTH_STEP = 8
_VALUES, _TOKENS, _ROWS = 2_500_000, 1024, 64
"""The most floating-point values, tokens and samples in one batch of the sample."""


@dataclass(frozen=True)
class Sample:
    """Batches on the model's device. If the data cannot be split, `held_out` is `fitting` itself."""

    fitting: list[Batch]
    held_out: list[Batch]
    capped: bool
    """Whether the data holds more than was drawn."""
    example: Batch
    """The largest single input."""
    held: bool = False
    """Whether its batches hold each model to the original's decisions."""
    stopped_at: int | None = None
    """If the data did not end, the number of samples that were read."""
    positions: list[int] = field(default_factory=list)
    """Each held-out sample's index in the data, or in a DataLoader's dataset, if rows are samples."""

    def held_to(self, original: nn.Module) -> "Sample":
        """The sample for a model whose outputs are picked by their values."""
        hold = partial(Held.to_match, original)
        fitting: list[Batch] = list(map(hold, self.fitting))
        held_out: list[Batch] = list(map(hold, self.unseen))
        return replace(
            self, fitting=fitting, held_out=held_out or fitting, example=hold(self.example), held=True
        )

    def beside(self, original: nn.Module) -> "Sample":
        """The sample for a copy of the original that is on another device."""
        device = device_of(original)
        fitting, held_out = ([batch.to(device) for batch in part] for part in (self.fitting, self.unseen))
        moved = replace(self, fitting=fitting, held_out=held_out or fitting, example=self.example.to(device))
        return moved.held_to(original) if self.held else moved

    def alike(self, original: nn.Module, data: Iterable[Any]) -> Iterable[Any]:
        """All the data, read as the sample was: held, or with the original's answers where it has none."""
        if self.held:
            return _Prepared(original, data, Held.to_match)
        return _Prepared(original, data, completed) if generates(original) else data

    @property
    def unseen(self) -> list[Batch]:
        """The batches that were really held out."""
        return [] if self.held_out is self.fitting else self.held_out

    @property
    def largest_batch(self) -> Batch:
        """The fitting batch with the most samples."""
        return max(self.fitting, key=lambda batch: batch.size)

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of fitting samples and of samples that were really held out."""
        fitting, held_out = (sum(batch.size for batch in part) for part in (self.fitting, self.unseen))
        return fitting, held_out


@dataclass(frozen=True)
class _Prepared:
    model: nn.Module
    data: Iterable[Any]
    prepare: Callable[[nn.Module, Batch], Batch]

    @property
    def sampler(self) -> Any:
        """The loader's, which training tells of each new pass."""
        return getattr(self.data, "sampler", None)

    def __iter__(self) -> Iterator[Batch]:
        return map(partial(self.prepare, self.model), read_batches(self.model, self.data, endless=True))


def draw(model: nn.Module, data: Iterable[Any], samples: int = 1024, seed: int = 0) -> Sample:
    """Draw at most `samples` samples evenly from `data`, in one pass, and check that the model takes them."""
    if samples < 2:
        raise ThinnerError(f"samples must be at least 2, one to fit and one to hold out; got {samples}.")
    random, device = np.random.default_rng(seed), device_of(model)
    check_device(device)
    with seeded(seed), evaluating(model):
        data, indices, narrowed = _narrow(data, samples, random)
        read = read_batches(model, data)
        lacking = lacks_targets(model, first := next(read))
        first, batches = started(model, first), map(partial(started, model), read)
        first.check_finite("The data")
        by_row = rows_are_independent(model, first.to(device))
        drawn, capped, stopped_at = _reservoir(chain([first], batches), samples, by_row, random)
        pieces = [piece.to(device) for piece in broadcast([d.piece.to(torch.device("cpu")) for d in drawn])]
        positions = broadcast(_positions(drawn, indices) if by_row else [])

        example = max(pieces, key=_values)
        stacked = by_row and not first.images
        pieces = _without_padding(model, pieces) if stacked else pieces
        count = round(len(pieces) * _HELD_OUT) or int(len(pieces) > 1)
        fitting, held_out = (_merge(part) if stacked else part for part in (pieces[count:], pieces[:count]))
        order = chain(*_alike(pieces[:count])) if stacked else range(count)
        positions = [positions[index] for index in order] if positions and count else positions
        shapes = {str([(t.shape, t.dtype) for t in piece.tensors]): piece for piece in pieces}
        for piece in shapes.values():
            piece.attempt(model)
        if lacking:
            example, fitting, held_out = (
                answered(model, example),
                _answered(model, fitting),
                _answered(model, held_out),
            )
    return Sample(
        fitting, held_out or fitting, capped or narrowed, example, stopped_at=stopped_at, positions=positions
    )


def _answered(model: nn.Module, batches: list[Batch]) -> list[Batch]:
    return [answered(model, batch) for batch in track(batches, "Generating targets")]


def some_of(batches: Sequence[Batch], count: int) -> list[Batch]:
    """Batches from all along the list that hold about so many samples."""
    total = sum(batch.size for batch in batches)
    return list(batches[:: max(1, total // count)])


def _narrow(data: Any, samples: int, random: np.random.Generator) -> tuple[Any, list[Any], bool]:
    """Of a plain DataLoader, load only the samples that will be used.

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
    """Whether the first axis counts samples. It does not in a graph, or where time comes first."""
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
    long, short = max(zip(rows, trimmed, strict=True), key=lambda pair: _values(pair[0]) - _values(pair[1]))
    with suppress(Exception):
        outputs = zip(walk(long.run(model)), walk(short.run(model)), strict=True) if short is not long else ()
        if all(
            are_close(a[tuple(map(slice, b.shape))], b) for (_, a), (_, b) in outputs if b.is_floating_point()
        ):
            return trimmed
    return rows


def _trim(row: Batch) -> Batch:
    if (mask := row.mask) is None or not mask.any():
        return row
    length = (int(mask[0].nonzero().max()) // _LENGTH_STEP + 1) * _LENGTH_STEP
    return (
        row.map(lambda t: t[:, :length] if t.shape[:2] == mask.shape else t)
        if length < mask.shape[1]
        else row
    )


def _values(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in batch.tensors)


class _Drawn(NamedTuple):
    key: float
    position: int
    piece: Batch


def _reservoir(
    batches: Iterator[Batch], samples: int, by_row: bool, random: np.random.Generator
) -> tuple[list[_Drawn], bool, int | None]:
    """Give each row, or each batch, a random key and keep those with the highest, in the keys' order.

    Also returns whether there were more and, if the data did not end, how many samples were read.
    """
    heap: list[_Drawn] = []
    seen, held, stopped_at = 0, 0, None
    try:
        for batch in batches:
            batch.check_finite("The data")
            size = batch.size
            keys = random.random(size if by_row else 1)
            for row in np.flatnonzero(keys >= (heap[0].key if held >= samples else 0)).tolist():
                key = float(keys[row])
                if held < samples or key > heap[0].key:
                    piece = _piece(batch, row if by_row else None)
                    heapq.heappush(heap, _Drawn(key, seen + row, piece))
                    held += piece.size
                while held > samples and len(heap) > 2:
                    held -= heapq.heappop(heap).piece.size
            seen += size
    except EndlessDataError as error:
        stopped_at = seen
        if _is_sorted_by_class([drawn.piece for drawn in sorted(heap, key=lambda drawn: drawn.position)]):
            raise DataError(
                f"The data is sorted by class and has not ended after {seen:,} samples, so a sample would "
                "miss the later classes. Shuffle it, or give it a __len__ to have all of it read."
            ) from error
    return sorted(heap), seen > held, stopped_at


def _positions(drawn: list[_Drawn], indices: list[Any]) -> list[int]:
    """Where the rows are in the data or, if they were loaded by `indices`, in the dataset."""
    positions = [row.position for row in drawn]
    if not indices:
        return positions
    is_one_to_one = max(positions) < len(indices) and isinstance(indices[0], Integral)
    return [int(indices[position]) for position in positions] if is_one_to_one else []


def _piece(batch: Batch, row: int | None) -> Batch:
    """A copy of one row, or of the whole batch."""
    if row is not None:
        # Labels that are not one to a row serve no metric of ours.
        batch = batch if has_row_labels(batch) else Batch(batch.args, batch.kwargs)
        batch = batch.rows(slice(row, row + 1))
    return batch.map(lambda tensor: tensor.detach().clone())


def _is_sorted_by_class(rows: list[Batch]) -> bool:
    """Whether the rows have several classes, each in one run. Among few rows that could be chance."""
    labels = [row.labels.item() for row in rows if isinstance(row.labels, Tensor) and row.labels.numel() == 1]
    runs = 1 + sum(before != after for before, after in pairwise(labels))
    return 1 < runs == len(set(labels)) <= len(labels) / 16


def has_row_labels(batch: Batch) -> bool:
    """Whether there are labels, and one for each sample."""
    if batch.images:
        return isinstance(batch.labels, list | tuple | Tensor) and len(batch.labels) == batch.size
    return all(_has_rows(t) and len(t) == batch.size for t in tree_leaves(batch.labels))


def _alike(rows: list[Batch]) -> list[list[int]]:
    """The rows' indices, grouped by shape."""
    alike = defaultdict(list)
    for index, row in enumerate(rows):
        leaves, structure = tree_flatten((row.args, row.kwargs, row.labels))
        key = [(t.shape, t.dtype) if _has_rows(t) else t for t in leaves]
        alike[repr((structure, key))].append(index)
    return list(alike.values())


def _merge(rows: list[Batch]) -> list[Batch]:
    """Join rows of one shape into batches that are quick to run and light on memory."""
    batches = []
    for indices in _alike(rows):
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
