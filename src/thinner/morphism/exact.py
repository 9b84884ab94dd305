"""Morphisms that keep the function: more channels, new layers, larger kernels and parallel branches."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from thinner.core.batches import Batch
from thinner.core.torch_private import AnyBatchNorm
from thinner.graph import Graph, Group, Growth, Value
from thinner.graph.edits import Factor, cut_safely
from thinner.graph.edits.growing import Branch, Enlarge, Insert, Row
from thinner.graph.layers import VIEWS, Layer, read_product
from thinner.morphism.base import Layerwise, Morphism, MorphSite, centred
from thinner.registry import register

NET2NET = "Net2Net: Accelerating Learning via Knowledge Transfer, Chen 2016"
NEURO_CELL = (
    "Deep Learning Architecture Search by Neuro-Cell-based Evolution with Function-Preserving Mutations, "
    "Wistuba 2018"
)

_MOVES = {"cat", "flatten", "mean", "permute", "slice", "squeeze", "transpose", "unsqueeze"}
_KEEPS_SIGN = _MOVES | {name for name in VIEWS if "alpha" not in name}


@register("net2wider", "morphism", paper=NET2NET)
class Net2Wider(Morphism):
    """Copy random units, with their biases and norms, and divide their outgoing weights among the copies.

    A unit is copied wherever its group reaches: through residual sums, concatenations, depthwise layers and
    attention heads. Channels over which a LayerNorm or the like takes a statistic keep it only if all are
    copied equally often, so they grow by the whole part of `factor`.

    Unlike the paper, no unit is copied again before all have been. Its noise, without which copies would
    train alike for ever, is here in how each weight is divided, and so changes nothing. `noise=0` divides
    evenly.
    """

    factor: float = Field(default=1.5, gt=1, le=4)
    noise: float = Field(default=0.5, ge=0, le=1)
    shims: bool = True

    def sites(self, graph: Graph) -> list[MorphSite]:
        return [MorphSite.of_group(group, self._refusal(graph, group)) for group in graph.groups]

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        counts, seed = {site.part: self._counts(site.part) for site in sites}, np.random.randint(2**31)

        def growth() -> Growth:
            return Growth(graph, {g: times for g, times in counts.items() if not g.frozen}, self.noise, seed)

        wide, _ = cut_safely(graph, growth, shims=self.shims)
        for site in sites:
            site.refusal = str(site.part.frozen or "")
        return wide

    def _refusal(self, graph: Graph, group: Group) -> str:
        if not group.exact and self.factor < 2:
            return "a norm takes a statistic over these channels, which only a factor of 2, 3 or 4 keeps"
        for op, sink in group.sinks:
            facts = graph.facts[op]
            if not sink.statistic and (not facts.macs or all(s.value.from_input for s in facts.sinks)):
                return f"{op.name} in {op.module!r} sums over these channels, and has no weight to divide"
        return ""

    def _counts(self, group: Group) -> NDArray[np.int64]:
        """Draw how often each unit occurs in the wider group."""
        wanted = max(round(group.width * self.factor), group.width + 1)
        times, further = divmod(wanted, group.width) if group.exact else (int(self.factor), 0)
        return times + (np.random.permutation(group.width) < further)


class _Inserting(Layerwise):
    kernel: Literal[1, 3, 5, 7] | None = None
    """The size of a new convolution. By default 3, or 1 along the axes where the layer after it has 1."""

    def kernel_before(self, old: Factor) -> list[int]:
        return [self.kernel or (3 if side > 1 else 1) for side in old.kernel]


@register("net2deeper", "morphism", paper=NET2NET)
class Net2Deeper(_Inserting):
    """Put an identity layer and a ReLU between a ReLU and the layer that reads it.

    Given data, a model with BatchNorm gets one in between, with gamma = sqrt(var + eps) and beta = mean.
    Pooling, reshapes and concatenation may lie between the old ReLU and the layer. Other activations are
    refused, since applying them twice is not applying them once.
    """

    separable: bool = False

    def refusal(self, graph: Graph, layer: Layer, old: Factor) -> str:
        if self.separable and max(self.kernel_before(old), default=1) == 1:
            return "a separable layer needs a kernel larger than 1"
        weights = (trace.tensors[layer.weight] for trace in graph.traces if layer.weight in trace.tensors)
        for op in (op for weight in weights for op in weight.readers):
            if source := _not_rectified(op.inputs[0]):
                return f"its input comes from {source}, and only a ReLU can be repeated"
        return ""

    def edit(self, layer: Layer, old: Factor, norm: bool) -> Insert:
        width, kernel = old.inputs, self.kernel_before(old)
        layers: list[Any] = [centred(width, width, kernel, groups=width)] if self.separable else []
        layers.append(centred(width, width, [1] * len(kernel) if self.separable else kernel, bias=not norm))
        layers += ["norm", "relu"] if norm else ["relu"]
        return Insert(module=layer.name, row=Row(layers=layers))

    def initialise(self, new: Any, old: Any) -> None:
        for layer in new.inserted[:-1]:
            if isinstance(layer, AnyBatchNorm):
                layer.weight.fill_((1 + layer.eps) ** 0.5)
                continue
            if isinstance(layer, nn.Linear):
                nn.init.eye_(layer.weight)
            else:
                nn.init.dirac_(layer.weight, layer.groups)
            if layer.bias is not None:
                layer.bias.zero_()


@register("insert-skip", "morphism", paper=NEURO_CELL)
class InsertSkip(_Inserting):
    """Give a layer x + f(x) in place of x, where the last layer of f starts at zero.

    Here f is a layer no wider than the old one, a ReLU and a 1x1 layer. The paper's is one convolution.
    """

    def edit(self, layer: Layer, old: Factor, norm: bool) -> Insert:
        kernel, hidden = self.kernel_before(old), min(old.inputs, old.outputs)
        first = centred(old.inputs, hidden, kernel, bias=not norm)
        last = centred(hidden, old.inputs, [1] * len(kernel))
        layers: list[Any] = [first, "norm", "relu", last] if norm else [first, "relu", last]
        return Insert(module=layer.name, row=Row(layers=layers, skip=True))

    def initialise(self, new: Any, old: Any) -> None:
        new.inserted[0].reset_parameters()
        new.inserted[-1].weight.zero_()


def _not_rectified(value: Value) -> str:
    """Name what stands between a value and a ReLU before it, or return "" if nothing does."""
    if not (op := value.producer):
        return "the model's input"
    if op.name in ("relu", "relu6") or (op.name == "hardtanh" and op.args["min_val"] == 0):
        return ""
    if op.name not in _KEEPS_SIGN and "pool" not in op.name:
        return op.name
    return next(filter(None, map(_not_rectified, op.inputs if op.name == "cat" else op.inputs[:1])), "")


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


@register("separable-morph", "morphism", paper=NEURO_CELL)
class SeparableMorph(Morphism):
    """Deepen by a Dirac depthwise and an identity pointwise layer, or widen what a depthwise layer reads.

    In widening, the depthwise kernels are copied with their channels, and only the weights of the pointwise
    layer after them are divided. `net2wider` does the same where it meets such a pair.
    """

    how: Literal["deepen", "widen"] = "deepen"
    factor: float = Field(default=1.5, gt=1, le=4)
    kernel: Literal[3, 5, 7] = 3

    @property
    def operator(self) -> Morphism:
        """The plain morphism that does the work."""
        if self.how == "widen":
            return Net2Wider(factor=self.factor)
        return Net2Deeper(separable=True, kernel=self.kernel)

    def sites(self, graph: Graph) -> list[MorphSite]:
        sites = self.operator.sites(graph)
        if self.how == "widen":
            products = filter(None, map(read_product, graph.traces[0].ops))
            inputs = (graph.axes[p.x][1] for p in products if 1 < p.groups == p.x.shape[1])
            read = {group for axis in inputs for group in graph.groups_on(axis)}
            for site in sites:
                site.refusal = site.refusal or ("" if site.part in read else "no depthwise layer reads them")
        return sites

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        return self.operator.apply(graph, sites, batches)
