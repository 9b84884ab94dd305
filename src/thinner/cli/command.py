"""What every command shares: MODEL and its options, `--json`, progress, and the spelling of errors."""

import functools
import inspect
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_args, get_origin

import typer
from rich.console import Console

from thinner.cli.options import CommandOption, options_of
from thinner.core.errors import ThinnerError
from thinner.core.progress import show_progress
from thinner.sources.model_source import ModelSource
from thinner.sources.options import DataOptions, flag

command_line: ContextVar[str] = ContextVar("command_line", default="")
"""What the user typed."""

_JSON = CommandOption(bool, "Print only JSON on standard output.", default=False, flags=("--json",))
_OPTION_IN_MESSAGE = re.compile(
    r"(?<![^\s(])(?P<name>[a-z_]+)(?:(?P<sign>=)(?:'(?P<text>[\w.-]+)')?|(?![^\s,.;:)]|\.\w))"
)


@dataclass(frozen=True)
class CommandOutput:
    """What a command prints: `data` with `--json`, and otherwise each item of `shown`."""

    data: Any
    shown: Sequence[Any]


def as_command(function: Callable[..., CommandOutput], *verbs: str) -> Callable[..., None]:
    """Wrap a function as a typer command.

    The command takes the function's `Annotated` parameters, and the options of the named verbs, which reach
    the function as keywords if they have a value. A parameter called `source` becomes MODEL and its options.
    """
    declared = inspect.signature(function).parameters
    own = {name: p for name, p in declared.items() if get_origin(p.annotation) is Annotated}
    options = {name: option for verb in verbs for name, option in options_of(verb).items() if name not in own}
    for_source = _source_parameters() if "source" in declared else []

    def arguments_from(typed: dict[str, Any]) -> dict[str, Any]:
        arguments = {name: typed[name] for name in own}
        if for_source:
            arguments["source"] = ModelSource.parse({p.name: typed[p.name] for p in for_source})
        for name, option in options.items():
            if typed[name] not in (None, []):
                arguments[name] = option.read(flag(name), typed[name]) if option.read else typed[name]
        return arguments

    @functools.wraps(function)
    def command(*, as_json: bool, **typed: Any) -> None:
        try:
            # Whatever a user's model or a library prints must not mix with the output.
            with redirect_stdout(sys.stderr), show_progress(), _showing_notes():
                output = function(**arguments_from(typed))
        except (ThinnerError, OSError) as error:
            message = _spell_as_flags(str(error), typed)
            print(f"Error: {message}", file=sys.stderr)
            _show(CommandOutput({"error": message}, ()), as_json)
            raise typer.Exit(1) from error
        _show(output, as_json)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own.values()]
    parameters += [option.parameter(name) for name, option in options.items()]
    parameters += [_JSON.parameter("as_json"), *for_source]
    parameters.sort(key=lambda p: p.default is not p.empty)  # the help lists the required ones first
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _source_parameters() -> list[inspect.Parameter]:
    """Describe MODEL, and an option for each other field of `ModelSource` and of `DataOptions`."""
    model, *others, _ = fields(ModelSource)
    argument = Annotated[str, typer.Argument(metavar="MODEL", help=get_args(model.type)[1])]
    parameters = [inspect.Parameter(model.name, inspect.Parameter.KEYWORD_ONLY, annotation=argument)]
    for item in others:
        kind, help = get_args(item.type)
        flags = ("--model",) if item.name == "architecture" else ()
        option = CommandOption(kind, help, panel="Model", default=item.default, flags=flags)
        parameters.append(option.parameter(item.name))
    for name, info in DataOptions.model_fields.items():  # which parses its own values from text
        parameters.append(CommandOption(str, info.description or "", panel="Data").parameter(name))
    return parameters


def _spell_as_flags(message: str, typed: dict[str, Any]) -> str:
    """Turn `max_drop=1` in a verb's message into `--max-drop 1`. The user's own words stay as they are."""
    words = " ".join(str(value) for value in typed.values())

    def spell(match: re.Match[str]) -> str:
        name = match["name"]
        is_option = name in typed and name != "model" and (match["sign"] or "_" in name)
        if not is_option or name + (match["sign"] or "") in words:
            return match[0]
        if match["text"]:
            return f"{flag(name)} {match['text']}"
        value_follows = match["sign"] and message[match.end() :][:1].isalnum()
        return f"{flag(name)} " if value_follows else flag(name)

    respelled = _OPTION_IN_MESSAGE.sub(spell, message)
    return respelled.replace("ask to overwrite it", "pass --overwrite") if "overwrite" in typed else respelled


def _is_main_process() -> bool:
    """Tell whether this process prints under `torchrun`. Asking `core.distributed` would import torch."""
    return os.environ.get("RANK", "0") == "0"


def _show(output: CommandOutput, as_json: bool) -> None:
    if not _is_main_process():
        return
    if as_json:
        print(json.dumps(output.data, indent=2))
        return
    console = Console(highlight=False)
    for item in output.shown:
        if isinstance(item, str):
            console.out(item)  # no markup and no wrapping, so that commands can be copied
        else:
            console.print(item)


@contextmanager
def _showing_notes() -> Iterator[None]:
    """Log to standard error what was chosen for the user, each note once."""
    logger, handler, seen = logging.getLogger("thinner"), logging.StreamHandler(), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    handler.addFilter(is_new)
    level = logger.level
    logger.setLevel(logging.INFO if _is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
