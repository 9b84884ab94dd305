"""Morphisms that rearrange a layer's filters: into a larger kernel, or into two parallel layers."""

from math import prod
from typing import Any

from pydantic import Field

from thinner.graph import Graph
from thinner.graph.edits import Factor
from thinner.graph.edits.growing import Branch, Enlarge
from thinner.graph.layers import Layer
from thinner.morphism.deeper import NEURO_CELL
from thinner.morphism.layerwise import Layerwise
from thinner.registry import register


@register("widen-kernel", "morphism", paper=NEURO_CELL)
class WidenKernel(Layerwise):
    """Pad a convolution's kernel with `margin` zeros a side, and its input with margin * dilation more."""

    margin: int = Field(default=1, ge=1, le=8)

    def refusal(self, graph: Graph, layer: Layer, old: Factor) -> str:
        return "" if old.kernel else "a linear layer has no kernel"

    def edit(self, layer: Layer, old: Factor, norm: bool) -> Enlarge:
        gain = prod(side + 2 * self.margin for side in old.kernel) - layer.area
        size = gain * old.outputs * old.inputs // old.groups
        return Enlarge(module=layer.name, margins=[self.margin] * len(old.kernel), size=size)


@register("branch", "morphism", paper=NEURO_CELL)
class SplitInBranches(Layerwise):
    """Split a layer's filters between two parallel layers, and concatenate their outputs.

    Nothing is gained yet, but later morphisms can change each half on its own.
    """

    def refusal(self, graph: Graph, layer: Layer, old: Factor) -> str:
        return "" if old.groups == 1 and old.outputs > 1 else "it is grouped, or has one filter"

    def edit(self, layer: Layer, old: Factor, norm: bool) -> Branch:
        halves = (old.outputs + 1) // 2, old.outputs // 2
        return Branch(module=layer.name, parts=[old.model_copy(update={"outputs": n}) for n in halves])

    def initialise(self, new: Any, old: Any) -> None:
        for name, whole in old.named_parameters():
            for layer, half in zip(new.layers, whole.tensor_split(2), strict=True):
                layer.get_parameter(name).requires_grad_(whole.requires_grad).copy_(half)
