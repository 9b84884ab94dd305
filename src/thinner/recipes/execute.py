"""Do one step of a recipe: from its files to the verb's arguments, and from the verb's result to files."""

from dataclasses import replace
from typing import Any

from thinner.backends.measure import size_of
from thinner.core import distributed
from thinner.core.batches import as_example
from thinner.recipes.document import write_document
from thinner.recipes.journal import StepOutcome
from thinner.recipes.schema import VERBS, TomlTable
from thinner.recipes.step import RecipeStep
from thinner.report.result import Result
from thinner.sources.data import files_of, open_data, warn_of_overlap
from thinner.sources.example import example_from, make_example
from thinner.sources.export import export_source
from thinner.sources.loaded import LoadedModel
from thinner.sources.saved import as_served, save_result
from thinner.sources.splits import Purpose
from thinner.sources.tasks import labels_of, metric_for


def arguments_of(step: RecipeStep, loaded: LoadedModel) -> TomlTable:
    """Make the arguments that a recipe supplies to a verb, except a teacher. This tries the model on data."""
    arguments: TomlTable = {"model": loaded.model, "student": loaded.model}
    if step.data:
        purpose: Purpose = "fitting" if step.verb.makes_model else "inspection"
        arguments["data"] = open_data(step.data, loaded, purpose, seed=step.options.get("seed", 0))
    if step.eval_data:
        batches = open_data(step.eval_data, loaded, "evaluation")
        if step.data:
            warn_of_overlap(files_of(arguments["data"]), files_of(batches))
        arguments |= {"eval_data": batches, "metric": metric_for(loaded, batches, step.options.get("metric"))}
        arguments.setdefault("data", batches)
    example = step.verb.parameters.get("example")
    if example and (step.shape or example.default is example.empty):
        if step.data:
            arguments["example"] = example_from(arguments["data"], loaded, step.shape)
        else:
            arguments["example"] = make_example(loaded, step.shape)
    return arguments


def run_step(step: RecipeStep, command: str, overwrite: bool) -> StepOutcome:
    """Execute a step, and describe its outcome."""
    reports = execute(step, command, overwrite)
    data = [report.model_dump(mode="json") for report in reports]
    saved = [f"Saved in {folder}." for folder in step.targets if step.verb.makes_model]
    text = "\n".join([*map(str, reports), *saved])
    return StepOutcome(
        step=step.name, paths=step.targets, report=data if len(data) > 1 else data[0], text=text
    )


def execute(step: RecipeStep, command: str, overwrite: bool) -> list[Any]:
    """Open a step's model and data, call its verb, save what that returns, and return the reports.

    The model always comes from files, so that a resumed run goes on exactly as an uninterrupted one does.
    """
    loaded = step.source.open()
    arguments = arguments_of(step, loaded)
    if "metric" in step.options and step.eval_data:  # the one among the arguments has the tokenizer
        step = replace(step, options=step.options | {"metric": arguments["metric"]})
    if step.verb is VERBS["eval"]:
        return [_evaluate(step, loaded, arguments)]
    if step.verb is VERBS["export"]:
        return [_export(step, arguments, overwrite)]
    made = step.call(**arguments, teacher=step.teacher and step.teacher.open().model)
    reports: list[Any] = []
    for result, folder in zip(made if isinstance(made, list) else [made], step.targets, strict=True):
        if isinstance(result, Result):
            result.report.command = command or result.report.command
            reports.append(result.report)
        else:
            reports.append(size_of(result, as_example(result, arguments["example"])))
        save_result(result, loaded, folder, overwrite=overwrite, recipe=write_document(step.document, folder))
    return reports


def _evaluate(step: RecipeStep, loaded: LoadedModel, arguments: TomlTable) -> Any:
    data = arguments["data"]
    original = step.teacher.open().model if step.teacher and labels_of(data) is None else None
    served = as_served(step.source.model, loaded, data)
    return step.call(**arguments | {"model": served}, original=original)


def _export(step: RecipeStep, arguments: TomlTable, overwrite: bool) -> Any:
    exported = None
    if distributed.is_main():
        opened = arguments["model"], arguments["example"], arguments.get("data")
        options = step.options | {"overwrite": overwrite}
        exported = export_source(step.source.model, lambda: opened, step.targets[0], **options)
    return distributed.broadcast(exported)
