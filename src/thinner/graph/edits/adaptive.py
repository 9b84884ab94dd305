"""The edits that let a model choose its size as it runs: an elastic model's switch, or a router."""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.core.state import seeded
from thinner.core.weights import device_of, dtype_of
from thinner.graph.edits.base import Reach, Strict
from thinner.graph.edits.primitives import Drop
from thinner.nn.rescale import Rescale
from thinner.nn.routers import ROUTERS, Cascade, RoutedModule, check_static
from thinner.nn.switch import Layout, Switch

MOST_LISTED, MOST_TAPS = 16, 125
"""Limits on the widths that have norms of their own, and on the positions in an elastic kernel."""
MOST_BRANCHES = 4096
"""The limit on a router's stations, times the items of any list among its sizes, such as dilations."""
_MOST_ITEMS, _MOST_VALUES = 64, 2**28
"""Limits on what stands in for a station's output."""


class MakeElastic(Strict):
    """Let a model run as any subnet of a layout."""

    edit: Literal["elastic"] = "elastic"
    layout: Layout
    stages: list[list[Drop]]
    """For each stage, the edits that would drop its last blocks."""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        layout = self.layout
        if len(layout.listed) > MOST_LISTED or len(set(layout.norms)) < len(layout.norms):
            raise ValueError("too many norms are asked for")
        if not all(0 < share < 1 for share in (*layout.listed, *layout.resolutions)):
            raise ValueError("a width or a resolution is no share")
        for sizes in (*layout.groups.values(), *layout.kernels.values()):
            if not sizes or sizes != sorted(set(sizes), reverse=True) or sizes[-1] < 1:
                raise ValueError("sizes are not positive and falling")
        if sum(sizes[0] for sizes in layout.groups.values()) > sum(map(len, layout.axes)):
            raise ValueError("the groups have more units than the axes have positions")
        return self

    def apply(self, model: nn.Module) -> None:
        for name, sizes in self.layout.kernels.items():
            kernel = model.get_parameter(f"{name}.weight").shape[2:]
            if set(kernel) != {sizes[0]} or kernel.numel() > MOST_TAPS:
                raise ThinnerError(f"{name} has no elastic kernel of size {sizes[0]}")
        stages = [{drop.module: drop.stand_in(model) for drop in stage} for stage in self.stages]
        Switch(model, self.layout, stages)


class Downscale(Strict):
    """Have the model scale down the images that it is given."""

    edit: Literal["downscale"] = "downscale"
    scale: Annotated[float, Field(gt=0, lt=1)]

    def apply(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(Rescale(self.scale), with_kwargs=True)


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
