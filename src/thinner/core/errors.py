"""The errors that a user's input can cause. Each message names the cause and the fix."""

import difflib
import importlib
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class ThinnerError(ValueError):
    """The base of every error that the caller can fix. The CLI prints these without a traceback.

    >>> check_count("steps", -1, 0)
    Traceback (most recent call last):
    thinner.core.errors.ThinnerError: steps must be a whole number of at least 0; got -1.
    """


class DataError(ThinnerError):
    """The data or the example cannot be used."""


class BudgetError(ThinnerError):
    """The budget is malformed or out of reach."""


class PrecisionError(ThinnerError):
    """The precision that was asked for, such as int8, does not suit the model."""


class OutputExistsError(ThinnerError, FileExistsError):
    """Writing would overwrite something."""


class MissingExtraError(ThinnerError, ImportError):
    """An optional dependency is not installed."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choices closest to `word`, to end a message with."""
    near = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.0)
    return f" Closest: {', '.join(map(repr, near))}." if near else ""


def brief(error: BaseException) -> str:
    """Describe another library's error in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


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
    """Describe the first problem that pydantic found in some data: where it is, and what."""
    problem = error.errors(include_url=False, include_input=False)[0]
    return ": ".join(filter(None, (".".join(map(str, problem["loc"]))[:200], problem["msg"][:200])))
