"""`thinner compress`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinner.cli.making import make
from thinner.cli.options import (
    EvalData,
    Ignore,
    Out,
    Outputs,
    Overwrite,
    Precision,
    Runtime,
    Seed,
    Shape,
    Threads,
    read_names,
    read_shape,
)
from thinner.cli.running import Answer
from thinner.core.errors import BudgetError
from thinner.sources.opener import Opener
from thinner.sources.options import split_numbers


def _budget(help: str) -> Any:
    return Option(help=help, rich_help_panel="Budget", metavar="NUMBERS")


def compress(
    opener: Opener,
    data: Annotated[
        Path, Option(help="Samples to fit to; labels are optional. Of a folder, the train split.")
    ],
    out: Out = None,
    eval_data: EvalData = None,
    speedup: Annotated[str | None, _budget("How many times as fast to be: 2. Several give a curve.")] = None,
    macs: Annotated[str | None, _budget("The share of the multiply-accumulates to keep: 0.5.")] = None,
    params: Annotated[str | None, _budget("The share of the parameters to keep.")] = None,
    energy: Annotated[str | None, _budget("The share of the energy to keep, by an analytic model.")] = None,
    max_drop: Annotated[str | None, _budget("The most that the metric on --eval-data may worsen.")] = None,
    runtime: Runtime = None,
    precision: Precision = None,
    threads: Threads = None,
    shape: Shape = None,
    workload: Annotated[str | None, Option(help="generate: time 32 new tokens, not one pass.")] = None,
    portable: Annotated[bool, Option("--portable", help="Make a result that loads without thinner.")] = False,
    steps: Annotated[int, Option(help="Optimizer steps in all, of the method and of recovery.")] = 0,
    train_on: Annotated[str | None, Option(help="A device to recover on, such as cuda.")] = None,
    method: Annotated[str | None, Option(help="An id from `thinner methods`.")] = None,
    using: Annotated[
        list[str] | None, Option(help="Only these ways to shrink: channels, rank, blocks.")
    ] = None,
    ignore: Ignore = None,
    refit: Annotated[bool, Option(help="Let the remaining weights make up for what goes.")] = True,
    round_to: Annotated[int | None, Option(help="Keep widths at multiples of this (up to 16).")] = None,
    samples: Annotated[int, Option(help="The most samples of --data to fit to.")] = 1024,
    outputs: Outputs = None,
    seed: Seed = 0,
    checkpoint: Annotated[Path | None, Option(help="A file from which interrupted recovery resumes.")] = None,
    overwrite: Overwrite = False,
) -> Answer:
    """Shrink a model to a budget, save it, and report what that cost and gained."""
    given = {"speedup": speedup, "macs": macs, "params": params, "energy": energy, "max_drop": max_drop}
    budgets: dict[str, Any] = {name: _numbers(name, text) for name, text in given.items() if text is not None}
    if not budgets:
        raise BudgetError(
            "There is no budget. Pass --speedup 2, --macs 0.5, --params 0.5, --energy 0.5 "
            "or --max-drop 1 with --eval-data."
        )
    options: dict[str, Any] = {
        **budgets,
        "runtime": runtime,
        "precision": precision,
        "threads": threads,
        "workload": workload,
        "portable": portable,
        "steps": steps,
        "train_on": train_on,
        "method": method,
        "using": read_names(using),
        "ignore": ignore or (),
        "refit": refit,
        "round_to": round_to,
        "samples": samples,
        "outputs": read_names(outputs),
        "seed": seed,
        "checkpoint": checkpoint,
    }
    sizes = read_shape(shape)
    return make(
        "compress", opener, options, data=data, eval_data=eval_data, shape=sizes, out=out, overwrite=overwrite
    )


def _numbers(name: str, text: str) -> float | list[float]:
    """Read `2`, `2x` and `1.5,2,3`."""
    try:
        values = list(
            dict.fromkeys(float(word.lower().removesuffix("x")) for word in split_numbers(text) or [""])
        )
    except ValueError as error:
        raise BudgetError(
            f"--{name.replace('_', '-')} takes numbers, such as 0.5 or 1.5,2; got {text!r}."
        ) from error
    return values if values[1:] else values[0]
