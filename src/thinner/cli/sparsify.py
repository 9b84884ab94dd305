"""`thinner sparsify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from thinner.cli.making import make
from thinner.cli.options import (
    EvalData,
    Ignore,
    Out,
    Outputs,
    Overwrite,
    Resume,
    Seed,
    Shape,
    read_names,
    read_shape,
)
from thinner.cli.running import Answer
from thinner.core.errors import BudgetError
from thinner.sources.opener import Opener


def sparsify(
    opener: Opener,
    data: Annotated[
        Path, Option(help="Samples to fit to; labels are optional. Of a folder, the train split.")
    ],
    sparsity: Annotated[float | None, Option(help="The share of the weights to make zero: 0.9.")] = None,
    pattern: Annotated[str | None, Option(help="2:4 keeps 2 of every 4 inputs; 4x1 keeps blocks.")] = None,
    out: Out = None,
    eval_data: EvalData = None,
    steps: Annotated[int, Option(help="Optimizer steps in all. Without any, one shot.")] = 0,
    method: Annotated[str | None, Option(help="An id of the kind sparsity, from `thinner methods`.")] = None,
    distribution: Annotated[str | None, Option(help="Across layers: uniform, erk, global or damage.")] = None,
    score: Annotated[str | None, Option(help="Rank weights by magnitude, random, snip, obd or obs.")] = None,
    learn_from: Annotated[str | None, Option(help="What the steps train on: original or labels.")] = None,
    ignore: Ignore = None,
    shape: Shape = None,
    samples: Annotated[int, Option(help="The most samples of --data to fit to.")] = 1024,
    outputs: Outputs = None,
    seed: Seed = 0,
    checkpoint: Resume = None,
    overwrite: Overwrite = False,
) -> Answer:
    """Make most of a model's weights zero, save it compactly, and report what that cost."""
    if sparsity is None and pattern is None:
        raise BudgetError("There is no sparsity. Pass --sparsity 0.9, or --pattern 2:4.")
    options = {
        "sparsity": sparsity,
        "pattern": pattern,
        "steps": steps,
        "method": method,
        "distribution": distribution,
        "score": score,
        "learn_from": learn_from,
        "ignore": ignore or (),
        "samples": samples,
        "outputs": read_names(outputs),
        "seed": seed,
        "checkpoint": checkpoint,
    }
    return make(
        "sparsify",
        opener,
        options,
        data=data,
        eval_data=eval_data,
        shape=read_shape(shape),
        out=out,
        overwrite=overwrite,
    )
