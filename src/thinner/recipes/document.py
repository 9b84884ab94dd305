"""Read and write a recipe's TOML. In memory it is a plain dict, whose paths lead from the working folder."""

import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import tomlkit

from thinner.backends import BACKENDS
from thinner.core.errors import ThinnerError, suggest
from thinner.recipes.schema import TOP_KEYS, VERBS, TomlTable
from thinner.sources.model_source import ModelSource
from thinner.sources.models import HUBS

MAX_CHARACTERS, MAX_STEPS, MAX_DEPTH = 250_000, 100, 16

_KEY = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY})[ \t]*+){{{MAX_DEPTH}}}")
"""The parser's time and memory grow with the square of the number of parts in a dotted key."""
_TOO_DEEP = f"It nests tables or lists past the limit of {MAX_DEPTH} levels. Write each key plainly."
_SYNTAX = r"""Save it as UTF-8, with text in straight quotes, and with / for \ in paths: data = "my/data"."""
FUNCTION_IN_FILE = re.compile(r"(.+\.py)(:\w+)")

_TYPES = [pair for types in (TOP_KEYS, *(verb.keys for verb in VERBS.values())) for pair in types.items()]
_PATH_KEYS = {key for key, kind in _TYPES if Path in (kind, *get_args(kind))}
_PATH_IF_SUFFIXED = {key for key, kind in _TYPES if os.PathLike[str] in get_args(kind)}
"""Keys that take a name or a file, such as `runtime`."""
_PATH_IF_EXISTS = ("tokenizer", "classes")
_MODEL_KEYS = ("model", "architecture")


def read_document(file: Path) -> TomlTable:
    """Parse a recipe's file, with its keys spelled as in Python."""
    document = _respelled(_parse(file))
    steps = document.get("step")
    if not (isinstance(steps, list) and steps and all(isinstance(step, dict) for step in steps)):
        raise ThinnerError('It has no steps. Begin each with the lines [[step]] and verb = "compress".')
    if len(steps) > MAX_STEPS:
        raise ThinnerError(f"It has {len(steps):,} steps, past the limit of {MAX_STEPS}. Split it.")
    document["step"] = [_read_step(number, step) for number, step in enumerate(steps, 1)]
    return map_paths(document, lambda _, path: path, base=file.parent)


def write_document(document: TomlTable, folder: Path) -> str:
    """Return the TOML text of a recipe that will be saved in `folder`."""
    return tomlkit.dumps(_for_folder(_plain(document), folder))


def one_step(source: ModelSource, verb: str, keys: TomlTable) -> TomlTable:
    """Describe a single call of a verb as a recipe. Options that have their default are left out."""
    defaults = {name: parameter.default for name, parameter in VERBS[verb].parameters.items()}
    stated = {key: value for key, value in keys.items() if value != defaults.get(key)}
    return source.stated | {"step": [{"verb": verb} | stated]}


def _parse(file: Path) -> TomlTable:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ThinnerError(
                f"It is longer than the limit of {MAX_CHARACTERS:,} characters. Put class names in a file."
            )
        if _LONG_KEY.search(text):
            raise ThinnerError(_TOO_DEEP)
        document = tomllib.loads(text)
        if _depth(document) > MAX_DEPTH:
            raise ThinnerError(_TOO_DEEP)
    except ThinnerError:
        raise
    except OSError as error:
        raise ThinnerError(f"It cannot be read ({error.strerror}). Check the path.") from error
    except ValueError as error:
        raise ThinnerError(f"It is not TOML ({error}). {_SYNTAX}") from error
    except RecursionError:
        raise ThinnerError(_TOO_DEEP) from None
    return document


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _read_step(number: int, written: TomlTable) -> TomlTable:
    step = _respelled(written)
    if "verb" not in step:
        raise ThinnerError(f"Step {number} has no verb. Give it one of: {', '.join(VERBS)}.")
    step["verb"] = verb = str(step["verb"]).strip().lower()
    if verb not in VERBS:
        raise ThinnerError(f"Step {number}: There is no verb {verb!r}.{suggest(verb, VERBS)}")
    for key in step.keys() & {"teacher", "student"}:
        step[key] = _respelled(step[key]) if isinstance(step[key], dict) else {"model": step[key]}
    return step


def _respelled(table: TomlTable) -> TomlTable:
    """Spell the keys as in Python: `Max-Drop` becomes `max_drop`."""
    respelled: TomlTable = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key in respelled:
            raise ThinnerError(f"It sets {key!r} twice. Remove one.")
        respelled[key] = value
    return respelled


def _plain(value: Any) -> Any:
    """Convert a value to TOML's types, leaving out whatever is None."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _for_folder(document: TomlTable, folder: Path) -> TomlTable:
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
        parts = _split_path(key, value, base) if isinstance(value, str) else None
        if not parts:
            return value
        before, path, after = parts
        return f"{before}{change(key, _under(base, path)).as_posix()}{after}"

    return visit("", document)


def _split_path(key: str, text: str, base: Path) -> tuple[str, str, str] | None:
    """Split a value into the text before its path, the path and the text after; None if it has no path."""
    if code := FUNCTION_IN_FILE.fullmatch(text):
        return "", code[1], code[2]
    hub, _, name = text.partition(":")
    if key in (*_MODEL_KEYS, "tokenizer") and hub in HUBS:
        return ("hf:", name, "") if hub == "hf" and os.path.isdir(_under(base, name)) else None
    is_path = (
        key in (*_PATH_KEYS, *_MODEL_KEYS)
        or (key in _PATH_IF_SUFFIXED and Path(text).suffix and text not in BACKENDS)
        or (key in _PATH_IF_EXISTS and os.path.exists(_under(base, text)))
    )
    return ("", text, "") if text and is_path else None


def _under(base: Path, text: str) -> Path:
    return base / os.path.expanduser(text.replace("\\", "/"))
