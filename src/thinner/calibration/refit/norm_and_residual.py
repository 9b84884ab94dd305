"""Following a layer's output through a BatchNorm and a residual sum, after which the refit compares it."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor, nn

from thinner.core.weights import named_tensors
from thinner.graph import Op, Trace, Value
from thinner.graph.layers import Layer, sole_reader


class Boundary(NamedTuple):
    """The first tensor that goes into a module, or comes out of it."""

    module: str
    entering: bool


class NormAndResidual(NamedTuple):
    """The steps by which a layer's output y becomes norm(y) + skip. Either may be absent."""

    norm: Op | None
    skip: Boundary | None
    """Where the other operand of the sum can be seen before the layer runs."""

    @classmethod
    def of(cls, layer: Layer, trace: Trace, modules: Container[str]) -> "NormAndResidual":
        """Follow the layer's output for as long as only one op reads it. Only `modules` can be watched."""
        (op,) = layer.ops
        norm, reader = None, sole_reader(op.outputs[0])
        if reader and layer.mean:
            norm, reader = reader, sole_reader(reader.outputs[0])
        return cls(norm, _skip(layer, reader, norm or op, trace, modules) if reader else None)

    def affine(self, model: nn.Module, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that the norm applies to each column of `like`."""
        if not self.norm:
            return torch.ones_like(like[0]), torch.zeros_like(like[0])
        tensors, args = named_tensors(model), self.norm.args
        mean, variance, scale, shift = (
            tensors[args[key].name].detach().to(like) if args[key] and args[key].name else default
            for key, default in (("running_mean", 0.0), ("running_var", 1.0), ("weight", 1.0), ("bias", 0.0))
        )
        scale = scale / (variance + args["eps"]) ** 0.5
        return torch.as_tensor(scale), torch.as_tensor(shift - scale * mean)


def _skip(layer: Layer, add: Op, branch: Op, trace: Trace, modules: Container[str]) -> Boundary | None:
    """Find a module boundary at which the other operand of `add` can be seen before the layer runs."""
    if add.name != "add" or add.args.get("alpha") != 1 or len(add.inputs) != 2:
        return None
    a, b = add.inputs
    other = b if _comes_from(a, branch) else a
    shape = layer.ops[0].outputs[0].shape
    if a.shape != b.shape or (a.shape != shape if layer.window.kernel else a.shape[-1] != shape[-1]):
        return None
    now = trace.ops.index(layer.ops[0])
    for call in (call for call in trace.calls if call.module in modules):
        for entering, values, moment in ((True, call.inputs, call.start), (False, call.outputs, call.stop)):
            if moment <= now and values[:1] == [other] and trace.call_counts[call.module] == 1:
                return Boundary(call.module, entering)
    return None


def _comes_from(value: Value, op: Op) -> bool:
    while value.producer and value.producer is not op and len(value.producer.inputs) == 1:
        value = value.producer.inputs[0]
    return value.producer is op
