"""Doing one step: from its files to the verb's arguments, and from what that returns to files."""

from dataclasses import dataclass, replace
from typing import Any

from thinner.backends.export.verb import export
from thinner.backends.measure import size_of
from thinner.calibration.metrics import evaluate
from thinner.core import distributed
from thinner.core.batches import as_example
from thinner.recipes.document import write_document
from thinner.recipes.journal import Outcome
from thinner.recipes.keys import Table
from thinner.recipes.step import Step
from thinner.report.result import Result
from thinner.sources.data import files_of, open_data, warn_of_overlap
from thinner.sources.example import example_from, make_example
from thinner.sources.export import export_named
from thinner.sources.loaded import Loaded
from thinner.sources.saved import as_served, save_result
from thinner.sources.splits import Use
from thinner.sources.tasks import labels_of, metric_for


def arguments_of(step: Step, loaded: Loaded) -> Table:
    """What the recipe supplies to a verb, but for a teacher. The model is tried on the data here."""
    arguments: Table = {"model": loaded.model, "student": loaded.model}
    if step.data:
        use: Use = "fitting" if step.verb.makes_model else "inspection"
        arguments["data"] = open_data(step.data, loaded, use, seed=step.options.get("seed", 0))
    if step.eval_data:
        batches = open_data(step.eval_data, loaded, "evaluation")
        if step.data:
            warn_of_overlap(files_of(arguments["data"]), files_of(batches))
        arguments |= {"eval_data": batches, "metric": metric_for(loaded, batches, step.options.get("metric"))}
        arguments.setdefault("data", batches)
    example = step.verb.parameters.get("example")
    if example and (step.shape or example.default is example.empty):
        arguments["example"] = (
            example_from(arguments["data"], loaded, step.shape)
            if step.data
            else make_example(loaded, step.shape)
        )
    return arguments


def perform(step: Step, command: str, overwrite: bool) -> Outcome:
    """Do a step, and describe what it gave."""
    reports = reports_of(step, command, overwrite)
    data = [report.model_dump(mode="json") for report in reports]
    saved = [f"Saved in {folder}." for folder in step.targets if step.verb.makes_model]
    text = "\n".join([*map(str, reports), *saved])
    return Outcome(step=step.name, paths=step.targets, report=data if data[1:] else data[0], text=text)


def reports_of(step: Step, command: str, overwrite: bool) -> list[Any]:
    """Load the step's model from its files, so that a resumed run goes on exactly as a whole one does."""
    loaded = step.opener.open()
    arguments = arguments_of(step, loaded)
    if "metric" in step.options and step.eval_data:  # among the arguments, it has been given the tokenizer
        step = replace(step, options=step.options | {"metric": arguments["metric"]})
    work = _Work(step, loaded, arguments, command, overwrite)
    return {evaluate: work.evaluate, export: work.export}.get(step.verb.function, work.make)()


@dataclass(frozen=True)
class _Work:
    """A step that is ready to run. Each way to run one gives its reports."""

    step: Step
    loaded: Loaded
    arguments: Table
    command: str
    overwrite: bool

    def make(self) -> list[Any]:
        step, reports = self.step, list[Any]()
        made = step.call(**self.arguments, teacher=step.teacher and step.teacher.open().model)
        for result, folder in zip(made if isinstance(made, list) else [made], step.targets, strict=True):
            if isinstance(result, Result):
                result.report.command = self.command or result.report.command
                reports.append(result.report)
            else:
                reports.append(size_of(result, as_example(result, self.arguments["example"])))
            recipe = write_document(step.document, folder)
            save_result(result, self.loaded, folder, overwrite=self.overwrite, recipe=recipe)
        return reports

    def evaluate(self) -> list[Any]:
        step, data = self.step, self.arguments["data"]
        original = step.teacher.open().model if step.teacher and labels_of(data) is None else None
        served = as_served(step.opener.model, self.loaded, data)
        return [step.call(**self.arguments | {"model": served}, original=original)]

    def export(self) -> list[Any]:
        step, exported = self.step, None
        given = tuple(self.arguments[name] for name in ("model", "example", "data") if name in self.arguments)
        if distributed.is_main():
            options = step.options | {"overwrite": self.overwrite}
            exported = export_named(step.opener.model, lambda: given, step.targets[0], **options)
        return [distributed.broadcast(exported)]
