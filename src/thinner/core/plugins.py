"""Tables of transforms, precisions and back ends, in which each enters itself from its own file."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TypeVar

from thinner.core.errors import ThinnerError

T = TypeVar("T")


class Plugins(Mapping[str, T]):
    """A table by name. The first lookup imports each of `homes` and, of a package, every module in it."""

    def __init__(self, kind: str, *homes: str) -> None:
        self.kind, self._homes = kind, homes
        self._entered: dict[str, T] = {}

    def add(self, name: str, plugin: T) -> None:
        """Enter a plugin under a name that no other has."""
        if name in self._entered:
            raise ThinnerError(f"A {self.kind} {name!r} is already registered. Choose another name.")
        self._entered[name] = plugin

    @cached_property
    def _all(self) -> dict[str, T]:
        for home in self._homes:
            folder = getattr(importlib.import_module(home), "__path__", [])
            for module in pkgutil.iter_modules(folder, f"{home}."):
                importlib.import_module(module.name)
        return self._entered

    def __getitem__(self, name: str) -> T:
        return self._entered[name] if name in self._entered else self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)
