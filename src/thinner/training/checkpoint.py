"""The file from which an interrupted training run resumes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from thinner.core.resume_file import ResumeFile

_FORMAT = "thinner training checkpoint 2"


class Checkpoint(ResumeFile):
    """Holds the state dicts of the model, the optimizer and the hooks."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "a training checkpoint")

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, or None for a fresh start."""
        return self.read(_read_state)

    def save(self, state: dict[str, Any]) -> None:
        """Replace the file. If that fails, the earlier one stays."""
        self.write(partial(write_tensors, {"format": _FORMAT, "state": state}))


def _read_state(path: Path) -> dict[str, Any]:
    with suppress(Exception):  # torch's own message would advise unpickling the file
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] == _FORMAT:
            return saved["state"]
    raise ValueError("this version of thinner did not write it")


def write_tensors(state: dict[str, Any], path: Path) -> None:
    """Call `torch.save`, but raise the OSError of a full disk, which torch hides behind its own error."""
    with path.open("wb") as stream:
        try:
            torch.save(state, stream)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block is done."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    pressed: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)
