"""The command `thinner demo`, which goes from training a small model to scoring its compressed copy."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from thinner.cli.command import CommandOutput
from thinner.cli.commands import evaluate
from thinner.cli.options import OUT_FLAGS
from thinner.cli.results import eval_command, make_result, unused_folder
from thinner.core.errors import OutputExistsError
from thinner.sources.model_source import ModelSource

log = logging.getLogger(__name__)

_SHAPE = (64, 1, 8, 8)


def demo(
    out: Annotated[Path | None, Option(*OUT_FLAGS, help="The folder to write (a new thinner-demo).")] = None,
) -> CommandOutput:
    """Train a small network on digits, speed it up, save it and load it again. Needs no download."""
    from thinner.cli.demo_files import one_thread, write_demo

    folder = out or unused_folder("thinner-demo")
    if folder.exists() and any(folder.iterdir()):
        raise OutputExistsError(f"{folder} is not empty. Name a new folder with --out.")
    small, shape = folder / "small", ",".join(map(str, _SHAPE))
    with one_thread():
        log.info(f"Training a small residual network on scikit-learn's digits, in {folder}")
        spec, weights, train, test = write_demo(folder)
        log.info(f"Making it as fast as its answers allow, on a batch of the shape {shape}")
        source = ModelSource(spec, weights)
        made = make_result("compress", source, small, data=train, eval_data=test, shape=_SHAPE, threads=1)
        reloaded = evaluate(ModelSource(str(small), architecture=spec), test)
    further = ["thinner", "compress", spec, "--weights", weights, "--data", train, "--eval-data", test]
    further += ["--shape", shape, "--threads", "1", "--speedup", "2,6"]
    commands = [eval_command(small, spec, test), shlex.join(map(str, further))]
    return CommandOutput(
        made.data | {"reloaded": reloaded.data, "next": commands},
        [
            made.shown[0],
            f"\nSaved in {small} and loaded again: {reloaded.shown[0]}",
            f"Open {small / 'report.html'} for the full report.",
            *made.shown[2:],
            f"\nScore it yourself:\n  {commands[0]}\nThen try other speeds:\n  {commands[1]}",
        ],
    )
