"""The `thinner` command line. Commands import torch only once they run, so that `--help` is quick."""

import atexit
import gc
import io
import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import typer

from thinner.cli import commands, demo, results
from thinner.cli.command import as_command, command_line

app = typer.Typer(
    help="Make a trained PyTorch model smaller and faster. Start with `thinner demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
# Each command's function, then the verbs whose options it takes.
app.command("demo")(as_command(demo.demo))
app.command("inspect")(as_command(commands.inspect, "measure", "analyze"))
for verb, text in results.RESULT_VERBS.items():
    app.command(verb.replace("_", "-"), help=text)(as_command(partial(results.make_result, verb), verb))
app.command("eval")(as_command(commands.evaluate))
app.command("explain")(as_command(commands.explain, "explain"))
app.command("export")(as_command(commands.export, "export"))
app.command("run")(as_command(results.run))
app.command("profile")(as_command(commands.profile, "profile"))
app.command("search")(as_command(results.search, "search_front"))
app.command("methods")(as_command(commands.methods))

_TAKES_NUMBERS = re.compile("--(mean|std|size|shape|widths|speedup|macs|params|energy|max[-_]drop)")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's own, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal must not cost the report
    if arguments is None:  # the process is ours, so we may tune its garbage collector
        freeze_imported_objects()
    words = _join_numbers(sys.argv[1:] if arguments is None else arguments)
    command_line.set(shlex.join(["thinner", *words]))
    app(words, prog_name="thinner")


def freeze_imported_objects() -> None:
    """Keep the garbage collector from examining again any object that outlives an import.

    torch and transformers define about a million, and walking them takes a third of a short command's time.
    """
    known_modules = 0

    def freeze(phase: str, info: dict[str, Any]) -> None:
        nonlocal known_modules
        if phase == "stop" and len(sys.modules) > known_modules:
            known_modules = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze)
    atexit.register(gc.freeze)


def _join_numbers(words: Sequence[str]) -> list[str]:
    """Read `--shape 3 32 32` as `--shape 3,32,32`."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and _TAKES_NUMBERS.fullmatch(joined[-2]) and re.fullmatch(r"-?[\d.]+,?", word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined
