"""The edit that makes a model adaptive."""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.core.state import seeded
from thinner.core.weights import device_of, dtype_of
from thinner.graph.edits.base import Reach, Strict
from thinner.nn.routers import ROUTERS, Cascade, RoutedModule, check_static

MOST_BRANCHES = 4096
"""The limit on a router's stations, times the items of any list among its sizes, such as dilations."""
_MOST_ITEMS, _MOST_VALUES = 64, 2**28
"""Limits on what stands in for a station's output."""


class Route(Strict):
    """Give the model a router, which takes over the calls of some modules. Its weights are yet to be set."""

    edit: Literal["route"] = "route"
    router: str
    stations: list[RoutedModule] = Field(max_length=MOST_BRANCHES)
    sizes: dict[str, Reach | Annotated[list[Reach], Field(max_length=4096)]] = Field(default={})

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.router not in ROUTERS:
            raise ValueError(f"there is no router {self.router!r:.40}")
        longest = max((len(size) for size in self.sizes.values() if isinstance(size, list)), default=1)
        if len(self.stations) * longest > MOST_BRANCHES:
            raise ValueError(f"a router has at most {MOST_BRANCHES:,} branches")
        for station in self.stations:
            values = math.prod(abs(size or 1) for size in (station.zeros or ()))
            if not station.module or (station.length or 0) > _MOST_ITEMS or values > _MOST_VALUES:
                raise ValueError("a station has no name, or too large an output")
        return self

    def size_in(self, model: nn.Module) -> int:
        """Return the number of the router's weights, without making them."""
        modules = {model.get_submodule(station.module) for station in self.stations}
        if len(modules) < len(self.stations):
            raise ThinnerError("a module is more than one station")
        if ROUTERS[self.router] is Cascade:
            return int(self.sizes["copies"]) * _weights(model)  # type: ignore[arg-type]
        with torch.device("meta"):
            return _weights(ROUTERS[self.router](model, self.stations, **self.sizes))

    def apply(self, model: nn.Module) -> None:
        check_static(model)
        with seeded(0):
            router = ROUTERS[self.router](model, self.stations, **self.sizes)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            router.requires_grad_(False)
        router.to(device_of(model), dtype_of(model)).train(model.training).install(model)


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
