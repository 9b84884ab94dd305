"""Record which steps of a recipe are finished, so that a second run does only the rest."""

import ast
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter
from rich.console import RenderableType
from rich.text import Text

from thinner.core.digests import digest_file, digest_model, digest_of, is_library
from thinner.core.printable import Printable
from thinner.core.resume_file import ResumeFile
from thinner.graph.saving.manifest import MANIFEST, WEIGHTS, is_saved
from thinner.graph.saving.paths import without_home
from thinner.recipes.document import map_paths, write_document
from thinner.recipes.step import RecipeStep
from thinner.sources.model_source import ModelSource

JOURNAL = "progress.json"
_MAX_HASHED_BYTES = 2**32
"""Larger files would take long to read, so they count by their sizes and times, which every write changes."""
_imported: dict[Path, dict[Path, str]] = {}
"""For each file that a recipe has run in this process, the digests that its imports had then."""


class StepOutcome(Printable):
    """The result of one step of a recipe."""

    step: str
    """Its number and verb, such as "2-distill"."""
    paths: list[Path]
    """The saved results, or the exported file."""
    report: Any
    """The verb's report as plain data, or a list of them for a list of budgets."""
    text: str
    """The report as text for a person."""
    resumed: bool = False
    """Whether an earlier run did the work."""

    def sections(self) -> Iterator[RenderableType]:
        heading = f"Step {self.step}, from an earlier run" if self.resumed else f"Step {self.step}"
        yield Text(heading, style="bold")
        yield Text(self.text)


class _JournalEntry(BaseModel):
    fingerprint: str = ""
    outcome: StepOutcome | None = None
    """None while the step runs."""


_Entries = dict[str, _JournalEntry]


class RecipeJournal:
    """The record of finished steps, kept as one file in the recipe's output folder."""

    def __init__(self, folder: Path) -> None:
        self._file = ResumeFile(folder / JOURNAL, "the record of a recipe")
        self._entries = self._file.read_json(_Entries) or {}
        self._model_digests: dict[ModelSource, str] = {}

    def finished(self, step: RecipeStep) -> StepOutcome | None:
        """Return a step's earlier outcome, if its options, its inputs and what it wrote are unchanged."""
        entry = self._entries.get(step.name)
        if entry and entry.outcome and entry.fingerprint == _fingerprint(self._digest_inputs(step), step):
            return entry.outcome.model_copy(update={"paths": step.targets, "resumed": True})
        return None

    def was_interrupted(self, step: RecipeStep) -> bool:
        """Tell whether this very step was killed as it ran, so that what it left may be replaced."""
        return self._entries.get(step.name) == self._begun(step)

    def record(self, step: RecipeStep, work: Callable[[], StepOutcome]) -> StepOutcome:
        """Do a step's work, and write to the journal before and after."""
        inputs = self._digest_inputs(step)
        self._note(step, self._begun(step))
        try:
            outcome = work()
        except BaseException:
            if not any(target.exists() for target in step.targets):
                self._note(step, _JournalEntry())
            raise
        self._note(step, _JournalEntry(fingerprint=_fingerprint(inputs, step), outcome=outcome))
        return outcome

    def _note(self, step: RecipeStep, entry: _JournalEntry) -> None:
        self._entries[step.name] = entry
        self._file.write(without_home(TypeAdapter(_Entries).dump_json(self._entries, indent=2)))

    def _begun(self, step: RecipeStep) -> _JournalEntry:
        return _JournalEntry(fingerprint=digest_of(write_document(step.document, self._file.path.parent)))

    def _digest_inputs(self, step: RecipeStep) -> str:
        """Hash a step's keys and everything that it reads."""
        sources = [source for source in (step.source, step.teacher) if source]
        named = _named_paths(step)
        models = [self._digest_model(source) for source in sources]
        code = [sorted(map(digest_file, imports_of(path))) for path in named if path.suffix == ".py"]
        data = [_digest_files(f.root, sorted(f.candidates)) for f in (step.data, step.eval_data) if f]
        return digest_of([self._begun(step).fingerprint, models, code, data, list(map(_digest_path, named))])

    def _digest_model(self, source: ModelSource) -> str:
        """Hash a model as it is built, since a factory may read any file and a hub may change."""
        if is_saved(source.model):
            return ""
        if source not in self._model_digests:
            self._model_digests[source] = digest_model(source.open().model)
        return self._model_digests[source]


def _fingerprint(inputs: str, step: RecipeStep) -> str:
    return digest_of([inputs, list(map(_digest_path, step.targets))])


def _named_paths(step: RecipeStep) -> list[Path]:
    """List the paths that a step reads besides its data."""
    paths = []

    def note(key: str, path: Path) -> Path:
        if key not in ("data", "eval_data", "out", "checkpoint"):
            paths.append(path)
        return path

    for document in (step.document, {"model": step.source.model}):
        map_paths(document, note)
    return paths


def _digest_path(path: Path) -> str:
    if is_saved(path):  # the user may keep other files beside a result
        return _digest_files(path, [path / MANIFEST, path / WEIGHTS])
    return _digest_files(path, sorted(path.iterdir()) if path.is_dir() else [path])


def _digest_files(root: Path, paths: list[Path]) -> str:
    """Hash each file's content and its place under `root`, which may name its class."""
    found = {file: file.stat() for file in paths if file.is_file()}
    names = [os.path.relpath(file, root) for file in found]
    if sum(stat.st_size for stat in found.values()) > _MAX_HASHED_BYTES:
        return digest_of([names, [f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for s in found.values()]])
    return digest_of([names, list(map(digest_file, found))])


def imports_of(file: Path) -> list[Path]:
    """List the user's files that `file` imports, directly or not. Run it first: it may extend sys.path."""
    file = file.resolve()
    roots = [file.parent, *(Path(folder).resolve() for folder in sys.path)]
    found = [file]
    for source in found:  # which grows meanwhile
        for module in _imported_by(source, roots):
            if module not in found and not is_library(str(module)):
                found.append(module)
    _imported.setdefault(file, {module: digest_file(module) for module in found[1:]})
    return found[1:]


def forget_changed_modules() -> None:
    """Have Python import anew the modules of an earlier recipe, if any of them has been edited since."""
    for file, digests in list(_imported.items()):
        if any(digest_file(module) != digest for module, digest in digests.items()):
            del _imported[file]
            for name, module in list(sys.modules.items()):
                if Path(getattr(module, "__dict__", {}).get("__file__") or "").resolve() in digests:
                    del sys.modules[name]
                    package, _, child = name.rpartition(".")
                    getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)


def _imported_by(source: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the files of the modules that a source imports anywhere, and of the packages around them."""
    with suppress(OSError, SyntaxError, ValueError):  # a file that is never imported need not be sound
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_of(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                places = list(source.parents[node.level - 1 : node.level]) if node.level else roots
                for alias in node.names:
                    yield from _files_of(f"{node.module or ''}.{alias.name}".strip("."), places)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                name = next(iter(node.args), None)
                if isinstance(name, ast.Constant):
                    yield from _files_of(str(name.value), roots)


def _files_of(name: str, roots: list[Path]) -> Iterator[Path]:
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        stems = [root.joinpath(*parts[:end]) for root in roots]
        files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
        if file := next(filter(Path.is_file, files), None):
            yield file.resolve()
