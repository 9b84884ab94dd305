"""The folder in which a job keeps each finished stage, so that an interrupted one resumes."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.core.files import cache_folder
from thinner.core.resume_file import ResumeFile

Tensors: TypeAlias = dict[str, Tensor]


class Stages:
    """Tensors by the name of a stage. The folder is named after the job, so no other job reads it."""

    def __init__(self, parent: str | Path | None, digest: str) -> None:
        self.folder = self.home(parent) / digest

    @staticmethod
    def home(parent: str | Path | None) -> Path:
        """Return where jobs keep their folders: by default, in the cache."""
        return Path(parent or cache_folder() / "unfinished")

    def read(self, stage: str) -> Tensors | None:
        """Return what a stage left, mapped from its file, or None if it has not been finished."""
        return self._file(stage).read(load_file)

    def write(self, stage: str, tensors: Mapping[str, Tensor]) -> None:
        """Finish a stage."""
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._file(stage).write(lambda draft: save_file(stored, draft))

    def kept(self, stage: str, make: Callable[[], Mapping[str, Tensor]]) -> Tensors:
        """Return what a stage left, after doing it if need be."""
        if (found := self.read(stage)) is None:
            self.write(stage, made := make())
            return dict(made)
        return found

    def take(self, stage: str) -> Tensors:
        """Return what a stage left, and delete it."""
        found = {name: tensor.clone() for name, tensor in load_file(self._file(stage).path).items()}
        self._file(stage).remove()
        return found

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep a second run of the job out, and delete the folder unless the work ends in an exception."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / "lock").acquire(timeout=0)
        except Timeout:
            raise ThinnerError(
                f"The same job is already running, in {self.folder}. Wait for it, or name another folder as "
                "checkpoint=."
            ) from None
        with held:
            yield
        shutil.rmtree(self.folder, ignore_errors=True)

    def _file(self, stage: str) -> ResumeFile:
        return ResumeFile(self.folder / f"{stage}.safetensors", "a stage of this job")
