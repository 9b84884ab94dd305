"""Morphisms that insert new layers, which start as the identity."""

from typing import Any, Literal

from torch import nn

from thinner.core.torch_private import AnyBatchNorm
from thinner.graph import Graph, Op, Value
from thinner.graph.edits import Factor
from thinner.graph.edits.growing import Insert, Row
from thinner.graph.layers import VIEWS, Layer
from thinner.morphism.layerwise import Layerwise, centred
from thinner.morphism.wider import NET2NET
from thinner.registry import register

NEURO_CELL = (
    "Deep Learning Architecture Search by Neuro-Cell-based Evolution with Function-Preserving Mutations, "
    "Wistuba 2018"
)

_MOVES = {"cat", "flatten", "mean", "permute", "slice", "squeeze", "transpose", "unsqueeze"}
_KEEPS_SIGN = _MOVES | {name for name in VIEWS if "alpha" not in name}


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
    if _is_relu(op):
        return ""
    if op.name not in _KEEPS_SIGN and "pool" not in op.name:
        return op.name
    return next(filter(None, map(_not_rectified, op.inputs if op.name == "cat" else op.inputs[:1])), "")


def _is_relu(op: Op) -> bool:
    return op.name in ("relu", "relu6") or (op.name == "hardtanh" and op.args["min_val"] == 0)
