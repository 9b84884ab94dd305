"""Check the values of a TOML table against their keys' types, and turn them into a verb's arguments."""

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from thinner.core.errors import ThinnerError, suggest
from thinner.recipes.paths import FUNCTION_IN_FILE
from thinner.recipes.schema import TomlTable
from thinner.registry import lookup, make_method
from thinner.sources.factory import find_function
from thinner.strategies import Evolve
from thinner.training.options import Options

_METHODS = ("method", "criterion")


def read_values(table: TomlTable, types: TomlTable, *, functions: bool = False) -> TomlTable:
    """Convert each value to its key's type. With `functions`, "file.py:name" becomes that function."""
    for key in table:
        if key not in types:
            raise ThinnerError(f"There is no key {key!r:.200}.{suggest(key[:200], types)}")
    return {key: _read(key, value, types[key], functions) for key, value in table.items()}


def _read(key: str, written: Any, kind: Any, functions: bool) -> Any:
    if written == "" and key != "quote":
        raise ThinnerError(f"{key} is empty. Give it a value, or remove the line.")
    value = written
    if functions and isinstance(written, str) and FUNCTION_IN_FILE.fullmatch(written):
        value = find_function(written)
    elif key in _METHODS and isinstance(written, dict):
        value = _method_with_options(key, written)
    try:
        # pydantic refuses a config for some types, but never for a tuple of one.
        adapter = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
        (read,) = adapter.validate_python([value])
        read = list(read) if isinstance(read, Iterator) else read  # pydantic checks an Iterable lazily
    except ValidationError as error:
        problem = error.errors()[0]
        advice = ' Write it as "file.py:function".' if problem["type"] == "callable_type" else ""
        raise ThinnerError(f"{key} = {written!r:.200} is not valid. {problem['msg']}.{advice}") from error
    if isinstance(written, bool) and not isinstance(read, bool):
        raise ThinnerError(f"{key} takes a number, not true or false.")
    return read


def _method_with_options(key: str, table: TomlTable) -> Options:
    options = dict(table)
    id = options.pop("id", None)
    if not isinstance(id, str):
        raise ThinnerError(f'{key} has no id. Write it as {{ id = "amc", episodes = 400 }}.')
    entry = lookup(id)
    if entry.kind == "evolution":
        options["method"] = id
        return Evolve(**options)
    if not hasattr(entry.implementation, "model_fields"):
        raise ThinnerError(f'{id!r} takes no options. Write {key} = "{id}".')
    return make_method(id, Options, options=options)
