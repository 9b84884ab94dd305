"""Replacing some files of a folder, all of them or none. The folder and its other files are never moved."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from thinner.core.files import flush

SCRATCH = ".thinner-saving"
"""The subfolder for the new files and the replaced ones. It lies inside, as the folder may be mounted."""
_NEW, _OLD, _JOURNAL = "new", "old", "journal.json"


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder in which to write the files for `commit`. One process drafts at a time."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name[:100]}.") as scratch:
            Path(scratch, _NEW).mkdir()
            yield Path(scratch, _NEW)
        return
    with _locked(folder):
        _roll_back(folder)
        try:
            (folder / SCRATCH / _NEW).mkdir(parents=True)
            yield folder / SCRATCH / _NEW
        finally:
            _roll_back(folder)


def commit(draft: Path, folder: Path, stale: Collection[str]) -> None:
    """Move a draft's files into the folder, and remove the `stale` ones from it.

    The earlier files are kept, with a journal, until the last move. `restore` undoes a kill before it.
    """
    names, scratch = files_in(draft), draft.parent
    for name in names:
        flush(draft / name)
    if scratch != folder / SCRATCH:
        draft.rename(folder)
        return
    added = [name for name in names if not os.path.lexists(folder / name)]
    journal = scratch / f"{_JOURNAL}.draft"
    journal.write_text(json.dumps(added))
    flush(journal)
    journal = journal.replace(scratch / _JOURNAL)
    for name in sorted({*names, *stale}):
        if name not in added:
            _move(folder / name, scratch / _OLD / name)
        if name in names:
            _move(draft / name, folder / name)
    journal.unlink()
    _remove_empty_parents(folder, stale)


def restore(folder: Path) -> None:
    """Wait for a commit that is under way, or undo one that was killed."""
    if os.path.exists(folder / SCRATCH / _JOURNAL):
        with suppress(OSError), _locked(folder):
            _roll_back(folder)


def files_in(folder: Path) -> list[str]:
    """Return the names of the files and links in a folder and its subfolders."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def lies_inside(folder: Path, name: str) -> bool:
    """Return whether a name stays in a folder, with any links on its way followed."""
    return ".." not in Path(name).parts and (folder / name).parent.resolve().is_relative_to(folder.resolve())


def _roll_back(folder: Path) -> None:
    """Remove the scratch folder. If it has a journal, first put the earlier files back."""
    scratch = folder / SCRATCH
    if scratch.is_symlink():
        scratch.unlink()
    if (scratch / _JOURNAL).exists():
        added = [name for name in _read_journal(scratch / _JOURNAL) if lies_inside(folder, name)]
        for name in added:
            (folder / name).unlink(missing_ok=True)
        _remove_empty_parents(folder, added)
        for name in files_in(scratch / _OLD):
            if lies_inside(scratch, f"{_OLD}/{name}") and lies_inside(folder, name):
                _move(scratch / _OLD / name, folder / name)
        (scratch / _JOURNAL).unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def _read_journal(file: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads(file.read_text())]
    except (ValueError, TypeError) as error:
        raise OSError(f"{file} is damaged") from error


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _remove_empty_parents(folder: Path, names: Collection[str]) -> None:
    for name in names:
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock that ends with the process. Windows and some network file systems have none for folders."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
