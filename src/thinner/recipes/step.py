"""One step of a recipe: the checks on it that need no model, and the way from its files to its results."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import nn

from thinner.backends.measure import size_of
from thinner.backends.resolve import read_target, weights_backend
from thinner.compression.budget import Budget, is_several
from thinner.core import distributed
from thinner.core.batches import as_example
from thinner.core.errors import BudgetError, ThinnerError
from thinner.graph.saving.manifest import CARD, LABELS, PAGE, PREPROCESSING, PROGRAM, RECIPE, REPORT
from thinner.recipes.document import write_document
from thinner.recipes.schema import BUDGETS, VERBS, TomlTable, Verb
from thinner.report.result import Result
from thinner.sources.data import open_data, warn_of_overlap
from thinner.sources.example import example_from
from thinner.sources.files import DataFiles, Purpose
from thinner.sources.loaded import LoadedModel
from thinner.sources.model_source import ModelSource
from thinner.sources.saved import as_served, export_source, save_result
from thinner.sources.tasks import labels_of, metric_for

MAX_BUDGETS = 100


@dataclass(frozen=True)
class RecipeStep:
    """A call of a verb, with its options and the files that it reads and writes."""

    name: str
    """Its number and verb, such as "2-distill"."""
    document: TomlTable
    """The recipe that repeats this step: the steps that made its model, and then the step itself."""
    options: TomlTable
    source: ModelSource
    """The model that the step works on."""
    out: Path | None = None
    teacher: ModelSource | None = None
    """The model that the step learns from or, for lack of labels, is scored against."""
    data: DataFiles | None = None
    eval_data: DataFiles | None = None
    shape: Sequence[int] = ()

    @property
    def verb(self) -> Verb:
        """The verb that the step calls."""
        return VERBS[self.name.partition("-")[2]]

    @property
    def targets(self) -> list[Path]:
        """The folders or the file that the step writes."""
        return result_folders(self.out, self.options) if self.out else []

    @property
    def names(self) -> list[str]:
        """Those of the files in a result's folder whose names a user's own might have."""
        is_open = self.options.keys().isdisjoint(BUDGETS)
        serves = self.verb is VERBS["compress"] and (
            is_open or self.options.keys() & {"runtime", "precision"}
        )
        return [REPORT, PAGE, RECIPE, *([PROGRAM, CARD, PREPROCESSING, LABELS] if serves else [])]

    @property
    def packs_weights(self) -> bool:
        """Whether the step packs a language model's weights, which then stay in the type of their files."""
        return self.verb is VERBS["compress"] and bool(weights_backend(self.options.get("runtime"), 1))

    def call(self, **supplied: Any) -> Any:
        """Call the verb with the step's options, and with as much of `supplied` as it takes."""
        taken = {name: value for name, value in supplied.items() if name in self.verb.parameters}
        return self.verb.function(**taken | self.options)

    def check_options(self) -> None:
        """Let the verb check its options, by calling it on a model that stops it when first touched."""
        model: nn.Module = _UntouchableModel.__new__(_UntouchableModel)
        with TemporaryDirectory() as scratch, suppress(_ModelTouched):
            self.call(
                **dict.fromkeys(("model", "teacher", "student"), model),
                data=[] if self.data or (self.eval_data and self.verb is not VERBS["compress"]) else None,
                eval_data=[] if self.eval_data else None,
                example=None,
                path=Path(scratch, self.out.name if self.out else ""),
            )

    def check_follows(self, earlier: "RecipeStep") -> None:
        """Refuse this step if it cannot work on the model that the `earlier` step makes."""
        if len(earlier.targets) > 1:
            raise ThinnerError(
                f"{earlier.name} makes several models. Give it one budget, or make it the last."
            )
        branches = earlier.verb is VERBS["make_adaptive"] and earlier.options.get("method") != "se"
        if branches and self.source.model == str(earlier.out) and self.verb is not VERBS["eval"]:
            raise ThinnerError(f"{earlier.name} makes a model that branches, which only eval may follow.")
        elastic, extracts = earlier.verb is VERBS["make_elastic"], self.verb is VERBS["extract"]
        if extracts and not elastic:
            raise ThinnerError(
                f"{earlier.name} makes no elastic model. Put make_elastic just before this step."
            )
        if elastic and self.source.model == str(earlier.out) and not (extracts or self.verb is VERBS["eval"]):
            raise ThinnerError(
                f"{earlier.name} makes an elastic model, which only eval or extract may follow."
            )
        if earlier.packs_weights:
            if self.verb is not VERBS["eval"]:
                raise ThinnerError(
                    f"{earlier.name} writes the served file itself, so only eval may follow it."
                )
            return
        is_open = earlier.verb is VERBS["compress"] and earlier.options.keys().isdisjoint(BUDGETS)
        if is_open and self.verb.makes_model:
            raise ThinnerError(
                f"{earlier.name} has no budget, so it makes the file to serve. Give it one, or make it the "
                "last to change the model."
            )
        precision = earlier.options.get("precision") if earlier.verb is VERBS["compress"] else None
        target = read_target(earlier.options.get("runtime"), precision) if precision else None
        if not (target and target.precisions):
            return
        if self.verb.makes_model:
            raise ThinnerError(
                f"This would lose the {target.precision} of {earlier.name}. Make that the last to change "
                "the model."
            )
        suffixes = [target.backend.suffix, *target.backend.other_suffixes]
        if self.out and (self.options or self.out.suffix.lower() not in suffixes):
            raise ThinnerError(
                f"{earlier.name} makes a {' or '.join(suffixes)} file of its own, which takes no other "
                "format or options."
            )


def result_folders(out: Path, options: TomlTable) -> list[Path]:
    """List where results go: to `out` or, if a budget lists several values, to a folder in it for each."""
    for name in BUDGETS:
        values = options.get(name, ())
        if is_several(values) and len(values) > 1:
            if len(values) > MAX_BUDGETS:
                raise BudgetError(f"{name} lists {len(values):,} values, past the limit of {MAX_BUDGETS}.")
            folders = [out / f"{name}-{_in_a_name(name, value)}" for value in values]
            if len(set(folders)) < len(values):
                raise BudgetError(f"{name} lists a value twice. Remove one.")
            return folders
    return [out]


def _in_a_name(budget: str, value: Any) -> str:
    if budget != "max_bytes":
        return f"{value:g}"
    Budget.all_of(max_bytes=value)  # so that the text is a size, and no path
    return "".join(str(value).split())


class _ModelTouched(BaseException):
    """The verb has accepted its options, and has turned to the model."""


class _UntouchableModel(nn.Module):
    def __getattribute__(self, name: str) -> NoReturn:
        raise _ModelTouched


def arguments_of(step: RecipeStep, loaded: LoadedModel) -> TomlTable:
    """Make the arguments that a recipe supplies to a verb, except a teacher. This tries the model on data."""
    arguments: TomlTable = {"model": loaded.model, "student": loaded.model}
    if step.packs_weights and loaded.tokenizer is None:
        raise ThinnerError(
            "This runtime serves a language model with its tokenizer. Name one with --tokenizer."
        )
    if step.packs_weights:
        arguments["tokenizer"] = loaded.tokenizer
    if step.data:
        purpose: Purpose = "fitting" if step.verb.makes_model else "inspection"
        arguments["data"] = open_data(step.data, loaded, purpose, seed=step.options.get("seed", 0))
    if step.eval_data:
        batches = open_data(step.eval_data, loaded, "evaluation")
        if step.data:
            warn_of_overlap(arguments["data"], batches)
        arguments |= {"eval_data": batches, "metric": metric_for(loaded, batches, step.options.get("metric"))}
        if step.verb is not VERBS["compress"]:
            arguments.setdefault("data", batches)
    example = step.verb.parameters.get("example")
    if example and (step.shape or example.default is example.empty):
        arguments["example"] = example_from(arguments["data"] if step.data else None, loaded, step.shape)
    return arguments


def execute(step: RecipeStep, command: str, overwrite: bool) -> list[Any]:
    """Open a step's model and data, call its verb, save what that returns, and return the reports.

    The model always comes from files, so that a resumed run goes on exactly as an uninterrupted one does.
    """
    loaded = step.source.open(as_stored=step.packs_weights)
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
