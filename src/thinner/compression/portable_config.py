"""What a model's config can state, found by building the model from changed copies of it.

A config is whatever `model.config` holds that turns into a dict and back, as those of transformers do.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
import torch

from thinner.core.weights import Ties
from thinner.graph import Cut, Graph, Group
from thinner.graph.edits.plan import shapes_of

Values: TypeAlias = dict[str, Any]
"""Entries of a config by their paths, such as "text_config.intermediate_size"."""


@dataclass(frozen=True)
class Width:
    """Groups that share one width, and the entries that state it, each as so many times that width."""

    groups: tuple[Group, ...]
    factors: Mapping[str, int]

    def values(self, width: int) -> Values:
        """Return the entries for a width."""
        return {path: factor * width for path, factor in self.factors.items()}


class Config:
    """The config of a graph's model."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.model = graph, graph.model
        self.entries = dict(_flat(self.model.config.to_dict()))  # type: ignore[union-attr, operator]
        self.shapes = shapes_of(self.model)

    def width_of(self, group: Group) -> Width | None:
        """Return the entries that narrow this group, if any do, with all the groups that they narrow too."""
        factors = {p: v // group.width for p, v in self.entries.items() if _is_multiple(v, group)}
        factors |= {path: 1 for path, value in self.entries.items() if value is None and group.step == 1}
        stated = [path for path in factors if self.entries[path]]
        for paths in (*combinations(factors, 1), *combinations(stated, 2)):
            entries = Width((), {path: factors[path] for path in paths})
            trials = (w for w in (group.width // 2, group.width - 1, 1) if self.takes(entries.values(w)))
            width = next(trials, None)
            if width and (groups := self._narrowed(entries.values(width), group, width)):
                return Width(groups, entries.factors)
        return None

    def depth_of(self, container: str) -> str | None:
        """Return the entry that states how many modules a list holds."""
        count = len(list(self.model.get_submodule(container).children()))
        left = {
            name: shape
            for name, shape in self.shapes.items()
            if not name.startswith(f"{container}.{count - 1}.")
        }
        paths = (path for path, value in self.entries.items() if type(value) is int and value == count)
        return next((path for path in paths if self._shapes(self.without(path, [count - 1])) == left), None)

    def without(self, depth: str, gone: list[int]) -> Values:
        """Return the entries for a list of modules less some. Entries with an item for each follow."""
        count, scope = self.entries[depth], depth.rpartition(".")[0]
        lists = {
            path: [item for index, item in enumerate(value) if index not in gone]
            for path, value in self.entries.items()
            if path.rpartition(".")[0] == scope
            and "layer" in path
            and type(value) is list
            and len(value) == count
        }
        return {depth: count - len(gone)} | lists

    def takes(self, values: Values) -> bool:
        """Return whether the config's own checks pass with these entries."""
        with suppress(Exception):
            return self._changed(values) is not None
        return False

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {name: name for name, _ in self.model.named_parameters()} | Ties(self.model).aliases()

    def _narrowed(self, values: Values, group: Group, width: int) -> tuple[Group, ...]:
        """Return the groups that entries narrow to `width`, if `group` is one and nothing else changes."""
        if not (shapes := self._shapes(values)) or shapes.keys() != self.shapes.keys():
            return ()
        axes = {name: self.graph.tensors[alias] for name, alias in self._aliases.items()}
        changed = (
            a for n, row in axes.items() for a, size in zip(row, shapes[n], strict=False) if len(a) != size
        )
        groups = tuple(dict.fromkeys(g for axis in changed for g in self.graph.groups_on(axis)))
        if group not in groups or any(g.frozen or g.width != group.width for g in groups):
            return ()
        cut = Cut(self.graph, dict.fromkeys(groups, np.arange(group.width - width)))
        return groups if shapes == {name: list(map(cut.length, row)) for name, row in axes.items()} else ()

    def _shapes(self, values: Values) -> dict[str, list[int]]:
        """Return the parameters' shapes under a changed config, or nothing if that cannot be built."""
        with suppress(Exception), torch.device("meta"):
            return shapes_of(type(self.model)(self._changed(values)))
        return {}

    def _changed(self, values: Values) -> Any:
        config: Any = self.model.config
        nested = config.to_dict()
        for path, value in values.items():
            *scopes, key = path.split(".")
            holder = nested
            for scope in scopes:
                holder = holder[scope]
            holder[key] = value
        return type(config).from_dict(nested)


def _is_multiple(value: Any, group: Group) -> bool:
    return type(value) is int and value % group.width == 0 and 0 < value <= group.width * group.step * 64


def _flat(nested: Mapping[str, Any], scope: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            if key.endswith(("config", "encoder", "decoder")):
                yield from _flat(value, f"{scope}{key}.")
        elif not key.startswith("_") and not key.endswith("_id"):
            yield f"{scope}{key}", value
