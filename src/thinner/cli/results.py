"""The commands that make a new model and save it. Each runs its verb as a recipe of one step."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinner.cli.command import CommandOutput, command_line
from thinner.cli.options import OUT_FLAGS
from thinner.core.errors import BudgetError
from thinner.sources.model_source import ModelSource

Out = Annotated[Path | None, Option(*OUT_FLAGS, help="The folder to write (a new thinner-out).")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the result in --out.")]


def compress(
    source: ModelSource, out: Out = None, overwrite: Overwrite = False, **options: Any
) -> CommandOutput:
    """Prune, factorize and quantize a model to a budget, save it, and report what that cost and gained.

    Give one budget. Several values of it, as in --speedup 1.5,2,3, give a result for each.
    """
    return _make_result("compress", source, out, overwrite, **options)


def sparsify(
    source: ModelSource, out: Out = None, overwrite: Overwrite = False, **options: Any
) -> CommandOutput:
    """Make most of a model's weights zero, save it compactly, and report what that cost.

    --method takes an id of the kind sparsity. Without --steps, the weights are pruned in one shot.
    """
    if "sparsity" not in options and "pattern" not in options:
        raise BudgetError("There is no sparsity. Pass --sparsity 0.9, or --pattern 2:4.")
    return _make_result("sparsify", source, out, overwrite, **options)


def make_adaptive(
    source: ModelSource, out: Out = None, overwrite: Overwrite = False, **options: Any
) -> CommandOutput:
    """Let a model skip work on easy inputs, save it, and report what that cost and gained.

    Give one budget, which holds in the mean over inputs. --method takes an id of the kind dynamic.
    """
    return _make_result("make_adaptive", source, out, overwrite, **options)


def make_elastic(
    source: ModelSource, out: Out = None, overwrite: Overwrite = False, **options: Any
) -> CommandOutput:
    """Let a model run at several widths on one set of weights, save it, and report on each width.

    --method takes us-net, slimmable, autoslim or ofa.
    """
    return _make_result("make_elastic", source, out, overwrite, **options)


def _make_result(
    verb: str,
    source: ModelSource,
    out: Path | None,
    overwrite: bool,
    *,
    data: Path,
    eval_data: Path | None = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Check the options, call the verb, and save each result with the recipe that repeats it."""
    from thinner.graph.saving import store
    from thinner.graph.saving.manifest import PAGE, is_saved, read_manifest
    from thinner.recipes.document import one_step
    from thinner.recipes.execute import execute
    from thinner.recipes.step import RecipeStep
    from thinner.sources.files import find_files

    step = RecipeStep(
        f"1-{verb}",
        one_step(source, verb, {"data": data, "eval_data": eval_data, "shape": shape or None} | options),
        options,
        source,
        out or unused_folder("thinner-out"),
        data=find_files(data, "fitting"),
        eval_data=find_files(eval_data, "evaluation") if eval_data else None,
        shape=shape,
    )
    for folder in step.targets:
        store.check_destination(folder, overwrite)
    step.check_options()
    reports, shown = [], []
    for report, folder in zip(execute(step, command_line.get(), overwrite), step.targets, strict=True):
        saved = (read_manifest(folder).source or {}).get("model", "")
        spec = source.architecture or (saved if is_saved(source.model) else source.model)
        labelled = report.metric and not report.metric.after.is_agreement
        scoring = eval_command(folder, spec, eval_data or "DATA", None if labelled else source)
        reports.append(report.to_dict() | {"folder": str(folder)})
        shown += [report, f"\nSaved in {folder}, with {PAGE}. To score it:\n  {scoring}"]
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
