"""Reading data that may never end, or that can be read only once."""

import itertools
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any

import torch
from rich.filesize import decimal

from thinner.core.errors import DataError
from thinner.core.memory import free_memory
from thinner.core.nests import tensors_in

MOST_BATCHES = 250_000
"""Data that states no length is taken for endless once it goes past this."""
MOST_SAMPLES, FEWEST_BATCHES = 2_000_000, 1000
"""Such data is also taken for endless once it is past both of these."""
MOST_VALUES, FEWEST_SAMPLES = 2**33, 2**15
"""Large samples are slow to read, so being past both of these is enough too."""


class EndlessDataError(DataError):
    """The data has gone on for longer than a stream may."""


def one_pass(data: Iterable[Any]) -> Iterator[Any]:
    """Yield the data's batches, or one turn of an `itertools.cycle`. Raise if the data seems endless."""
    stated, samples, values = length_hint(data), 0, 0
    for index, item in enumerate(_one_turn(data) if isinstance(data, itertools.cycle) else data):
        if index >= stated and (
            index >= MOST_BATCHES
            or (samples >= MOST_SAMPLES and index >= FEWEST_BATCHES)
            or (values >= MOST_VALUES and samples >= FEWEST_SAMPLES)
        ):
            raise EndlessDataError(
                f"The data has not ended after {samples:,} samples, so it is taken to be endless. Pass a "
                "part of it, such as list(itertools.islice(data, 100)), or give it a __len__."
            )
        tensors = tensors_in(item)
        lengths = {tensor.shape[0] for tensor in tensors if tensor.ndim}
        samples += lengths.pop() if len(lengths) == 1 else 1
        values += sum(tensor.numel() for tensor in tensors)
        yield item


def repeatable(data: Any) -> Any:
    """Return the data itself or, if it can be read only once, a list of its batches."""
    if not isinstance(data, Iterator):
        return data
    batches, size, room = [], 0, free_memory(torch.device("cpu")) // 2
    for item in one_pass(data):
        batches.append(item)
        size += sum(tensor.nbytes for tensor in tensors_in(item))
        if size > room:
            raise DataError(
                f"The data can be read only once, and is too large to keep: it takes over {decimal(room)}. "
                "Pass less of it, a DataLoader, or any object whose __iter__ starts afresh."
            )
    return batches


def _one_turn(data: Iterator[Any]) -> Iterator[Any]:
    """Yield one turn of a cycle, which ends when its first object comes again."""
    start = list(itertools.islice(data, 1))
    return itertools.chain(start, itertools.takewhile(lambda item: item is not start[0], data))
