"""Writing a file so that it appears whole or not at all."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path

from thinner.core.errors import OutputExistsError, ThinnerError, brief

T = TypeVar("T")


def sha256_of(file: Path) -> str:
    """Return the digest of a file's bytes."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_folder() -> Path:
    """Return the folder that keeps what was measured or compiled on this machine."""
    return Path(os.environ.get("THINNER_CACHE") or user_cache_path("thinner"))


def check_writable(path: Path) -> None:
    """Refuse a path at which no file or folder can be made."""
    parent = next(above for above in path.resolve().parents or [path] if above.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ThinnerError(f"Cannot write {path}: {parent} is not a writable folder. Choose another place.")


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a name that is taken, or that cannot be written."""
    check_writable(path)
    if path.is_dir() or (path.exists() and not overwrite):
        raise OutputExistsError(f"{path} already exists. Choose another name, or ask to overwrite it.")


def publish(path: Path, write: Callable[[Path], T], overwrite: bool) -> tuple[list[Path], T]:
    """Have `write` make a file in a scratch folder, then move it to `path` with any made beside it."""
    check_free(path, overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
            result = write(Path(scratch, path.name))
            drafts = sorted(Path(scratch).iterdir(), reverse=True)  # the file that names the others goes last
            for draft in drafts:
                check_free(path.with_name(draft.name), overwrite)
                flush(draft)
            return [draft.replace(path.with_name(draft.name)) for draft in drafts][::-1], result
    except OutputExistsError:
        raise
    except OSError as error:
        raise ThinnerError(
            f"Cannot write {path} ({brief(error)}). Free some space or choose another place."
        ) from error


def write_file(path: Path, content: bytes, *, overwrite: bool = False) -> None:
    """Write one file atomically."""
    publish(path, lambda draft: draft.write_bytes(content), overwrite)


def flush(file: Path) -> None:
    """Wait until a file is on the disk. Some file systems report only now that they are full."""
    with file.open("ab") as stream:
        os.fsync(stream.fileno())
