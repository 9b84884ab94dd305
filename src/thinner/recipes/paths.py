"""Find the paths among a recipe's values, and rewrite them when the recipe moves to another folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from thinner.recipes.schema import TOP_KEYS, VERBS, TomlTable
from thinner.sources.models import HUBS

FUNCTION_IN_FILE = re.compile(r"(.+\.py)(:\w+)")

_TYPES = [pair for types in (TOP_KEYS, *(verb.keys for verb in VERBS.values())) for pair in types.items()]
_PATH_KEYS = {key for key, kind in _TYPES if Path in (kind, *get_args(kind))}
_PATH_IF_SUFFIXED = {key for key, kind in _TYPES if os.PathLike[str] in get_args(kind)}
"""Keys that take a name or a file, such as `runtime`."""
_PATH_IF_EXISTS = ("tokenizer", "classes")
_MODEL_KEYS = ("model", "architecture")


def from_folder(document: TomlTable, folder: Path) -> TomlTable:
    """Make the paths of a recipe that was written in `folder` lead from the working folder."""
    return map_paths(document, lambda _, path: path, folder)


def for_folder(document: TomlTable, folder: Path) -> TomlTable:
    """Make a recipe's paths lead from `folder`. One that shares only the root with it becomes absolute.

    The home folder is never named: a path into it from outside starts with ~.
    """
    folder, home = folder.resolve(), Path.home().resolve()

    def relative(key: str, path: Path) -> Path:
        path = path.parent.resolve() / path.name  # a linked file keeps its own name
        if path.is_relative_to(home) and not folder.is_relative_to(home):
            return "~" / path.relative_to(home)
        return Path(os.path.relpath(path, folder)) if path.parts[:2] == folder.parts[:2] else path

    return map_paths(document, relative)


def map_paths(document: TomlTable, change: Callable[[str, Path], Path], base: Path = Path()) -> TomlTable:
    """Copy a recipe, with `change(key, base / path)` in the place of each path."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(key, item) for item in value] if key == "step" or len(value) == 1 else value
        parts = _split(key, value, base) if isinstance(value, str) else None
        if not parts:
            return value
        before, path, after = parts
        return f"{before}{change(key, _under(base, path)).as_posix()}{after}"

    return visit("", document)


def _split(key: str, text: str, base: Path) -> tuple[str, str, str] | None:
    """Split a value into the text before its path, the path and the text after; None if it has no path."""
    if code := FUNCTION_IN_FILE.fullmatch(text):
        return "", code[1], code[2]
    hub, _, name = text.partition(":")
    if key in (*_MODEL_KEYS, "tokenizer") and hub in HUBS:
        return ("hf:", name, "") if hub == "hf" and os.path.isdir(_under(base, name)) else None
    is_path = (
        key in (*_PATH_KEYS, *_MODEL_KEYS)
        or (key in _PATH_IF_SUFFIXED and Path(text).suffix)
        or (key in _PATH_IF_EXISTS and os.path.exists(_under(base, text)))
    )
    return ("", text, "") if text and is_path else None


def _under(base: Path, text: str) -> Path:
    return base / os.path.expanduser(text.replace("\\", "/"))
