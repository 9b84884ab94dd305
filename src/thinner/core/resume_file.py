"""The file from which interrupted work resumes, and the check that the same run is resuming it.

Training checkpoints, evolution strategies, architecture searches and recipes each decide what their file
holds. How it is read, refused, written and removed is decided here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from thinner.core import distributed
from thinner.core.errors import OutputExistsError, brief, first_problem
from thinner.core.files import check_writable, publish

T = TypeVar("T")

_LONGEST_QUOTED = 16
"""Longer settings are digests or lists, which would tell the reader of an error nothing."""


@dataclass(frozen=True)
class ResumeFile:
    """A file that only the main process touches. Every process calls the methods and gets the same answer."""

    path: Path
    description: str
    """What the file should be, for errors: "a training checkpoint"."""

    def read(self, parse: Callable[[Path], T]) -> T | None:
        """Return what `parse` makes of the file, or None if there is no file yet.

        A file on which `parse` fails is refused and left alone. So is a path that could not be written later.
        """

        def attempt() -> T | None:
            if not self.path.exists():
                check_writable(self.path)
                return None
            try:
                return parse(self.path)
            except Exception as error:
                problem = first_problem(error) if isinstance(error, ValidationError) else brief(error)
                raise OutputExistsError(
                    f"{self.path} is damaged, or is not {self.description} ({problem}). "
                    "Restore it, move it away, or choose another place."
                ) from error

        return distributed.on_main(attempt)

    def read_json(self, schema: type[T]) -> T | None:
        """Read the file as JSON that fits `schema`, which is any type that pydantic validates."""
        return self.read(lambda path: TypeAdapter(schema).validate_json(path.read_bytes()))

    def write(self, content: bytes | Callable[[Path], object]) -> None:
        """Replace the file atomically, with bytes or with what a function writes to the path it is given."""
        if distributed.is_main():
            write = content if callable(content) else lambda draft: draft.write_bytes(content)
            publish(self.path, write, overwrite=True)

    def remove(self) -> None:
        """Delete the file, once the work is done."""
        if distributed.is_main():
            self.path.unlink(missing_ok=True)


def changed_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Name the current settings that a saved run lacks, or had other values for."""
    return [name for name, value in current.items() if saved.get(name) != value]


def check_same_run(source: Path | str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to resume from `source` if the settings that it holds are not the current ones."""
    changed = changed_settings(saved, current)
    details = ""
    for name in changed:
        was, now = repr(saved.get(name)), repr(current[name])
        if max(len(was), len(now)) <= _LONGEST_QUOTED:
            details += f" Its {name} was {was} and is now {now}."
    refuse_differences(source, changed, details)


def refuse_differences(source: Path | str, differences: Sequence[str], details: str = "") -> None:
    """Raise the error that names what differs from the run that wrote `source`, if anything does."""
    if differences:
        raise OutputExistsError(
            f"{source} is from a run that differs in: {', '.join(differences)}.{details} "
            "Repeat that run's call to resume it. To start afresh, remove it or name another."
        )
