"""Sharing work among the processes that `torchrun` starts. With one process, each step is a no-op."""

import atexit
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from thinner.core.errors import ThinnerError

T = TypeVar("T")
R = TypeVar("R")

_alone = ContextVar("alone", default=False)


def world() -> tuple[int, int]:
    """Return this process's rank and the number of processes, joining any group that `torchrun` set up."""
    if _alone.get():
        return 0, 1
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave)
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _leave() -> None:
    """Leave a Gloo group, whose threads would abort the exit. Leaving NCCL could wait for a failed peer."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
    time.sleep(0.2)  # if anything still holds the group, its threads need Python to free their last tensors


def is_main() -> bool:
    """Return whether this is the one process that writes and prints."""
    return world()[0] == 0


def share(items: Sequence[T]) -> list[tuple[int, T]]:
    """Return this process's part of the work, each item with its position in the whole."""
    rank, size = world()
    return list(enumerate(items))[rank::size]


def all_reduce(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor, in place, by its sum over all processes."""
    if world()[1] > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def broadcast(value: T) -> T:
    """Return the main process's value, in every process."""
    box: list[Any] = [value]
    if world()[1] > 1:
        dist.broadcast_object_list(box)
    return box[0]


def on_main(work: Callable[[], T]) -> T:
    """Have the main process do the work, and give every process its value or its ThinnerError."""
    found: Any = None
    try:
        found = work() if is_main() else None
    except ThinnerError as error:
        found = error
    found = broadcast(found)
    if isinstance(found, ThinnerError):
        raise found
    return found


@contextmanager
def alone() -> Iterator[None]:
    """Work as if this were the only process."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def spread(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `function` over the items, each process doing its share `alone`, and give all every result."""
    mine = share(items)
    with alone():
        found = [(position, function(item)) for position, item in mine]
    parts = [found] * world()[1]
    if len(parts) > 1:
        dist.all_gather_object(parts, found)
    results = dict(pair for part in parts for pair in part)
    return [results[position] for position in range(len(items))]
