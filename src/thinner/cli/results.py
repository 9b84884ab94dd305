"""The commands that make new models and save them. Most run their verb as a recipe of one step."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import thinner
from thinner.cli.command import CommandOutput, command_line
from thinner.cli.options import OUT_FLAGS
from thinner.core.errors import BudgetError
from thinner.sources.model_source import ModelSource

RESULT_VERBS = {
    "compress": "Make a model faster, save it in a folder that serves it, and report what that cost.\n\n"
    "With no budget, the result is the fastest file that loses at most one point. Several values of a "
    "budget, as in --speedup 1.5,2,3, give a result for each.",
    "sparsify": "Make most of a model's weights zero, save it compactly, and report what that cost.\n\n"
    "--method takes an id of the kind sparsity. Without --steps, the weights are pruned in one shot.",
    "make_adaptive": "Let a model skip work on easy inputs, save it, and report what that cost and gained."
    "\n\nGive one budget, which holds in the mean over inputs. --method takes an id of the kind dynamic.",
    "make_elastic": "Let a model run at several widths on one set of weights, save it, and report on each "
    "width.\n\n--method takes us-net, slimmable, autoslim or ofa.",
}
"""The verbs that `make_result` runs, each with the help of its command."""


def make_result(
    verb: str,
    source: ModelSource,
    out: Annotated[Path | None, Option(*OUT_FLAGS, help="The folder to write (a new thinner-out).")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the result in --out.")] = False,
    *,
    data: Path | None = None,
    eval_data: Path | None = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Check the options, call the verb, and save each result with the recipe that repeats it."""
    if verb == "sparsify" and "sparsity" not in options and "pattern" not in options:
        raise BudgetError("There is no sparsity. Pass --sparsity 0.9, or --pattern 2:4.")

    from thinner.backends.resolve import weights_backend
    from thinner.graph.saving import store
    from thinner.graph.saving.manifest import PAGE, PROGRAM, is_saved, read_manifest
    from thinner.recipes.document import one_step
    from thinner.recipes.step import RecipeStep, execute
    from thinner.report.serving import usage_of
    from thinner.sources.files import find_files

    step = RecipeStep(
        f"1-{verb}",
        one_step(source, verb, {"data": data, "eval_data": eval_data, "shape": shape or None} | options),
        options,
        source,
        out or unused_folder("thinner-out"),
        data=find_files(data, "fitting") if data else None,
        eval_data=find_files(eval_data, "evaluation") if eval_data else None,
        shape=shape,
    )
    for folder in step.targets:
        store.check_destination(folder, overwrite, step.names)
    step.check_options()
    reports, shown = [], []
    for report, folder in zip(execute(step, command_line.get(), overwrite), step.targets, strict=True):
        saved = (read_manifest(folder).source or {}).get("model", "")
        spec = source.architecture or (saved if is_saved(source.model) else source.model)
        labelled = report.metric and not report.metric.after.is_agreement
        scoring = eval_command(folder, spec, eval_data or "DATA", None if labelled else source)
        reports.append(report.to_dict() | {"folder": str(folder)})
        shown += [report, f"\nSaved in {folder}, with {PAGE}. To score it:\n  {scoring}"]
        if backend := weights_backend(options.get("runtime"), 1):
            shown.append(f"To run it:\n  {shlex.join([*backend.command, str(folder / backend.file_name)])}")
        elif PROGRAM in read_manifest(folder).digests:
            program = shlex.join(["python", str(folder / PROGRAM)])
            shown.append(f"To run it, with no need of thinner:\n  {program} {usage_of(folder)}")
    return CommandOutput(reports if len(reports) > 1 else reports[0], shown)


def unused_folder(stem: str) -> Path:
    """Return `stem` or, if that exists, the first free one of `stem-2`, `stem-3` and so on."""
    path, number = Path(stem), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def eval_command(folder: Path, spec: str, data: Path | str, original: ModelSource | None = None) -> str:
    """Write the command that scores a result made from the model `spec`, or compares it with `original`."""
    from thinner.sources.saved import needs_architecture

    words = ["thinner", "eval", str(folder)]
    if spec and needs_architecture(spec):
        words += ["--model", spec]
    words += ["--data", str(data)]
    if original:
        words += ["--original", original.model]
    if original and original.weights:
        words += ["--original-weights", str(original.weights)]
    return shlex.join(words)


def run(
    recipe: Annotated[Path, Argument(metavar="RECIPE", help="A TOML file, or a saved result to make again.")],
    out: Annotated[Path | None, Option(*OUT_FLAGS, help="The folder to write, if not the recipe's.")] = None,
    check: Annotated[bool, Option("--check", help="Check the recipe and its files, and do no step.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace results whose options or files have changed.")
    ] = False,
) -> CommandOutput:
    """Do the steps of a recipe, or those that an earlier run left undone."""
    outcomes = thinner.run(recipe, out=out, overwrite=overwrite, check=check)
    shown = [f"{recipe} is ready to run."] if check else [f"{outcome}\n" for outcome in outcomes]
    return CommandOutput([outcome.to_dict() for outcome in outcomes], shown)


def search(
    source: ModelSource,
    out: Annotated[Path, Option(*OUT_FLAGS, help="A new folder, or that of a search to resume.")],
    data: Path,
    eval_data: Path,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Search for architectures, and save the Pareto front of metric, size and measured time.

    Give --trials, --minutes or both. --method takes lemonade, or neuro-cell, which only grows.
    """
    if "trials" not in options and "minutes" not in options:  # said before the model is loaded
        raise BudgetError("A search needs a limit. Pass --trials 40, --minutes 30, or both.")

    from thinner.graph.saving.manifest import PAGE
    from thinner.sources.data import open_data, warn_of_overlap
    from thinner.sources.example import example_from
    from thinner.sources.files import find_files
    from thinner.sources.saved import save_result
    from thinner.sources.tasks import labels_of, metric_for

    fitting, scoring = find_files(data, "fitting"), find_files(eval_data, "evaluation")
    loaded = source.open()
    batches = open_data(fitting, loaded, "fitting", seed=options["seed"])
    scored = open_data(scoring, loaded, "evaluation")
    warn_of_overlap(batches, scored)
    by_damage = not loaded.options.metric and labels_of(scored) is None
    front = thinner.search_front(
        loaded.model,
        batches,
        out,
        eval_data=scored,
        metric=None if by_damage else metric_for(loaded, scored),
        example=example_from(batches, loaded, shape) if shape else None,
        save=lambda model, folder: save_result(model, loaded, folder, overwrite=True),
        **options,
    )
    command = eval_command(front.journal.path(front.trials[-1].number), loaded.spec, "DATA")
    shown = [front.report, f"\nThe plots are in {out / PAGE}. To score a model:\n  {command}"]
    return CommandOutput(front.report.to_dict(), shown)
