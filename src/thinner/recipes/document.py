"""Read and write a recipe's TOML. In memory it is a plain dict, whose paths lead from the working folder."""

import re
import tomllib
from pathlib import Path
from typing import Any

import tomlkit

from thinner.core.errors import ThinnerError, suggest
from thinner.recipes.paths import for_folder, from_folder
from thinner.recipes.schema import VERBS, TomlTable
from thinner.sources.model_source import ModelSource

MAX_CHARACTERS, MAX_STEPS, MAX_DEPTH = 250_000, 100, 16

_KEY = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY})[ \t]*+){{{MAX_DEPTH}}}")
"""The parser's time and memory grow with the square of the number of parts in a dotted key."""
_TOO_DEEP = f"It nests tables or lists past the limit of {MAX_DEPTH} levels. Write each key plainly."
_SYNTAX = r"""Save it as UTF-8, with text in straight quotes, and with / for \ in paths: data = "my/data"."""


def read_document(file: Path) -> TomlTable:
    """Parse a recipe's file, with its keys spelled as in Python."""
    document = _respelled(_parse(file))
    steps = document.get("step")
    if not (isinstance(steps, list) and steps and all(isinstance(step, dict) for step in steps)):
        raise ThinnerError('It has no steps. Begin each with the lines [[step]] and verb = "compress".')
    if len(steps) > MAX_STEPS:
        raise ThinnerError(f"It has {len(steps):,} steps, past the limit of {MAX_STEPS}. Split it.")
    document["step"] = [_read_step(number, step) for number, step in enumerate(steps, 1)]
    return from_folder(document, file.parent)


def write_document(document: TomlTable, folder: Path) -> str:
    """Return the TOML text of a recipe that will be saved in `folder`."""
    return tomlkit.dumps(for_folder(_plain(document), folder))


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
