"""Progress bars on standard error. They are off unless a caller turns them on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw a progress bar on standard error, if it is a terminal, for every long loop inside this block.

    >>> with show_progress():
    ...     total = sum(track(range(4), "Adding"))
    """
    console = Console(stderr=True)
    hidden = not console.is_terminal
    with Progress(console=console, transient=True, redirect_stdout=False, disable=hidden) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, advancing a bar if bars are shown."""
    display = _display.get()
    if display is None:
        yield from items
        return
    task = display.add_task(description, total=total or length_hint(items) or None)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)
