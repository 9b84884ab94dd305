"""Running a model with some of its parts replaced, while the model itself stays as it is."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from torch import Tensor, nn

from thinner.core.state import drop_caches, named_tensors
from thinner.nn.replica import Replica, find_links, rebound

Change: TypeAlias = tuple[nn.Module, str, Any]
"""A module, the name of a tensor, a child or an attribute of it, and what stands there during a call."""

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_lock = threading.RLock()
"""Held while a replica is made or its writes are kept, and never while a model runs."""


class Overlay:
    """Stands in for a model's `forward` attribute, and runs each call on a replica that has the changes.

    So threads can share the model, and can read or save it during a call. A submodule or a `forward_*`
    method that is called on its own has the changes too.
    With `batch_statistics`, the BatchNorm layers named in `norms` use each batch's, and keep none.
    """

    def __init__(self, model: nn.Module, norms: Iterable[str]) -> None:
        self.model, self.batch_statistics = model, False
        self.no_statistics = {f"{norm}.{key}": None for norm in norms for key in STATISTICS}
        self._links, self._version = find_links(model), 0
        names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self._places: dict[str, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for key, tensor in (module._parameters | module._buffers).items():
                self._places.setdefault(names.get(id(tensor), ""), []).append((module, key))
        methods = [name for name in dir(type(model)) if name.startswith("forward_")]
        self._entries = [
            *(Entry(self, module, "forward") for module in model.modules()),
            *(Entry(self, model, name) for name in methods if callable(getattr(type(model), name))),
        ]
        for entry in self._entries:
            vars(entry.owner)[entry.name] = entry
        vars(model)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real `forward`, where `inspect.signature` looks."""
        return self._entries[0].__wrapped__

    def changes(self) -> Iterable[Change]:
        """What differs in the next call."""
        raise NotImplementedError

    def tensor(self, name: str) -> Tensor:
        """One of the model's own parameters or buffers."""
        return getattr(*self._places[name][0])

    def replacing(self, tensors: Mapping[str, Tensor | None]) -> Iterator[Change]:
        """The changes that put these in, at every place where the model holds them."""
        for name, tensor in {**tensors, **(self.no_statistics if self.batch_statistics else {})}.items():
            yield from ((module, key, tensor) for module, key in self._places.get(name, ()))

    def detach(self) -> None:
        """Give the modules their own methods back."""
        for entry in self._entries:
            del vars(entry.owner)[entry.name]
            if entry.inner:
                vars(entry.owner)[entry.name] = entry.inner

    def drop_caches(self) -> None:
        """Have the model forget what it derived from its weights, without ever leaving its mode."""
        with _lock, self._replica(self.model, ()) as replica:
            self._version += 1  # so that no call under way brings its caches back
            drop_caches(replica.copies[self.model])
            self._keep(replica)

    def run(self, entry: "Entry", changes: Iterable[Change], args: Any, kwargs: Any) -> Any:
        """Call one of the model's methods under some changes."""
        if not (changes := list(changes)):
            return entry.__wrapped__(*args, **kwargs)
        with self._replica(entry.owner, changes) as replica:
            return getattr(replica.copies[entry.owner], entry.name)(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._entries[0](*args, **kwargs)

    @contextmanager
    def _replica(self, root: nn.Module, changes: Iterable[Change]) -> Iterator[Replica]:
        """What the model's code sets on the replica is kept, unless another call's writes came first."""
        with _lock:
            replica, version = Replica(root, self._links), self._version
        for entry in self._entries:
            if (twin := replica.copies.get(entry.owner)) is not None:
                del vars(twin)[entry.name]
                if entry.inner:
                    vars(twin)[entry.name] = rebound(entry.inner, replica.copies)
        for change in changes:
            replica.replace(*change)
        replica.watch()
        yield replica
        with _lock:
            if version == self._version:
                self._keep(replica)

    def _keep(self, replica: Replica) -> None:
        for table, key, value in replica.writes():
            table[key] = value
            self._version += 1


class Entry:
    """Stands in for a method of one module, and has an overlay run it."""

    def __init__(self, overlay: Overlay, owner: nn.Module, name: str) -> None:
        self.overlay, self.owner, self.name = overlay, owner, name
        self.inner = vars(owner).get(name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real method, where `inspect.signature` looks."""
        return self.inner or getattr(type(self.owner), self.name).__get__(self.owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overlay.run(self, self.overlay.changes(), args, kwargs)
