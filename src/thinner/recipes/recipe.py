"""From a recipe's file to its steps, each of them checked."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from thinner.core.errors import ThinnerError
from thinner.recipes.document import read_document
from thinner.recipes.keys import SHARED, SOURCE, TOP, VERBS, Table
from thinner.recipes.paths import CODE
from thinner.recipes.step import Step
from thinner.recipes.values import read_values
from thinner.sources.files import find_files
from thinner.sources.opener import Opener

_STEP_KEYS = {key for verb in VERBS.values() for key in verb.keys}


@dataclass(frozen=True)
class Recipe:
    """Steps, and the folder in which they leave their results."""

    file: Path
    out: Path
    steps: list[Step]

    @classmethod
    def read(cls, file: Path, out: Path | None = None) -> Self:
        """Read a file. `out` stands in for its key of that name."""
        with blaming(file):
            document = read_document(file)
            tables, top = document.pop("step"), _read_top(document)
            out = out or top.get("out") or file.with_name(f"{file.stem}-out")
            original = Opener.parse({key: top[key] for key in top.keys() - {"out", *SHARED}})
        document.pop("out", None)
        steps: list[Step] = []
        maker: Step | None = None
        for number, table in enumerate(tables, 1):
            name, history = f"{number}-{table['verb']}", maker.document["step"] if maker else []
            with blaming(file, name):
                bare = Step(
                    name, document | {"step": [*history, table]}, {}, _result_of(maker) if maker else original
                )
                step = _filled(bare, table, top, original, out)
                step.rehearse()
                if maker:
                    step.check_follows(maker)
                if step.out and any(earlier.out == step.out for earlier in steps):
                    raise ThinnerError(f"An earlier step writes {step.out} too. Choose another name.")
            steps.append(step)
            maker = step if step.verb.makes_model else maker
        return cls(file, out, steps)


@contextmanager
def blaming(file: Path, step: str = "") -> Iterator[None]:
    """Say where in the recipe an error lies, and which key an option of the command line is there."""
    try:
        yield
    except ThinnerError as error:
        flags = [
            flag for flag in re.findall(r"(?<!\S)--([a-z-]+)", str(error)) if flag.replace("-", "_") in TOP
        ]
        key = "architecture" if flags[-1:] == ["model"] else "".join(flags[-1:]).replace("-", "_")
        hint = f" In a recipe, --{flags[-1]} is the key {key}." if flags else ""
        error.args = (f"{file}{f', step {step}' if step else ''}: {error}{hint}",)
        raise


def _read_top(document: Table) -> Table:
    if strays := [key for key in document if key in _STEP_KEYS and key not in TOP]:
        raise ThinnerError(f"{strays[0]!r} is an option of a step. Move it below that step's [[step]] line.")
    top = read_values(document, TOP)
    if "model" not in top:
        raise ThinnerError('It names no model. Above the first step, write model = "file.py:factory".')
    return top


def _filled(step: Step, table: Table, top: Table, original: Opener, folder: Path) -> Step:
    """The step with what its table says, and what the top of the recipe says for it."""
    verb, scores = step.verb, table["verb"] == "eval"
    types = verb.keys | ({"eval_data": Path} if scores else {})
    if strays := [key for key in table if key in TOP and key not in types and key not in SHARED]:
        raise ThinnerError(f"{strays[0]!r} holds for the whole recipe. Move it above the first [[step]].")
    written = {key: value for key, value in table.items() if key != "verb"}
    own = read_values(written, types, functions=True)
    values = {key: top[key] for key in SHARED if key in top and key in types} | own
    if scores:  # never the data that the model was fitted to
        values.pop("data", None)
        values |= {"eval_data": own["data"]} if "data" in own else {}
    if missing := [key for key in (["eval_data"] if scores else verb.required) if key not in values]:
        raise ThinnerError(f"It needs {missing[0]}. Add that key.")
    step = replace(
        step,
        options={key: value for key, value in own.items() if key in verb.options},
        shape=values.get("shape", []),
        data=find_files(values["data"], "fitting" if verb.makes_model else "inspection")
        if "data" in values
        else None,
        eval_data=find_files(values["eval_data"], "evaluation") if "eval_data" in values else None,
    )
    if verb.makes_model:
        return _paired(replace(step, out=folder / step.name), own, original)
    if scores:
        return replace(step, teacher=original)
    return replace(step, out=values.get("out", folder / f"{step.name}.onnx"))


def _paired(step: Step, values: Table, original: Opener) -> Step:
    """The original teaches the latest model, unless the step names others."""
    if "teacher" not in step.verb.parameters:
        return step

    def source(key: str, default: Opener) -> Opener:
        if key not in values:
            return default
        if "model" not in (named := read_values(values[key], SOURCE)):
            raise ThinnerError(f'{key} names no model. Write {key} = {{ model = "...", weights = "..." }}.')
        return replace(replace(original, weights=None, architecture=None), **named)

    teacher, student = source("teacher", original), source("student", step.opener)
    if teacher == student:
        raise ThinnerError(
            "The model would be its own teacher. Name a student, or compress it in an earlier step."
        )
    return replace(step, opener=student, teacher=teacher)


def _result_of(step: Step) -> Opener:
    source = step.opener
    architecture = source.model if CODE.fullmatch(source.model) else source.architecture
    return replace(source, model=str(step.out), weights=None, architecture=architecture)
