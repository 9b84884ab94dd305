"""`thinner make-elastic`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from thinner.cli.making import make
from thinner.cli.options import EvalData, Ignore, Out, Outputs, Overwrite, Resume, Seed, read_names
from thinner.cli.running import Answer
from thinner.core.errors import ThinnerError
from thinner.sources.opener import Opener
from thinner.sources.options import split_numbers


def make_elastic(
    opener: Opener,
    data: Annotated[Path, Option(help="Samples to train on. Of a folder, the train split.")],
    steps: Annotated[int, Option(help="Optimizer steps.")],
    widths: Annotated[str, Option(help="The shares of the channels to have ready.")] = "0.25,0.5,0.75,1",
    out: Out = None,
    eval_data: EvalData = None,
    method: Annotated[str, Option(help="us-net, slimmable, autoslim or ofa.")] = "us-net",
    ignore: Ignore = None,
    samples: Annotated[int, Option(help="The most samples of --data to draw for statistics.")] = 1024,
    outputs: Outputs = None,
    seed: Seed = 0,
    checkpoint: Resume = None,
    overwrite: Overwrite = False,
) -> Answer:
    """Let a model run at several widths on one set of weights, save it, and report on each width."""
    try:
        shares = tuple(map(float, split_numbers(widths)))
    except ValueError:
        raise ThinnerError(f"--widths {widths!r} is not a list of shares. Write it as 0.5,0.75,1.") from None
    options = {
        "steps": steps,
        "widths": shares,
        "method": method,
        "ignore": ignore or (),
        "samples": samples,
        "outputs": read_names(outputs),
        "seed": seed,
        "checkpoint": checkpoint,
    }
    return make(
        "make_elastic",
        opener,
        options,
        data=data,
        eval_data=eval_data,
        shape=[],
        out=out,
        overwrite=overwrite,
    )
