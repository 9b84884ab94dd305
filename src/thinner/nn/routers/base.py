"""How a router takes part in a model's own `forward`, while every module keeps its name and its type."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinner.core.batches import MASK
from thinner.core.errors import ThinnerError
from thinner.nn.routers.station import Pending, Station

NAME = "thinner_router"
"""The attribute under which a model holds its router."""
FAR = 1e4
"""Beyond every score, and within the range of float16."""


class Threshold(nn.Module):
    """The one setting of a router. The higher it is, the less work is done."""

    value: Tensor

    def __init__(self, value: float) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor(value))

    def forward(self, scores: Tensor) -> Tensor:
        """True where the work is to be done."""
        return scores > self.value

    @property
    def density(self) -> float:
        """The share of the parts that run, if the value is the share to skip."""
        return 1 - float(self.value)


def count_of(total: int, density: float) -> int:
    """A share of so many parts, rounded up, and at least one."""
    return max(1, math.ceil(round(total * density, 4)))


@dataclass
class Trip:
    """What a router remembers during one call of the model. Each thread has its own."""

    router: "Router"
    mask: Tensor | None
    notes: dict[Any, Any] = field(default_factory=dict)


_trip: ContextVar[Trip | None] = ContextVar("trip", default=None)


class Router(nn.Module):
    """Holds all that a method adds to a model. It starts by letting all of the work be done."""

    branches: ClassVar[bool] = True
    """Whether the ops that run depend on the input."""
    counts: ClassVar[bool] = False
    """Whether the threshold is a share of parts to skip for every input, rather than a score."""

    def __init__(self, model: nn.Module, stations: Sequence[Station]) -> None:
        super().__init__()
        self.stations = tuple(stations)
        self.threshold = Threshold(0.0 if self.counts else -FAR)
        self.tutor: Callable[[int, Pending], Any] | None = None
        """Stands in for `visit` while a method trains the model."""
        names = list(inspect.signature(model.forward).parameters)
        self._mask_at = names.index(MASK) if MASK in names else len(names)

    def run(self, call: Pending) -> Any:
        """Answer a call of the whole model."""
        return call()

    def visit(self, index: int, call: Pending) -> Any:
        """Answer a call of one station."""
        return call()

    def forward(self, x: Any) -> Any:
        """Nothing: a model that is a `Sequential` calls all of its children."""
        return x

    @property
    def trip(self) -> Trip | None:
        """None if a part of the model has been called on its own."""
        trip = _trip.get()
        return trip if trip and trip.router is self else None

    @property
    def mask(self) -> Tensor | None:
        """The padding mask that the model was given."""
        return trip.mask if (trip := self.trip) else None

    def install(self, model: nn.Module) -> None:
        """Take over the calls of the model and of the stations."""
        for index, station in enumerate(self.stations):
            module = model.get_submodule(station.module)
            vars(module)["forward"] = Detour(module, station, self, index)
        vars(model)["forward"] = Detour(model, Station(""), self, None)
        model.add_module(NAME, self)
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):  # or its layers would get rows of unequal length
                module.use_nested_tensor = False

    def enter(self, call: Pending) -> Any:
        """Begin and end a trip."""
        if self.branches and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            raise ThinnerError(
                "The model chooses its path for each input, and an exported file would keep only the path of "
                "the example. Serve it from PyTorch with thinner.save and thinner.load, or use "
                "thinner.compress, whose results export."
            )
        mask = call.args[self._mask_at] if self._mask_at < len(call.args) else call.kwargs.get(MASK)
        token = _trip.set(Trip(self, mask if isinstance(mask, Tensor) and mask.ndim == 2 else None))
        try:
            return self.run(call)
        finally:
            _trip.reset(token)


class Detour:
    """Stands in for a module's `forward` attribute, and hands each call to a router."""

    def __init__(self, module: nn.Module, station: Station, router: Router, index: int | None) -> None:
        self.module, self.station, self.router, self.index = module, station, router, index
        self.earlier = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real `forward`, where `inspect.signature` looks."""
        return self.earlier or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        router, call = self.router, Pending(self.station, self.module, self.__wrapped__, args, kwargs)
        return router.enter(call) if self.index is None else (router.tutor or router.visit)(self.index, call)


def router_of(model: nn.Module) -> Any:
    """The router of an adaptive model, or None."""
    return None if isinstance(model, torch.jit.ScriptModule) else model._modules.get(NAME)


def check_static(model: nn.Module) -> None:
    """Refuse an adaptive model, for work that takes one run to show all of it."""
    if any(map(router_of, model.modules())):
        raise ThinnerError(
            "The model is adaptive already, so no one run shows all of it. Work on the original and make "
            "that adaptive last. thinner.recalibrate sets an adaptive model to another budget."
        )
