"""`thinner demo`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from thinner.cli.compress import compress
from thinner.cli.evaluate import evaluate
from thinner.cli.making import eval_command, unused_folder
from thinner.cli.running import Answer
from thinner.core.errors import OutputExistsError
from thinner.sources.opener import Opener

log = logging.getLogger(__name__)

_SPEEDUP, _SHAPE = 4, "64,1,8,8"


def demo(
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The folder to write (a new thinner-demo).")
    ] = None,
) -> Answer:
    """Train a small network on digits, speed it up, save it and load it again. Needs no download."""
    from thinner.cli.demo_files import one_thread, write_demo

    folder = out or unused_folder("thinner-demo")
    if folder.exists() and any(folder.iterdir()):
        raise OutputExistsError(f"{folder} is not empty. Name a new folder with --out.")
    small = folder / "small"
    with one_thread():
        log.info(f"Training a small residual network on scikit-learn's digits, in {folder}")
        spec, weights, train, test = write_demo(folder)
        log.info(f"Making it {_SPEEDUP} times as fast on a batch of the shape {_SHAPE}")
        made = compress(
            Opener(spec, weights),
            train,
            small,
            eval_data=test,
            speedup=str(_SPEEDUP),
            shape=_SHAPE,
            threads=1,
        )
        reloaded = evaluate(Opener(str(small), architecture=spec), test)
    further = ["thinner", "compress", spec, "--weights", weights, "--data", train, "--eval-data", test]
    further += ["--shape", _SHAPE, "--threads", "1", "--speedup", f"{_SPEEDUP / 2:g},{_SPEEDUP * 1.5:g}"]
    commands = [eval_command(small, spec, test), shlex.join(map(str, further))]
    return Answer(
        made.data | {"reloaded": reloaded.data, "next": commands},
        [
            made.shown[0],
            f"\nSaved in {small} and loaded again: {reloaded.shown[0]}",
            f"Open {small / 'report.html'} for the full report.",
            f"\nScore it yourself:\n  {commands[0]}\nThen try other speeds:\n  {commands[1]}",
        ],
    )
