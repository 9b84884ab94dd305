"""Build a model by running the user's own code, which is named as `file.py:factory`."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from thinner.core.errors import ThinnerError, brief, suggest
from thinner.core.state import unwrap


def call_factory(spec: str) -> nn.Module:
    """Run the file and call the function or class that it defines, without arguments."""
    factory = find_function(spec)
    with _locating_errors(spec, "The factory must take no arguments."):
        model = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(model, nn.Module):
        raise ThinnerError(f"{spec} gives a {type(model).__name__}. Make it return a torch.nn.Module.")
    return unwrap(model)


def find_function(spec: str) -> Any:
    """Run the file of `file.py:name`, and return what it defines under that name."""
    file, name = _parts(spec)
    if not file.is_file():
        raise ThinnerError(f"There is no file {file}. A function is written as path/to/file.py:function.")
    with _locating_errors(spec, "The file must import cleanly."):
        module = _run(file)
    found = getattr(module, name, None)
    if found is None:
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise ThinnerError(f"{file} defines no {name!r}.{suggest(name, public)}")
    return found


def _parts(spec: str) -> tuple[Path, str]:
    location, _, name = spec.rpartition(":")
    return Path(location).expanduser(), name


@contextmanager
def _locating_errors(spec: str, advice: str) -> Iterator[None]:
    """Name the line of the user's file at which it failed."""
    try:
        yield
    except (Exception, SystemExit) as error:
        file, frames = str(_parts(spec)[0].resolve()), traceback.extract_tb(error.__traceback__)
        line = next((f" at line {frame.lineno}" for frame in reversed(frames) if frame.filename == file), "")
        raise ThinnerError(f"{spec} failed{line} ({brief(error)}). {advice}") from error


def _run(file: Path) -> ModuleType:
    """Import a file as Python would run it, with its neighbours importable, but not as `__main__`."""
    file = file.resolve()
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location(f"thinner_factory_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
