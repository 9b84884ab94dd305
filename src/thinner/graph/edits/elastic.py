"""The edits of elastic models and their subnets."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.graph.edits.base import Strict
from thinner.graph.edits.primitives import Drop
from thinner.nn.rescale import Rescale
from thinner.nn.switch import Layout, Switch

MOST_LISTED, MOST_TAPS = 16, 125
"""Limits on the widths that have norms of their own, and on the positions in an elastic kernel."""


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
        stages = [{drop.module: _stand_in(model, drop) for drop in stage} for stage in self.stages]
        Switch(model, self.layout, stages)


def _stand_in(model: nn.Module, drop: Drop) -> nn.Module:
    holder = nn.Sequential(model.get_submodule(drop.module))
    drop.model_copy(update={"module": "0"}).apply(holder)
    return holder[0]


class Downscale(Strict):
    """Have the model scale down the images that it is given."""

    edit: Literal["downscale"] = "downscale"
    scale: Annotated[float, Field(gt=0, lt=1)]

    def apply(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(Rescale(self.scale), with_kwargs=True)
