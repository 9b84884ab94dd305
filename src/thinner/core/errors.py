"""The errors that a user's input can cause. Each message names the cause and the mend."""

import difflib
import importlib
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class ThinnerError(ValueError):
    """Something the caller can mend. The CLI prints these without a traceback."""


class DataError(ThinnerError):
    """The data or the example cannot be used."""


class BudgetError(ThinnerError):
    """The budget is malformed or out of reach."""


class PrecisionError(ThinnerError):
    """int8 does not suit the model."""


class OutputExistsError(ThinnerError, FileExistsError):
    """Writing would overwrite something."""


class MissingExtraError(ThinnerError, ImportError):
    """An optional dependency is not installed."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choices closest to `word`, to end a message with."""
    near = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.0)
    return f" Closest: {', '.join(map(repr, near))}." if near else ""


def brief(error: BaseException) -> str:
    """Another library's error in one line."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def check_count(name: str, value: Any, least: int) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise ThinnerError(f"{name} must be a whole number of at least {least}; got {value!r}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'In a checkout of thinner, run: pip install ".[{extra}]"'
        ) from error


def first_problem(error: "ValidationError") -> str:
    """Where some data is wrong, and how."""
    problem = error.errors(include_url=False, include_input=False)[0]
    return ": ".join(filter(None, (".".join(map(str, problem["loc"]))[:200], problem["msg"][:200])))
