"""Checking and looking up the names of tasks."""

from collections.abc import Sequence

from thinner.core.errors import ThinnerError, suggest

LONGEST = 200


def check_new(name: str, taken: Sequence[str]) -> None:
    """Refuse a name that is not valid for a task, or that is taken."""
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST:
        raise ThinnerError(f"A task's name is text of 1 to {LONGEST} characters; got {name!r}.")
    if name in taken:
        raise ThinnerError(f"There already is a task {name!r}. Choose another name, or remove that one.")


def index_of(name: str, names: Sequence[str]) -> int:
    """Return a task's place among the names, and refuse an unknown one."""
    if name not in names:
        raise ThinnerError(f"There is no task {name!r}.{suggest(str(name), names) or ' Add one first.'}")
    return names.index(name)
