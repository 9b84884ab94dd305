"""The catalogue of methods. A method registers itself in the file that defines it."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel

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
    "compression.meter",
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
    """Decorate a function or class to enter it in the catalogue.

    `id` is what users pass as `method=`, `kind` decides which verbs take it, `paper` is cited in the
    reference, and `needs` lists what it cannot work without.
    """

    def enter(implementation: T) -> T:
        if id in _methods:
            raise ThinnerError(f"A method {id!r} is already registered. Choose another id.")
        _methods[id] = Method(id, kind, paper, needs, implementation)
        return implementation

    return enter


def methods(*kinds: Kind) -> list[Method]:
    """List the registered methods.

    Args:
        kinds: List only methods of these kinds, such as "criterion" or "distillation".

    >>> "kd" in [method.id for method in methods("distillation")]
    True
    """
    for package in _PACKAGES:
        importlib.import_module(f"thinner.{package}")
    return [method for method in _methods.values() if not kinds or method.kind in kinds]


def lookup(id: str, *kinds: Kind) -> Method:
    """Return the catalogue's entry for an id, which must be of one of `kinds` if any are given."""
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


def make_method(method: str | T, base: type[T], *kinds: Kind, options: Mapping[str, Any] | None = None) -> T:
    """Turn a verb's `method=` and `options=` into the method object.

    Args:
        method: The id of a registered subclass of `base`, or a ready instance of `base`.
        base: The class that the caller's methods share.
        kinds: The kinds among which an id is looked up.
        options: The method's own options. They override those of a ready instance, in a copy.
    """
    if not isinstance(options, Mapping | None):
        raise ThinnerError(f"options is a dict of the method's own options; got {options!r:.80}.")
    if isinstance(method, base):
        if not options:
            return method
        if not isinstance(method, BaseModel):
            raise ThinnerError(f"{type(method).__name__} takes no options. Set them on the object itself.")
        return type(method)(**{**dict(method), **options})
    if not isinstance(method, str):
        listing = f"thinner.methods({', '.join(map(repr, kinds))})"
        raise ThinnerError(f"method is an id from {listing}, or such a method's object; got {method!r:.80}.")
    entry = lookup(method, *kinds)
    if not _derives_from(entry, base):
        choices = [other.id for other in methods(*kinds) if _derives_from(other, base)]
        raise ThinnerError(f"{method!r} cannot be used here. Choose from: {', '.join(choices)}.")
    return entry.implementation(**(options or {}))


def entry_of(method: object) -> Method | None:
    """Return the entry of a method object's class or, failing that, of its nearest registered base class."""
    entries = (
        entry for cls in type(method).__mro__ for entry in _methods.values() if entry.implementation is cls
    )
    return next(entries, None)


def id_of(method: object) -> str:
    """Return the id of a method object, or the name of its class if that very class is not registered."""
    entry = entry_of(method)
    return entry.id if entry and entry.implementation is type(method) else type(method).__name__


def _derives_from(entry: Method, base: type) -> bool:
    return isinstance(entry.implementation, type) and issubclass(entry.implementation, base)
