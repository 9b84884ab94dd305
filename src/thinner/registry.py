"""The catalogue of methods. A method registers itself in the file that defines it."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from thinner.core.errors import ThinnerError, suggest

T = TypeVar("T")

Kind: TypeAlias = Literal[
    "criterion",
    "reconstruction",
    "factorization",
    "strategy",
    "cost",
    "distillation",
    "adaptation",
    "multitask",
    "score",
    "explanation",
    "optimizer",
    "structured",
    "sparsity",
    "stochastic",
    "kernel",
    "dynamic",
    "evolution",
    "morphism",
    "growth",
    "search",
    "elastic",
]
Need: TypeAlias = Literal["data", "loss", "labels", "steps", "meter"]

_PACKAGES = (
    "pruning",
    "transforms.lowrank",
    "strategies",
    "distillation",
    "multitask",
    "explanations",
    "optim",
    "structured",
    "sparsity",
    "stochastic",
    "kernels",
    "dynamic",
    "evolution",
    "morphism",
    "search",
    "elastic",
)
"""Importing these registers the built-in methods."""


@dataclass(frozen=True)
class Method:
    """One entry of the catalogue."""

    id: str
    kind: Kind
    paper: str
    needs: tuple[Need, ...]
    implementation: Any

    @property
    def description(self) -> str:
        """The implementation's docstring."""
        return inspect.getdoc(self.implementation) or ""

    @property
    def summary(self) -> str:
        """The first paragraph of the description, on one line."""
        return " ".join(self.description.partition("\n\n")[0].split())


_methods: dict[str, Method] = {}


def register(id: str, kind: Kind, *, paper: str, needs: tuple[Need, ...] = ()) -> Callable[[T], T]:
    """Decorate a function or class to enter it in the catalogue."""

    def enter(implementation: T) -> T:
        if id in _methods:
            raise ThinnerError(f"A method {id!r} is already registered. Choose another id.")
        _methods[id] = Method(id, kind, paper, needs, implementation)
        return implementation

    return enter


def methods(*kinds: Kind) -> list[Method]:
    """The registered methods, of the given kinds if any are given."""
    for package in _PACKAGES:
        importlib.import_module(f"thinner.{package}")
    return [method for method in _methods.values() if not kinds or method.kind in kinds]


def lookup(id: str, *kinds: Kind) -> Method:
    """The method with this id, which must be of one of `kinds`."""
    if id in _methods and _methods[id].kind in kinds:
        return _methods[id]  # without importing the other families
    known = {method.id: method for method in methods(*kinds)}
    if id in known:
        return known[id]
    if id in _methods:
        kind = _methods[id].kind
        article = "an" if kind[0] in "aeiou" else "a"
        raise ThinnerError(f"{id!r} is {article} {kind} method. Here choose from: {', '.join(known)}.")
    raise ThinnerError(f"There is no method {id!r}.{suggest(id, known)} `thinner methods` lists them all.")
