"""From the values of a TOML table to checked arguments."""

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from thinner.core.errors import ThinnerError, suggest
from thinner.recipes.keys import Table
from thinner.recipes.paths import CODE
from thinner.registry import lookup
from thinner.sources.factory import find_function
from thinner.strategies import Evolve
from thinner.training.options import Options

_METHODS = ("method", "criterion")


def read_values(table: Table, types: Table, *, functions: bool = False) -> Table:
    """Each value in its key's type. With `functions`, "file.py:name" stands for the function so named."""
    for key in table:
        if key not in types:
            raise ThinnerError(f"There is no key {key!r:.200}.{suggest(key[:200], types)}")
    return {key: _read(key, value, types[key], functions) for key, value in table.items()}


def _read(key: str, written: Any, kind: Any, functions: bool) -> Any:
    if written == "" and key != "quote":
        raise ThinnerError(f"{key} is empty. Give it a value, or remove the line.")
    value = written
    if functions and isinstance(written, str) and CODE.fullmatch(written):
        value = find_function(written)
    elif key in _METHODS and isinstance(written, dict):
        value = _method_with_options(key, written)
    try:
        # In a tuple, any type can take the config.
        (read,) = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True)).validate_python(
            [value]
        )
        read = list(read) if isinstance(read, Iterator) else read  # pydantic checks an Iterable lazily
    except ValidationError as error:
        problem = error.errors()[0]
        advice = ' Write it as "file.py:function".' * (problem["type"] == "callable_type")
        raise ThinnerError(f"{key} = {written!r:.200} is not valid. {problem['msg']}.{advice}") from error
    if isinstance(written, bool) and not isinstance(read, bool):
        raise ThinnerError(f"{key} takes a number, not true or false.")
    return read


def _method_with_options(key: str, table: Table) -> Options:
    options = dict(table)
    if not isinstance(id := options.pop("id", None), str):
        raise ThinnerError(f'{key} has no id. Write it as {{ id = "amc", episodes = 400 }}.')
    method = (entry := lookup(id)).implementation
    if entry.kind == "evolution":
        options["method"] = id
        return Evolve(**options)
    if not (isinstance(method, type) and issubclass(method, Options)):
        raise ThinnerError(f'{id!r} takes no options. Write {key} = "{id}".')
    return method(**options)
