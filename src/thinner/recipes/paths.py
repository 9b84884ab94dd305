"""Which values of a recipe are paths, and moving them with the recipe."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from thinner.recipes.keys import TOP, VERBS, Table
from thinner.sources.models import HUBS

CODE = re.compile(r"(.+\.py)(:\w+)")
"""A function in a file."""

_TYPES = [pair for types in (TOP, *(verb.keys for verb in VERBS.values())) for pair in types.items()]
_ALWAYS = {key for key, kind in _TYPES if Path in (kind, *get_args(kind))}
_WITH_A_SUFFIX = {key for key, kind in _TYPES if os.PathLike[str] in get_args(kind)}
"""A name or a file, such as `runtime`."""
_IF_THERE = ("tokenizer", "classes")
_MODELS = ("model", "architecture")


def from_folder(document: Table, folder: Path) -> Table:
    """A recipe that was written in `folder`, with paths that lead from the working folder."""
    return map_paths(document, lambda _, path: path, folder)


def for_folder(document: Table, folder: Path) -> Table:
    """The inverse. A path that shares only the root with the folder becomes absolute.

    The home folder is never named: a path into it from outside starts with ~.
    """
    folder, home = folder.resolve(), Path.home().resolve()

    def relative(key: str, path: Path) -> Path:
        path = path.parent.resolve() / path.name  # a linked file keeps its own name
        if path.is_relative_to(home) and not folder.is_relative_to(home):
            return "~" / path.relative_to(home)
        return Path(os.path.relpath(path, folder)) if path.parts[:2] == folder.parts[:2] else path

    return map_paths(document, relative)


def map_paths(document: Table, change: Callable[[str, Path], Path], base: Path = Path()) -> Table:
    """A copy in which `change(key, base / path)` stands for each path."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(key, item) for item in value] if key == "step" or len(value) == 1 else value
        if not isinstance(value, str) or not (parts := _split(key, value, base)):
            return value
        before, path, after = parts
        return f"{before}{change(key, _under(base, path)).as_posix()}{after}"

    return visit("", document)


def _split(key: str, text: str, base: Path) -> tuple[str, str, str] | None:
    """The path in a value, between what precedes and follows it."""
    if code := CODE.fullmatch(text):
        return "", code[1], code[2]
    hub, _, name = text.partition(":")
    if key in (*_MODELS, "tokenizer") and hub in HUBS:
        return ("hf:", name, "") if hub == "hf" and os.path.isdir(_under(base, name)) else None
    is_path = (
        key in (*_ALWAYS, *_MODELS)
        or (key in _WITH_A_SUFFIX and Path(text).suffix)
        or (key in _IF_THERE and os.path.exists(_under(base, text)))
    )
    return ("", text, "") if text and is_path else None


def _under(base: Path, text: str) -> Path:
    return base / os.path.expanduser(text.replace("\\", "/"))
