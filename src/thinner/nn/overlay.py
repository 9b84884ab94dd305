"""Running a model with some of its parts replaced, on shallow copies that no other thread sees."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeAlias

from torch import Tensor, nn

from thinner.core.forward import ForwardOverride
from thinner.core.state import drop_caches
from thinner.core.torch_private import CHILD_FIELD, HOOK_FIELDS, MEMBER_FIELDS
from thinner.core.weights import Ties

_TABLES = (*MEMBER_FIELDS, *HOOK_FIELDS)
"""The dicts in a module's attributes of which a replica has its own."""
_ABSENT = object()
Change: TypeAlias = tuple[nn.Module, str, Any]
"""A module, the name of a tensor, a child or an attribute of it, and what stands there during a call."""

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_lock = threading.RLock()
"""Held while a replica is made or its writes are kept, and never while a model runs."""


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


class Overlay(ForwardOverride):
    """An override of a model's `forward` that runs each call on a replica with the subclass's `changes`.

    So threads can share the model, and can read or save it during a call. A submodule or a `forward_*` method
    that is called on its own has the changes too. With `batch_statistics`, the BatchNorm layers named in
    `norms` use each batch's statistics, and keep none.
    """

    def __init__(self, model: nn.Module, norms: Iterable[str]) -> None:
        super().__init__(model)
        self.batch_statistics = False
        self.no_statistics = {f"{norm}.{key}": None for norm in norms for key in STATISTICS}
        self._links, self._revision = find_links(model), 0
        self._places = {places[0].name: places for places in Ties(model).places.values()}
        methods = [name for name in dir(type(model)) if name.startswith("forward_")]
        self._overrides = [
            self,
            *(_PartOverride(self, module) for module in model.modules() if module is not model),
            *(_PartOverride(self, model, name) for name in methods if callable(getattr(type(model), name))),
        ]
        for override in self._overrides:
            override.install()

    @property
    def model(self) -> nn.Module:
        return self.module

    def changes(self) -> Iterable[Change]:
        """Return what differs from the model in the next call."""
        raise NotImplementedError

    def tensor(self, name: str) -> Tensor:
        """Return one of the model's own parameters or buffers, by name."""
        place = self._places[name][0]
        return getattr(place.module, place.attribute)

    def replacing(self, tensors: Mapping[str, Tensor | None]) -> Iterator[Change]:
        """Yield the changes that put these tensors in, at every place where the model holds the old ones."""
        for name, tensor in {**tensors, **(self.no_statistics if self.batch_statistics else {})}.items():
            yield from ((place.module, place.attribute, tensor) for place in self._places.get(name, ()))

    def detach(self) -> None:
        """Give the modules their own methods back."""
        for override in self._overrides:
            override.remove()

    def drop_caches(self) -> None:
        """Have the model forget what it derived from its weights, without ever leaving its mode."""
        with _lock, self._replica(self.model, ()) as replica:
            self._revision += 1  # so that no call under way brings its caches back
            drop_caches(replica.copies[self.model])
            self._keep(replica)

    def run(self, override: ForwardOverride, changes: Iterable[Change], args: Any, kwargs: Any) -> Any:
        """Call the method that an override replaced, under some changes."""
        if not (changes := list(changes)):
            return override.__wrapped__(*args, **kwargs)
        with self._replica(override.module, changes) as replica:
            return getattr(replica.copies[override.module], override.name)(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self, self.changes(), args, kwargs)

    @contextmanager
    def _replica(self, root: nn.Module, changes: Iterable[Change]) -> Iterator[Replica]:
        """Yield a replica, and keep what the model's code sets on it unless another call wrote first."""
        with _lock:
            replica, revision = Replica(root, self._links), self._revision
        for override in self._overrides:
            if override.module in replica.copies:
                rebound(override, replica.copies).remove()
        for change in changes:
            replica.replace(*change)
        replica.watch()
        yield replica
        with _lock:
            if revision == self._revision:
                self._keep(replica)

    def _keep(self, replica: Replica) -> None:
        for table, key, value in replica.writes():
            table[key] = value
            self._revision += 1


class _PartOverride(ForwardOverride):
    """Has the overlay run a submodule, or a `forward_*` method, that is called on its own."""

    def __init__(self, overlay: Overlay, module: nn.Module, name: str = "forward") -> None:
        super().__init__(module, name)
        self.overlay = overlay

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overlay.run(self, self.overlay.changes(), args, kwargs)
