"""The keys that a recipe may have, and their types. A step's keys are read from its verb's signature."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, PositiveInt
from torch import nn

from thinner.backends.export.verb import export
from thinner.calibration.metrics import evaluate
from thinner.compression.compress import compress
from thinner.distillation.distill import distill
from thinner.dynamic.make_adaptive import make_adaptive
from thinner.elastic import extract
from thinner.elastic.make_elastic import make_elastic
from thinner.morphism.morph import morph, widen
from thinner.pruning.prune import prune
from thinner.sources.model_source import ModelSource
from thinner.sources.options import DataOptions, split_numbers
from thinner.sparsity.sparsify import sparsify
from thinner.training import TrainingOptions

TomlTable: TypeAlias = dict[str, Any]

MAX_EXAMPLE_VALUES = 2**28
"""The size of the largest example that a recipe may ask for."""


def _check_shape(shape: list[int]) -> list[int]:
    if len(shape) > 16 or math.prod(shape) > MAX_EXAMPLE_VALUES:
        raise ValueError(f"the limit is 16 axes and {MAX_EXAMPLE_VALUES:,} values")
    return shape


def _types_of(options: type[BaseModel]) -> TomlTable:
    return {name: item.rebuild_annotation() for name, item in options.model_fields.items()}


MODEL_KEYS: TomlTable = {item.name: get_args(item.type)[0] for item in fields(ModelSource)[:-1]}
SHARED_KEYS: TomlTable = {
    "data": Path,
    "eval_data": Path,
    "shape": Annotated[list[PositiveInt], BeforeValidator(split_numbers), AfterValidator(_check_shape)],
}
"""Keys that a step may have, or the top of the recipe may set for every step that takes them."""
TOP_KEYS: TomlTable = MODEL_KEYS | _types_of(DataOptions) | SHARED_KEYS | {"out": Path}

SUPPLIED: dict[str, TomlTable] = {
    "model": {},
    "teacher": {"teacher": TomlTable},
    "student": {"student": TomlTable},
    "data": {"data": Path},
    "eval_data": {"eval_data": Path},
    "example": {key: SHARED_KEYS[key] for key in ("data", "shape")},
    "extra_examples": {},
    "original": {},
    "tokenizer": {},
    "path": {"out": Path},
    "overwrite": {},
}
"""The arguments that the recipe makes for a verb, each with the keys that it is made from."""


@dataclass(frozen=True)
class Verb:
    """A function that a step can call."""

    function: Callable[..., Any]
    makes_model: bool = False

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The function's named parameters."""
        parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        return {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}

    @cached_property
    def options(self) -> TomlTable:
        """The type of each key that goes to the function as it is, the fields of `**training` included."""
        own = {name: p.annotation for name, p in self.parameters.items() if name not in SUPPLIED}
        trains = "training" in inspect.signature(self.function).parameters
        return _types_of(TrainingOptions) | own if trains else own

    @cached_property
    def keys(self) -> TomlTable:
        """The type of each key that a step may have."""
        made = {key: kind for name in self.parameters for key, kind in SUPPLIED.get(name, {}).items()}
        return made | self.options

    @property
    def required(self) -> list[str]:
        """The keys that a step must have, itself or from the top."""
        needed = [name for name, p in self.parameters.items() if p.default is p.empty]
        return [name for name in needed if name in self.options or name == "data"]


def _extract(
    model: nn.Module,
    example: Any,
    width: float | dict[str, float],
    skip: int = 0,
    kernel: int | None = None,
    resolution: float = 1.0,
    data: Any = None,
) -> nn.Module:
    """Call `extract` with the keys of a step. The report counts the subnet's MACs on the example."""
    return extract(model, width, skip=skip, kernel=kernel, resolution=resolution, data=data)


VERBS = {
    "compress": Verb(compress, makes_model=True),
    "prune": Verb(prune, makes_model=True),
    "distill": Verb(distill, makes_model=True),
    "sparsify": Verb(sparsify, makes_model=True),
    "make_adaptive": Verb(make_adaptive, makes_model=True),
    "make_elastic": Verb(make_elastic, makes_model=True),
    "extract": Verb(_extract, makes_model=True),
    "widen": Verb(widen, makes_model=True),
    "morph": Verb(morph, makes_model=True),
    "export": Verb(export),
    "eval": Verb(evaluate),
}
BUDGETS = ("speedup", "macs", "params", "energy", "max_drop", "max_bytes")
"""The options for which a list of values gives a list of results."""
