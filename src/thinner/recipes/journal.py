"""What a recipe has done so far, so that a second run does only the rest."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from rich.console import RenderableType
from rich.text import Text

from thinner.core import distributed
from thinner.core.digests import digest_file, digest_model, digest_of
from thinner.core.errors import OutputExistsError
from thinner.core.files import write_file
from thinner.core.printable import Printable
from thinner.graph.saving import store
from thinner.graph.saving.manifest import MANIFEST, is_saved
from thinner.graph.saving.paths import without_home
from thinner.recipes.code import imports_of
from thinner.recipes.document import write_document
from thinner.recipes.paths import map_paths
from thinner.recipes.step import Step
from thinner.sources.opener import Opener

JOURNAL = "progress.json"
_MOST_BYTES = 2**32
"""More would take long to read, so the files count by their sizes and times, which every write changes."""


class Outcome(Printable):
    """What one step gave."""

    step: str
    """Its number and verb, such as "2-distill"."""
    paths: list[Path]
    """The saved results, or the exported file."""
    report: Any
    """The verb's report as plain data, or a list of them for a list of budgets."""
    text: str
    """The same for reading."""
    resumed: bool = False
    """Whether an earlier run did the work."""

    def sections(self) -> Iterator[RenderableType]:
        yield Text(f"Step {self.step}{', from an earlier run' * self.resumed}", style="bold")
        yield Text(self.text)


class _Entry(BaseModel):
    fingerprint: str = ""
    outcome: Outcome | None = None
    """None while the step runs."""


_ENTRIES = TypeAdapter(dict[str, _Entry])


class Journal:
    """One file in a recipe's folder, which only the main process writes."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / JOURNAL
        self._models: dict[Opener, str] = {}
        try:
            self._entries = _ENTRIES.validate_json(
                distributed.broadcast(self.file.read_bytes() if self.file.is_file() else b"{}")
            )
        except ValidationError as error:
            raise OutputExistsError(
                f"{self.file} is not the record of a recipe. Remove it, or choose another folder with --out."
            ) from error

    def finished(self, step: Step) -> Outcome | None:
        """The step's outcome, if its options, its inputs and what it wrote are as they were."""
        entry = self._entries.get(step.name)
        if not (entry and entry.outcome and entry.fingerprint == _fingerprint(self._inputs(step), step)):
            return None
        return entry.outcome.model_copy(update={"paths": step.targets, "resumed": True})

    def was_cut_short(self, step: Step) -> bool:
        """Whether this very step was killed as it ran, so that what it left is ours to replace."""
        return self._entries.get(step.name) == self._begun(step)

    def record(self, step: Step, work: Callable[[], Outcome]) -> Outcome:
        """Do a step's work, and note it before and after."""
        inputs = self._inputs(step)
        self._note(step, self._begun(step))
        try:
            outcome = work()
        except BaseException:
            if not any(target.exists() for target in step.targets):
                self._note(step, _Entry())
            raise
        self._note(step, _Entry(fingerprint=_fingerprint(inputs, step), outcome=outcome))
        return outcome

    def _note(self, step: Step, entry: _Entry) -> None:
        self._entries[step.name] = entry
        if distributed.is_main():
            write_file(self.file, without_home(_ENTRIES.dump_json(self._entries, indent=2)), overwrite=True)

    def _begun(self, step: Step) -> _Entry:
        return _Entry(fingerprint=digest_of(write_document(step.document, self.file.parent)))

    def _inputs(self, step: Step) -> str:
        """The digest of a step's keys and of all that it reads."""
        openers = [opener for opener in (step.opener, step.teacher) if opener]
        named = _named_paths(step)
        models = [self._model(opener) for opener in openers]
        code = [sorted(map(digest_file, imports_of(path))) for path in named if path.suffix == ".py"]
        data = [_digest_files(f.root, sorted(f.candidates)) for f in (step.data, step.eval_data) if f]
        return digest_of([self._begun(step).fingerprint, models, code, data, list(map(_digest_path, named))])

    def _model(self, opener: Opener) -> str:
        """A model counts as it is built, since a factory may read any file and a hub may change."""
        if is_saved(opener.model):
            return ""
        if opener not in self._models:
            self._models[opener] = digest_model(opener.open().model)
        return self._models[opener]


def _fingerprint(inputs: str, step: Step) -> str:
    return digest_of([inputs, list(map(_digest_path, step.targets))])


def _named_paths(step: Step) -> list[Path]:
    """What a step reads besides its data."""
    paths = []

    def note(key: str, path: Path) -> Path:
        if key not in ("data", "eval_data", "out", "checkpoint"):
            paths.append(path)
        return path

    for document in (step.document, {"model": step.opener.model}):
        map_paths(document, note)
    return paths


def _digest_path(path: Path) -> str:
    if is_saved(path):  # the user may keep other files beside a result
        return _digest_files(path, [path / MANIFEST, path / store.WEIGHTS])
    return _digest_files(path, sorted(path.iterdir()) if path.is_dir() else [path])


def _digest_files(root: Path, paths: list[Path]) -> str:
    """A file counts by its place under `root`, which may be its class, and by its content."""
    found = {file: file.stat() for file in paths if file.is_file()}
    names = [os.path.relpath(file, root) for file in found]
    if sum(stat.st_size for stat in found.values()) > _MOST_BYTES:
        return digest_of([names, [f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for s in found.values()]])
    return digest_of([names, list(map(digest_file, found))])
