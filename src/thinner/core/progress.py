"""Progress on standard error: bars in a terminal, and otherwise lines. It is off unless a caller asks."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, Task

T = TypeVar("T")

_SILENCE = 10.0
"""A stage that has had its line gets another after so many seconds without any."""
_STILL_LEFT = 0.1
"""A job that takes longer than was expected is given this share of its time so far."""


class _Display(Progress):
    """Bars that, where they cannot be drawn, write a line for each stage."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        super().__init__(
            console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        self.started = self.last_line = time.monotonic()
        self.end: float | None = None
        """When the whole job should be done."""
        self.named: set[str] = set()

    def tell(self, task: Task) -> None:
        """Write a line if the stage is new, or after a silence."""
        now = time.monotonic()
        if not self.disable or (task.description in self.named and now < self.last_line + _SILENCE):
            return
        self.named.add(task.description)
        self.last_line, spent, left = now, now - self.started, task.time_remaining
        if self.end:
            left = max(self.end - now, left or 0, _STILL_LEFT * spent)
        share = f", {task.percentage:.0f}%" if task.completed and task.total else ""
        rest = f", about {_duration(left)} left{'' if self.end else ' of this'}" if left else ""
        print(f"[{spent // 60:.0f}:{int(spent % 60):02}] {task.description}{share}{rest}", file=sys.stderr)


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the long work inside this block on standard error: as bars, or as lines if it is no terminal.

    >>> with show_progress():
    ...     total = sum(track(range(4), "Adding"))
    """
    display = _Display()
    with nullcontext() if display.disable else display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def is_shown() -> bool:
    """Return whether progress is being shown."""
    return _display.get() is not None


def expect(seconds: float) -> None:
    """Say about how much longer the whole job will take."""
    if display := _display.get():
        display.end = time.monotonic() + seconds


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and show how far they have come if progress is shown."""
    display = _display.get()
    if display is None:
        yield from items
        return
    number = display.add_task(description, total=total or length_hint(items) or None)
    task = next(each for each in display.tasks if each.id == number)
    try:
        for item in items:
            display.tell(task)
            yield item
            display.advance(number)
    finally:
        display.remove_task(number)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Show a long piece of work that is no loop."""
    for _ in track(iter([None]), description):
        yield


def _duration(seconds: float) -> str:
    return f"{5 * max(round(seconds / 5), 1)} s" if seconds < 90 else f"{seconds / 60:.0f} min"
