"""The folder that a search writes and resumes from.

Each file in it appears whole, so a kill costs only the trials under way.
"""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import nn

from thinner.core import distributed
from thinner.core.errors import OutputExistsError, ThinnerError
from thinner.core.files import check_writable, write_file
from thinner.graph.saving import store
from thinner.graph.saving.manifest import first_problem
from thinner.search.trials import ChildProposal, SearchTrial, TrialTiming

T = TypeVar("T")

RECORD, TIMES = "search.json", "times.json"
_TIMES = TypeAdapter(dict[str, TrialTiming])


class _Record(BaseModel):
    format: Literal[1] = 1
    settings: dict[str, Any]
    proposals: list[ChildProposal] = []


class SearchJournal:
    """The settings and proposals, a saved model and an entry for each trial, and the table of times."""

    def __init__(self, folder: Path, times: Path | None = None) -> None:
        self.folder, self.file, self.times_file = folder, folder / RECORD, times or folder / TIMES
        check_writable(self.file)
        check_writable(self.times_file)
        theirs = [path for path in folder.glob("[!.]*") if path != self.times_file]
        if distributed.broadcast(bool(theirs) and not self.file.is_file()):
            raise OutputExistsError(f"{folder} holds other files than a search's. Choose another folder.")
        self.times = _read(_TIMES, self.times_file, {})
        """The measured time of each architecture."""

    def begin(self, settings: dict[str, Any]) -> dict[int, SearchTrial]:
        """Start or resume, and return the trials so far. If all of them failed, they will be tried again."""
        self._record = _read(TypeAdapter(_Record), self.file, _Record(settings=settings))
        changed = [name for name, value in settings.items() if self._record.settings.get(name) != value]
        if changed and self._only_failed():  # what made them fail has been fixed
            self._forget(settings)
        elif changed:
            was, now = (given.get(changed[0]) for given in (self._record.settings, settings))
            raise ThinnerError(
                f"{self.folder} holds a search with other settings: its {changed[0]} was {was!r} and is now "
                f"{now!r}. Repeat the earlier settings to resume it, or choose another folder."
            )
        self.extend([])
        trials = self._trials()
        if not all(distributed.spread(Path.is_file, [self.file] * distributed.world()[1])):
            raise ThinnerError(f"Not every process sees {self.folder}. Choose a folder that they all share.")
        sound = {n: trial for n, trial in trials.items() if not trial.error}
        if sound.keys() - {0}:
            return trials
        for number in trials.keys() - sound.keys() if distributed.is_main() else ():
            self._entry(number).unlink()
        return distributed.broadcast(sound)

    @property
    def proposals(self) -> list[ChildProposal]:
        """Every child that was proposed. That of trial n has index n - 1."""
        return self._record.proposals

    def extend(self, proposals: list[ChildProposal]) -> None:
        """Record a generation before it is tried."""
        self._record.proposals += proposals
        if distributed.is_main():
            write_file(self.file, self._record.model_dump_json(indent=1).encode(), overwrite=True)

    def record(self, trial: SearchTrial) -> None:
        """Mark a trial as finished. Its model must be saved by now."""
        write_file(self._entry(trial.number), trial.model_dump_json(indent=1).encode(), overwrite=True)

    def record_time(self, architecture: str, timing: TrialTiming) -> None:
        """Add an architecture's time to the table."""
        self.times[architecture] = timing
        write_file(self.times_file, _TIMES.dump_json(self.times, indent=1), overwrite=True)

    def path(self, number: int) -> Path:
        """Return the folder of a trial's model."""
        return self.folder / "trials" / f"{number:04}"

    def load(self, number: int, start: nn.Module) -> nn.Module:
        """Load a trial's model, given the one that the search started with."""
        return store.load(self.path(number), start)

    def _trials(self) -> dict[int, SearchTrial]:
        numbers = distributed.broadcast(
            [n for n in range(len(self.proposals) + 1) if self._entry(n).is_file()]
        )
        return {n: _read(TypeAdapter(SearchTrial), self._entry(n), SearchTrial(number=n)) for n in numbers}

    def _only_failed(self) -> bool:
        errors = [trial.error for number, trial in self._trials().items() if number]
        return bool(errors) and all(errors)

    def _forget(self, settings: dict[str, Any]) -> None:
        for number in self._trials():
            if distributed.is_main():
                self._entry(number).unlink()
        self._record = _Record(settings=settings)

    def _entry(self, number: int) -> Path:
        return self.path(number).with_suffix(".json")


def _read(kind: TypeAdapter[T], file: Path, default: T) -> T:
    """Read a JSON file as the main process sees it."""
    if (content := distributed.broadcast(file.read_bytes() if file.is_file() else None)) is None:
        return default
    try:
        return kind.validate_json(content)
    except ValidationError as error:
        raise ThinnerError(
            f"{file} is damaged, or no file of a search ({first_problem(error)}). Restore it or move it away."
        ) from error
