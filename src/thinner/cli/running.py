"""What every command shares: `--json`, the options of its sources, progress, and errors."""

import functools
import inspect
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.console import Console

from thinner.cli.opening import opener_parameters
from thinner.cli.spelling import respell
from thinner.core.errors import ThinnerError
from thinner.core.progress import show_progress
from thinner.sources.opener import Opener

command_line: ContextVar[str] = ContextVar("command_line", default="")
"""What the user typed."""

_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")],
)


@dataclass(frozen=True)
class Answer:
    """What a command has to say: to a program, and to a person."""

    data: Any
    shown: Sequence[Any]


def as_command(function: Callable[..., Answer]) -> Callable[..., None]:
    """Make a command of a function. A parameter called `opener` becomes MODEL and its options."""
    own = dict(inspect.signature(function).parameters)
    shared = opener_parameters() if own.pop("opener", None) else []

    @functools.wraps(function)
    def command(*, as_json: bool, **values: Any) -> None:
        typed = dict(values)
        try:
            # Whatever a user's model or a library prints must not mix with the answer.
            with redirect_stdout(sys.stderr), show_progress(), _notes():
                if shared:
                    values["opener"] = Opener.parse({p.name: values.pop(p.name) for p in shared})
                answer = function(**values)
        except (ThinnerError, OSError) as error:
            message = respell(str(error), typed)
            print(f"Error: {message}", file=sys.stderr)
            _show(Answer({"error": message}, ()), as_json)
            raise typer.Exit(1) from error
        _show(answer, as_json)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), _JSON, *shared)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _speaks() -> bool:
    """Under `torchrun` only the first process prints. Asking `ranks` would import torch."""
    return os.environ.get("RANK", "0") == "0"


def _show(answer: Answer, as_json: bool) -> None:
    if not _speaks():
        return
    if as_json:
        print(json.dumps(answer.data, indent=2))
        return
    console = Console(highlight=False)
    for item in answer.shown:
        if isinstance(item, str):
            console.out(item)  # no markup and no wrapping, so that commands can be copied
        else:
            console.print(item)


@contextmanager
def _notes() -> Iterator[None]:
    """Show on standard error what was chosen for the user, each note once."""
    logger, handler, seen = logging.getLogger("thinner"), logging.StreamHandler(), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    handler.addFilter(is_new)
    level = logger.level
    logger.setLevel(logging.INFO if _speaks() else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
