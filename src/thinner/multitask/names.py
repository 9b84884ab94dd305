"""The names of tasks."""

from collections.abc import Sequence

from thinner.core.errors import ThinnerError, suggest

LONGEST = 200


def check_new(name: str, taken: Sequence[str]) -> None:
    """Refuse what cannot be a further task's name."""
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST:
        raise ThinnerError(f"A task's name is text of 1 to {LONGEST} characters; got {name!r}.")
    if name in taken:
        raise ThinnerError(f"There already is a task {name!r}. Choose another name, or remove that one.")


def index_of(name: str, names: Sequence[str]) -> int:
    """A task's place among the names."""
    if name not in names:
        raise ThinnerError(f"There is no task {name!r}.{suggest(str(name), names) or ' Add one first.'}")
    return names.index(name)
