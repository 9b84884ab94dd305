"""One step of a recipe, with all that can be checked of it before any model is loaded."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import nn

from thinner.compression.budget import is_several
from thinner.core.errors import BudgetError, ThinnerError
from thinner.recipes.keys import BUDGETS, VERBS, Table, Verb
from thinner.sources.files import Files
from thinner.sources.opener import Opener

MOST_BUDGETS = 100


@dataclass(frozen=True)
class Step:
    """A call of a verb."""

    name: str
    """Its number and verb, such as "2-distill"."""
    document: Table
    """The recipe that repeats it: the steps that made its model, and itself."""
    options: Table
    opener: Opener
    """The model that it works on."""
    out: Path | None = None
    teacher: Opener | None = None
    """The model that it learns from or, for lack of labels, is scored against."""
    data: Files | None = None
    eval_data: Files | None = None
    shape: list[int] = field(default_factory=list)

    @property
    def verb(self) -> Verb:
        """What it calls."""
        return VERBS[self.name.partition("-")[2]]

    @property
    def targets(self) -> list[Path]:
        """The folders or the file that it writes."""
        return result_folders(self.out, self.options) if self.out else []

    def call(self, **supplied: Any) -> Any:
        """Call the verb with the step's options, and with as much of `supplied` as it takes."""
        taken = {name: value for name, value in supplied.items() if name in self.verb.parameters}
        return self.verb.function(**taken | self.options)

    def rehearse(self) -> None:
        """Have the verb check its options, as each does before it looks at the model."""
        model: nn.Module = _Absent.__new__(_Absent)
        with TemporaryDirectory() as scratch, suppress(_Reached):
            self.call(
                **dict.fromkeys(("model", "teacher", "student"), model),
                data=[] if self.data or self.eval_data else None,
                eval_data=[] if self.eval_data else None,
                example=None,
                path=Path(scratch, self.out.name if self.out else ""),
            )

    def check_follows(self, earlier: "Step") -> None:
        """Refuse to go on from the step that made the model, where its result would not be the one used."""
        if earlier.targets[1:]:
            raise ThinnerError(
                f"{earlier.name} makes several models. Give it one budget, or make it the last."
            )
        branches = earlier.verb is VERBS["make_adaptive"] and earlier.options.get("method") != "se"
        if branches and self.opener.model == str(earlier.out) and self.verb is not VERBS["eval"]:
            raise ThinnerError(f"{earlier.name} makes a model that branches, which only eval may follow.")
        elastic, extracts = earlier.verb is VERBS["make_elastic"], self.verb is VERBS["extract"]
        if extracts and not elastic:
            raise ThinnerError(
                f"{earlier.name} makes no elastic model. Put make_elastic just before this step."
            )
        if elastic and self.opener.model == str(earlier.out) and not (extracts or self.verb is VERBS["eval"]):
            raise ThinnerError(
                f"{earlier.name} makes an elastic model, which only eval or extract may follow."
            )
        if earlier.options.get("precision") != "int8":
            return
        if self.verb.makes_model:
            raise ThinnerError(
                f"This would lose the int8 of {earlier.name}. Make that the last to change the model."
            )
        if self.out and (self.options or self.out.suffix.lower() != ".onnx"):
            raise ThinnerError(
                f"{earlier.name} makes an int8 .onnx file, which takes no other format or options."
            )


def result_folders(out: Path, options: Table) -> list[Path]:
    """Where each result goes: to `out` or, if a budget lists several values, to a folder in it."""
    for name in BUDGETS:
        if is_several(values := options.get(name, ())) and values[1:]:
            if len(values) > MOST_BUDGETS:
                raise BudgetError(f"{name} lists {len(values):,} values, past the limit of {MOST_BUDGETS}.")
            if len(set(folders := [out / f"{name}-{value:g}" for value in values])) < len(values):
                raise BudgetError(f"{name} lists a value twice. Remove one.")
            return folders
    return [out]


class _Reached(BaseException):
    """The verb is content with its options, and has turned to the model."""


class _Absent(nn.Module):
    def __getattribute__(self, name: str) -> NoReturn:
        raise _Reached
