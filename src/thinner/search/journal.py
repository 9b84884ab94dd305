"""The folder that a search writes and resumes from.

Each file in it appears whole, so a kill costs only the trials under way.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter
from torch import nn

from thinner.core import distributed
from thinner.core.errors import OutputExistsError, ThinnerError
from thinner.core.resume_file import ResumeFile, changed_settings, check_same_run
from thinner.graph.saving import store
from thinner.search.searcher import ChildProposal, SearchTrial, TrialTiming

RECORD, TIMES = "search.json", "times.json"
_Times = dict[str, TrialTiming]


class _Record(BaseModel):
    format: Literal[1] = 1
    settings: dict[str, Any]
    proposals: list[ChildProposal] = []


class SearchJournal:
    """The settings and proposals, a saved model and an entry for each trial, and the table of times."""

    def __init__(self, folder: Path, times: Path | None = None) -> None:
        self.folder = folder
        self.file, self.times_file = _file(folder / RECORD), _file(times or folder / TIMES)
        others = [path for path in folder.glob("[!.]*") if path != self.times_file.path]
        if distributed.broadcast(bool(others) and not self.file.path.is_file()):
            raise OutputExistsError(f"{folder} holds other files than a search's. Choose another folder.")
        self._saved = self.file.read_json(_Record)
        self.times = self.times_file.read_json(_Times) or {}
        """The measured time of each architecture."""

    def begin(self, settings: dict[str, Any]) -> dict[int, SearchTrial]:
        """Start or resume, and return the trials so far. If all of them failed, they will be tried again."""
        self._record = self._saved or _Record(settings=settings)
        entries = (self._entry(number).read_json(SearchTrial) for number in range(len(self.proposals) + 1))
        trials = {number: trial for number, trial in enumerate(entries) if trial}
        errors = [trial.error for number, trial in trials.items() if number]
        if errors and all(errors) and changed_settings(self._record.settings, settings):
            for number in trials:  # the new settings may fix what made them fail
                self._entry(number).remove()
            trials.clear()
            self._record = _Record(settings=settings)
        check_same_run(self.folder, self._record.settings, settings)
        self.extend([])
        if not all(distributed.spread(Path.is_file, [self.file.path] * distributed.world()[1])):
            raise ThinnerError(f"Not every process sees {self.folder}. Choose a folder that they all share.")
        sound = {n: trial for n, trial in trials.items() if not trial.error}
        if sound.keys() - {0}:
            return trials
        for number in trials.keys() - sound.keys():
            self._entry(number).remove()
        return distributed.broadcast(sound)

    @property
    def proposals(self) -> list[ChildProposal]:
        """Every child that was proposed. That of trial n has index n - 1."""
        return self._record.proposals

    def extend(self, proposals: list[ChildProposal]) -> None:
        """Record a generation before it is tried."""
        self._record.proposals += proposals
        self.file.write(self._record.model_dump_json(indent=1).encode())

    def record(self, trial: SearchTrial) -> None:
        """Mark a trial as finished. Its model must be saved by now."""
        self._entry(trial.number).write(trial.model_dump_json(indent=1).encode())

    def record_time(self, architecture: str, timing: TrialTiming) -> None:
        self.times[architecture] = timing
        self.times_file.write(TypeAdapter(_Times).dump_json(self.times, indent=1))

    def path(self, number: int) -> Path:
        """Return the folder of a trial's model."""
        return self.folder / "trials" / f"{number:04}"

    def load(self, number: int, start: nn.Module) -> nn.Module:
        """Load a trial's model, given the one that the search started with."""
        return store.load(self.path(number), start)

    def _entry(self, number: int) -> ResumeFile:
        return _file(self.path(number).with_suffix(".json"))


def _file(path: Path) -> ResumeFile:
    return ResumeFile(path, "a file of a search")
