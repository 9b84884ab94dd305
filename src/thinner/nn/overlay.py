"""Running a model with some of its parts replaced, while the model itself stays as it is."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from torch import Tensor, nn

from thinner.core.forward import ForwardOverride
from thinner.core.state import drop_caches
from thinner.core.ties import Ties
from thinner.nn.replica import Replica, find_links, rebound

Change: TypeAlias = tuple[nn.Module, str, Any]
"""A module, the name of a tensor, a child or an attribute of it, and what stands there during a call."""

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_lock = threading.RLock()
"""Held while a replica is made or its writes are kept, and never while a model runs."""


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
        """The model that the overlay runs."""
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
