"""The commands that describe, score, explain, export or time a model, and the list of methods."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

import thinner
from thinner import registry
from thinner.cli.command import CommandOutput
from thinner.cli.options import OUT_FLAGS
from thinner.core.errors import DataError
from thinner.core.files import check_free
from thinner.sources.model_source import ModelSource

log = logging.getLogger(__name__)

_METHODS = "fgvis, minimal-image, empirical-rf or netdissect (all). May be repeated."
_UNITS = "A unit whose field to measure (the 3 strongest). May be repeated."


def inspect(
    source: ModelSource,
    data: Annotated[Path | None, Option(help="Data to take one sample from.")] = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Show a model's size, where its time goes, what speed is within reach, and what can be pruned."""
    from thinner.compression.outlook import outlook_for
    from thinner.sources.example import example_and_data
    from thinner.sources.saved import has_artifact

    loaded = source.open()
    example, _ = example_and_data(loaded, data, shape)
    if has_artifact(source.model):
        log.info("But these figures are the float model's. Those of the file are in the saved report.")
    timing = {name: options.pop(name, None) for name in ("runtime", "threads")}
    measurement = thinner.measure(loaded.model, example, **timing)
    analysis = thinner.analyze(loaded.model, example, **options)
    outlook = outlook_for(loaded.model, example, timing["threads"])
    fields = analysis.to_dict() | outlook.to_dict() | {"measurement": measurement.to_dict()}
    return CommandOutput(fields, [measurement, outlook, analysis])


def evaluate(
    source: ModelSource,
    data: Annotated[Path, Option("--data", "--eval-data", help="Data to score on; a folder's test split.")],
    original: Annotated[
        str | None, Option(help="For data without labels: the MODEL whose predictions stand in for them.")
    ] = None,
    original_weights: Annotated[Path | None, Option(help="The checkpoint of --original.")] = None,
) -> CommandOutput:
    """Score a model or a saved result against labels, or by its agreement with the original."""
    from thinner.graph.saving.manifest import is_saved
    from thinner.sources.data import open_data
    from thinner.sources.files import find_files
    from thinner.sources.saved import as_served
    from thinner.sources.tasks import labels_of, metric_for

    files = find_files(data, "evaluation")
    loaded = source.open()
    batches = open_data(files, loaded, "evaluation")
    metric, reference = metric_for(loaded, batches), None
    if labels_of(batches) is None and metric != "perplexity":
        if not original:
            raise DataError(
                f"{files.root} has no labels to score against. Add them, name their column with "
                "--label-column, or pass the --original model to score the agreement with it."
            )
        architecture = source.architecture if is_saved(original) else None
        other = replace(source, model=original, weights=original_weights, architecture=architecture)
        reference = replace(other, options=loaded.options).open().model
    score = thinner.evaluate(as_served(source.model, loaded, batches), batches, metric, original=reference)
    return CommandOutput(score.model_dump(mode="json"), [str(score)])


def explain(
    source: ModelSource,
    data: Annotated[Path, Option("--data", "--eval-data", help="Images. Of a folder, the test split.")],
    out: Annotated[Path, Option(*OUT_FLAGS, help="The page to write.")] = Path("explanation.html"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the page.")] = False,
    compressed: Annotated[str | None, Option(help="A result made from MODEL, to show what changed.")] = None,
    method: Annotated[list[str] | None, Option(help=_METHODS)] = None,
    unit: Annotated[list[int] | None, Option(help=_UNITS)] = None,
    **options: Any,
) -> CommandOutput:
    """Write a page that shows what an image classifier looks at, and what compression changed."""
    from thinner.graph.saving.manifest import is_saved
    from thinner.sources.data import files_of, open_data
    from thinner.sources.files import find_files
    from thinner.sources.images import image_batcher
    from thinner.sources.saved import has_artifact

    check_free(out, overwrite)
    files = find_files(data, "evaluation")
    loaded = source.open()
    if compressed:
        original = source.architecture if is_saved(source.model) else source.model
        architecture = original if is_saved(compressed) else None
        other = replace(source, model=compressed, weights=None, architecture=architecture)
        options["compressed"] = replace(other, options=loaded.options).open().model
    if has_artifact(source.model) or (compressed and has_artifact(compressed)):
        log.warning("But that file has no gradients, so this page is about the float model.")
    if "concepts" in options:
        to_batch = image_batcher(loaded)
        options["transform"] = lambda image: to_batch([image]).tensors[0][0]
    if unit:
        options["units"] = unit
    loader = open_data(files, loaded, "evaluation")
    numbers: Any = loader.dataset
    files = files_of(loader)
    paths = [*(files.in_classes or files.paths)] if files.kind == "images" else []
    explanation = thinner.explain(
        loaded.model,
        loader,
        methods=method or None,
        classes=loaded.options.classes or [name.partition(",")[0] for name in loaded.classes],
        titles=[os.path.relpath(paths[n], files.root.parent) if paths else f"Image {n}" for n in numbers],
        **options,
    )
    explanation.save(out, overwrite=overwrite)
    return CommandOutput(explanation.to_dict() | {"file": str(out)}, [explanation, f"Wrote {out}."])


def export(
    source: ModelSource,
    out: Annotated[Path, Option(*OUT_FLAGS, help="The file to write: NAME.onnx, NAME.xml or NAME.pt2.")],
    data: Annotated[Path | None, Option(help="Data to take the example from, and to check on.")] = None,
    in_float: Annotated[
        bool, Option("--float", help="Of a quantized result, export the float model and not its own file.")
    ] = False,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Write a model or a saved result as ONNX, OpenVINO's .xml or .pt2, and check the file against it."""
    from thinner.sources.example import example_and_data
    from thinner.sources.saved import export_source

    def open_model() -> tuple[Any, Any, Any]:
        loaded = source.open()
        return loaded.model, *example_and_data(loaded, data, shape)

    exported = export_source(source.model, open_model, out, in_float, **options)
    return CommandOutput(exported.to_dict(), [exported])


def profile(
    source: ModelSource,
    out: Annotated[Path, Option(*OUT_FLAGS, help="The file to write: NAME.json.")],
    data: Annotated[Path | None, Option(help="Data to take one sample from.")] = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Time a model's layers on the machine that will serve it, for `compress --runtime FILE` on another."""
    from thinner.sources.example import example_and_data

    loaded = source.open()
    example, _ = example_and_data(loaded, data, shape)
    table = thinner.profile(loaded.model, example, out, **options)
    summary = f"Wrote {out}: {len(table.kernels):,} times in {table.runtime} on {table.machine}."
    return CommandOutput(table.model_dump(mode="json", exclude={"kernels"}) | {"file": str(out)}, [summary])


def methods(
    id: Annotated[str | None, Argument(metavar="[ID]", help="A method's id.")] = None,
) -> CommandOutput:
    """List the methods, or describe one."""
    if id:
        method = registry.lookup(id)
        needs = ", ".join(method.needs) or "nothing but the model"
        heading = f"{method.id} ({method.kind})\n{method.paper}\nNeeds: {needs}\n"
        return CommandOutput(
            _describe(method) | {"description": method.description}, [heading, method.description]
        )
    table = Table(Column("id", no_wrap=True), Column("kind", no_wrap=True), "what it does", box=None)
    for method in registry.methods():
        table.add_row(*map(Text, (method.id, method.kind, method.summary)))
    return CommandOutput([_describe(method) for method in registry.methods()], [table])


def _describe(method: registry.Method) -> dict[str, Any]:
    return {name: getattr(method, name) for name in ("id", "kind", "summary", "needs", "paper")}
