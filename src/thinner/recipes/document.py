"""A recipe as TOML text, and as plain data whose paths lead from the working folder."""

import re
import tomllib
from pathlib import Path
from typing import Any

import tomlkit

from thinner.core.errors import ThinnerError, suggest
from thinner.recipes.keys import VERBS, Table
from thinner.recipes.paths import for_folder, from_folder
from thinner.sources.opener import Opener

LONGEST, MOST_STEPS, DEEPEST = 250_000, 100, 16

_KEY = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY})[ \t]*+){{{DEEPEST}}}")
"""The parser's time and memory grow with the square of the number of parts in a dotted key."""
_TOO_DEEP = f"It nests tables or lists past the limit of {DEEPEST} levels. Write each key plainly."
_SYNTAX = r"""Save it as UTF-8, with text in straight quotes, and with / for \ in paths: data = "my/data"."""


def read_document(file: Path) -> Table:
    """The file's content, with keys spelled as in Python."""
    document = _respelled(_parse(file))
    steps = document.get("step")
    if not (isinstance(steps, list) and steps and all(isinstance(step, dict) for step in steps)):
        raise ThinnerError('It has no steps. Begin each with the lines [[step]] and verb = "compress".')
    if len(steps) > MOST_STEPS:
        raise ThinnerError(f"It has {len(steps):,} steps, past the limit of {MOST_STEPS}. Split it.")
    document["step"] = [_read_step(number, step) for number, step in enumerate(steps, 1)]
    return from_folder(document, file.parent)


def write_document(document: Table, folder: Path) -> str:
    """The text of a recipe that will lie in `folder`."""
    return tomlkit.dumps(for_folder(_plain(document), folder))


def one_step(opener: Opener, verb: str, keys: Table) -> Table:
    """The document of a single call. Options that have their default are left out."""
    defaults = {name: parameter.default for name, parameter in VERBS[verb].parameters.items()}
    stated = {key: value for key, value in keys.items() if value != defaults.get(key)}
    return opener.stated | {"step": [{"verb": verb} | stated]}


def _parse(file: Path) -> Table:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(LONGEST + 1)
        if len(text) > LONGEST:
            raise ThinnerError(
                f"It is longer than the limit of {LONGEST:,} characters. Put class names in a file."
            )
        if _LONG_KEY.search(text) or _depth(document := tomllib.loads(text)) > DEEPEST:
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


def _read_step(number: int, written: Table) -> Table:
    step = _respelled(written)
    if "verb" not in step:
        raise ThinnerError(f"Step {number} has no verb. Give it one of: {', '.join(VERBS)}.")
    step["verb"] = verb = str(step["verb"]).strip().lower()
    if verb not in VERBS:
        raise ThinnerError(f"Step {number}: There is no verb {verb!r}.{suggest(verb, VERBS)}")
    for key in step.keys() & {"teacher", "student"}:
        step[key] = _respelled(step[key]) if isinstance(step[key], dict) else {"model": step[key]}
    return step


def _respelled(table: Table) -> Table:
    """`Max-Drop` is `max_drop`."""
    respelled: Table = {}
    for written, value in table.items():
        if (key := written.lower().replace("-", "_")) in respelled:
            raise ThinnerError(f"It sets {key!r} twice. Remove one.")
        respelled[key] = value
    return respelled


def _plain(value: Any) -> Any:
    """In TOML's types. What is None is left out."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
