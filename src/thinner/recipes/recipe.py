"""Turn a recipe's file into its list of steps, and check each of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from thinner.core.errors import ThinnerError, suggest
from thinner.recipes.document import FUNCTION_IN_FILE, read_document
from thinner.recipes.schema import MODEL_KEYS, SHARED_KEYS, TOP_KEYS, VERBS, TomlTable
from thinner.recipes.step import RecipeStep
from thinner.registry import lookup, make_method
from thinner.sources.files import Purpose, find_files
from thinner.sources.model_source import ModelSource
from thinner.sources.models import find_function
from thinner.strategies import Evolve
from thinner.training.options import Options

_STEP_KEYS = {key for verb in VERBS.values() for key in verb.keys}
_METHODS = ("method", "criterion")


@dataclass(frozen=True)
class Recipe:
    """A recipe's steps, and the folder in which they leave their results."""

    file: Path
    out: Path
    steps: list[RecipeStep]

    @classmethod
    def read(cls, file: Path, out: Path | None = None) -> Self:
        """Read and check a recipe's file. `out` replaces the recipe's own key of that name."""
        with locating_errors(file):
            document = read_document(file)
            tables, top = document.pop("step"), _read_top(document)
            out = out or top.get("out") or file.with_name(f"{file.stem}-out")
            original = ModelSource.parse({key: top[key] for key in top.keys() - {"out", *SHARED_KEYS}})
        document.pop("out", None)
        steps: list[RecipeStep] = []
        producer: RecipeStep | None = None  # the last step that made a model
        for number, table in enumerate(tables, 1):
            name, history = f"{number}-{table['verb']}", producer.document["step"] if producer else []
            with locating_errors(file, name):
                source = _result_of(producer) if producer else original
                bare = RecipeStep(name, document | {"step": [*history, table]}, {}, source)
                step = _with_values(bare, table, top, original, out)
                step.check_options()
                if producer:
                    step.check_follows(producer)
                if step.out and any(earlier.out == step.out for earlier in steps):
                    raise ThinnerError(f"An earlier step writes {step.out} too. Choose another name.")
            steps.append(step)
            producer = step if step.verb.makes_model else producer
        return cls(file, out, steps)


@contextmanager
def locating_errors(file: Path, step: str = "") -> Iterator[None]:
    """Add to an error where in the recipe it lies, and the key for any flag that its message names."""
    try:
        yield
    except ThinnerError as error:
        named = re.findall(r"(?<!\S)--([a-z-]+)", str(error))
        flags = [flag for flag in named if flag.replace("-", "_") in TOP_KEYS]
        message = f"{file}, step {step}: {error}" if step else f"{file}: {error}"
        if flags:
            key = "architecture" if flags[-1] == "model" else flags[-1].replace("-", "_")
            message += f" In a recipe, --{flags[-1]} is the key {key}."
        error.args = (message,)
        raise


def _read_top(document: TomlTable) -> TomlTable:
    if strays := [key for key in document if key in _STEP_KEYS and key not in TOP_KEYS]:
        raise ThinnerError(f"{strays[0]!r} is an option of a step. Move it below that step's [[step]] line.")
    top = _read_values(document, TOP_KEYS)
    if "model" not in top:
        raise ThinnerError('It names no model. Above the first step, write model = "file.py:factory".')
    return top


def _with_values(
    step: RecipeStep, table: TomlTable, top: TomlTable, original: ModelSource, folder: Path
) -> RecipeStep:
    """Complete a step with the values in its own table and those at the top of the recipe."""
    verb, is_eval = step.verb, table["verb"] == "eval"
    types = verb.keys | ({"eval_data": Path} if is_eval else {})
    if strays := [key for key in table if key in TOP_KEYS and key not in types and key not in SHARED_KEYS]:
        raise ThinnerError(f"{strays[0]!r} holds for the whole recipe. Move it above the first [[step]].")
    written = {key: value for key, value in table.items() if key != "verb"}
    own = _read_values(written, types, functions=True)
    values = {key: top[key] for key in SHARED_KEYS if key in top and key in types} | own
    if is_eval:  # never the data that the model was fitted to
        values.pop("data", None)
        if "data" in own:
            values["eval_data"] = own["data"]
    if missing := [key for key in (["eval_data"] if is_eval else verb.required) if key not in values]:
        raise ThinnerError(f"It needs {missing[0]}. Add that key.")
    purpose: Purpose = "fitting" if verb.makes_model else "inspection"
    step = replace(
        step,
        options={key: value for key, value in own.items() if key in verb.options},
        shape=values.get("shape", []),
        data=find_files(values["data"], purpose) if "data" in values else None,
        eval_data=find_files(values["eval_data"], "evaluation") if "eval_data" in values else None,
    )
    if verb.makes_model:
        return _with_teacher(replace(step, out=folder / step.name), own, original)
    if is_eval:
        return replace(step, teacher=original)
    return replace(step, out=values.get("out", folder / f"{step.name}.onnx"))


def _with_teacher(step: RecipeStep, values: TomlTable, original: ModelSource) -> RecipeStep:
    """Set a step's teacher and student: the original and the latest model, unless the step names others."""
    if "teacher" not in step.verb.parameters:
        return step

    def named_source(key: str, default: ModelSource) -> ModelSource:
        if key not in values:
            return default
        named = _read_values(values[key], MODEL_KEYS)
        if "model" not in named:
            raise ThinnerError(f'{key} names no model. Write {key} = {{ model = "...", weights = "..." }}.')
        return replace(replace(original, weights=None, architecture=None), **named)

    teacher, student = named_source("teacher", original), named_source("student", step.source)
    if teacher == student:
        raise ThinnerError(
            "The model would be its own teacher. Name a student, or compress it in an earlier step."
        )
    return replace(step, source=student, teacher=teacher)


def _result_of(step: RecipeStep) -> ModelSource:
    """Name the model that a step saves, for the next step to open."""
    source = step.source
    architecture = source.model if FUNCTION_IN_FILE.fullmatch(source.model) else source.architecture
    return replace(source, model=str(step.out), weights=None, architecture=architecture)


def _read_values(table: TomlTable, types: TomlTable, *, functions: bool = False) -> TomlTable:
    """Convert each value to its key's type. With `functions`, "file.py:name" becomes that function."""
    for key in table:
        if key not in types:
            raise ThinnerError(f"There is no key {key!r:.200}.{suggest(key[:200], types)}")
    return {key: _read_value(key, value, types[key], functions) for key, value in table.items()}


def _read_value(key: str, written: Any, kind: Any, functions: bool) -> Any:
    if written == "" and key != "quote":
        raise ThinnerError(f"{key} is empty. Give it a value, or remove the line.")
    value = written
    if functions and isinstance(written, str) and FUNCTION_IN_FILE.fullmatch(written):
        value = find_function(written)
    elif key in _METHODS and isinstance(written, dict):
        value = _method_with_options(key, written)
    try:
        # pydantic refuses a config for some types, but never for a tuple of one.
        adapter = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
        (read,) = adapter.validate_python([value])
        read = list(read) if isinstance(read, Iterator) else read  # pydantic checks an Iterable lazily
    except ValidationError as error:
        problem = error.errors()[0]
        advice = ' Write it as "file.py:function".' if problem["type"] == "callable_type" else ""
        raise ThinnerError(f"{key} = {written!r:.200} is not valid. {problem['msg']}.{advice}") from error
    if isinstance(written, bool) and not isinstance(read, bool):
        raise ThinnerError(f"{key} takes a number, not true or false.")
    return read


def _method_with_options(key: str, table: TomlTable) -> Options:
    options = dict(table)
    id = options.pop("id", None)
    if not isinstance(id, str):
        raise ThinnerError(f'{key} has no id. Write it as {{ id = "amc", episodes = 400 }}.')
    entry = lookup(id)
    if entry.kind == "evolution":
        options["method"] = id
        return Evolve(**options)
    if not hasattr(entry.implementation, "model_fields"):
        raise ThinnerError(f'{id!r} takes no options. Write {key} = "{id}".')
    return make_method(id, Options, options=options)
