"""Shallow copies of a model's modules, which one call can change without other threads seeing it."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from thinner.core.forward import ForwardOverride
from thinner.core.torch_private import CHILD_FIELD, HOOK_FIELDS, MEMBER_FIELDS

_TABLES = (*MEMBER_FIELDS, *HOOK_FIELDS)
"""The dicts in a module's attributes of which a replica has its own."""
_ABSENT = object()


class Replica:
    """A copy of each module under `root`, on the same tensors, as `nn.DataParallel` makes for a device.

    `links` names the attributes through which a module refers to modules, other than as its children.
    """

    def __init__(self, root: nn.Module, links: Mapping[nn.Module, Iterable[str]]) -> None:
        self.copies = {module: object.__new__(type(module)) for module in root.modules()}
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._before: list[dict[str, Any]] = []
        self._replaced: set[tuple[int, str]] = set()
        for module, twin in self.copies.items():
            theirs, ours = vars(module), vars(twin)
            ours.update(theirs)
            ours.update({name: theirs[name].copy() for name in _TABLES})
            for name in (CHILD_FIELD, *HOOK_FIELDS):
                ours[name].update({key: rebound(item, self.copies) for key, item in ours[name].items()})
            for name in links.get(module, ()):
                ours[name] = rebound(theirs.get(name), self.copies)
            self._tables += [(theirs, ours), *((theirs[name], ours[name]) for name in _TABLES)]

    def replace(self, module: nn.Module, key: str, value: Any) -> None:
        """Set a parameter, a buffer, a child or a plain attribute in the copy of a module, if it has one."""
        if module in self.copies:
            attributes = vars(self.copies[module])
            table = next((attributes[name] for name in MEMBER_FIELDS if key in attributes[name]), attributes)
            table[key] = value
            self._replaced.add((id(table), key))

    def watch(self) -> None:
        """Note the state of the copies, so that `writes` can tell what has been set since."""
        self._before = [ours.copy() for _, ours in self._tables]

    def writes(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Return what has been set on the copies, each with the original's dict in which it belongs."""
        return [
            (theirs, key, value)
            for (theirs, ours), before in zip(self._tables, self._before, strict=True)
            if ours
            for key, value in ours.items()
            if before.get(key, _ABSENT) is not value and (id(ours), key) not in self._replaced
        ]


def find_links(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Return the `links` of a model's replicas: attributes such as a bound method or a plain list."""
    others = {module: object.__new__(type(module)) for module in model.modules()}
    return {
        module: [
            name
            for name, value in vars(module).items()
            if name not in _TABLES and rebound(value, others) is not value
        ]
        for module in others
    }


def rebound(value: Any, copies: Mapping[nn.Module, nn.Module]) -> Any:
    """Return a value that refers to the copies where `value` refers to modules, or else `value` itself."""
    if isinstance(value, nn.Module):
        return copies.get(value, value)
    if isinstance(value, MethodType):
        owner = rebound(value.__self__, copies)
        return value if owner is value.__self__ else MethodType(value.__func__, owner)
    if type(value) in (list, tuple):
        items = [rebound(item, copies) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if type(value) is dict:
        old = list(value.values())
        return value if (new := rebound(old, copies)) is old else dict(zip(value, new, strict=True))
    if isinstance(value, partial):
        parts = value.func, value.args, value.keywords
        function, args, keywords = found = rebound(parts, copies)
        return value if found is parts else partial(function, *args, **keywords)
    if isinstance(value, ForwardOverride):
        value = copy.copy(value)
        value.module, value.previous = rebound(value.module, copies), rebound(value.previous, copies)
    return value
