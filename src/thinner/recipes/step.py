"""One step of a recipe, and the checks on it that need no model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import nn

from thinner.backends.resolve import read_target
from thinner.compression.budget import is_several
from thinner.core.errors import BudgetError, ThinnerError
from thinner.recipes.schema import BUDGETS, VERBS, TomlTable, Verb
from thinner.sources.files import DataFiles
from thinner.sources.model_source import ModelSource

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
                data=[] if self.data or self.eval_data else None,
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
        precision = earlier.options.get("precision") if earlier.verb is VERBS["compress"] else None
        if not precision:
            return
        if self.verb.makes_model:
            raise ThinnerError(
                f"This would lose the {precision} of {earlier.name}. Make that the last to change the model."
            )
        suffix = read_target(earlier.options.get("runtime"), precision).backend.suffix
        if self.out and (self.options or self.out.suffix.lower() != suffix):
            raise ThinnerError(
                f"{earlier.name} makes a {suffix} file of its own, which takes no other format or options."
            )


def result_folders(out: Path, options: TomlTable) -> list[Path]:
    """List where results go: to `out` or, if a budget lists several values, to a folder in it for each."""
    for name in BUDGETS:
        values = options.get(name, ())
        if is_several(values) and len(values) > 1:
            if len(values) > MAX_BUDGETS:
                raise BudgetError(f"{name} lists {len(values):,} values, past the limit of {MAX_BUDGETS}.")
            folders = [out / f"{name}-{value:g}" for value in values]
            if len(set(folders)) < len(values):
                raise BudgetError(f"{name} lists a value twice. Remove one.")
            return folders
    return [out]


class _ModelTouched(BaseException):
    """The verb has accepted its options, and has turned to the model."""


class _UntouchableModel(nn.Module):
    def __getattribute__(self, name: str) -> NoReturn:
        raise _ModelTouched
