"""The file from which an interrupted run resumes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from thinner.core import distributed
from thinner.core.errors import OutputExistsError, ThinnerError, brief
from thinner.core.files import publish

FORMAT = "thinner training checkpoint 2"


@dataclass(frozen=True)
class Checkpoint:
    """One file, which only the main process reads and writes."""

    path: Path

    def load(self) -> dict[str, Any] | None:
        """The saved state in every process, or None for a fresh start."""
        return distributed.on_main(self._read)

    def check(self, differences: list[str]) -> None:
        """Refuse the file if the main process has found it to be another run's."""
        refuse_differences(self.path, distributed.broadcast(differences))

    def save(self, state: dict[str, Any]) -> None:
        """Replace the file in one move. If that fails, the earlier one stays."""
        if distributed.is_main():
            save_state(self.path, {"format": FORMAT, "state": state})

    def remove(self) -> None:
        """Delete the file, once the run is over."""
        if distributed.is_main():
            self.path.unlink(missing_ok=True)

    def _read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            self._check_writable()
            return None
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception:
            saved = None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise OutputExistsError(
                f"{self.path} exists and is not a training checkpoint of this version. Name a new file."
            )
        return saved["state"]

    def _check_writable(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise ThinnerError(
                f"{self.path} cannot be written ({brief(error)}). Name another file."
            ) from error


def refuse_differences(path: Path, differences: list[str]) -> None:
    """Raise the error for a checkpoint of another run, if there are any."""
    if differences:
        raise OutputExistsError(
            f"The checkpoint {path} is from a run that differs in: {', '.join(differences)}. "
            "Repeat that run's call to resume it. To start afresh, delete the file or name another."
        )


def save_state(path: Path, state: dict[str, Any]) -> None:
    """Write tensors and plain values with `torch.save`, whole or not at all."""

    def write(draft: Path) -> None:
        with draft.open("wb") as stream:
            try:
                torch.save(state, stream)
            except RuntimeError as error:  # torch hides the stream's error behind one of its own
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    publish(path, write, overwrite=True)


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
