"""Folding BatchNorms into the layers before them, and parametrizations such as `weight_norm` into weights."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from thinner.core.batches import Batch
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.ties import Ties
from thinner.core.torch_private import AnyBatchNorm
from thinner.graph import Trace, record
from thinner.graph.channels import protected_by
from thinner.graph.edits.parametrized import Unparametrize, computes_weights
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import Fold

NEGLIGIBLE = torch.finfo(torch.float32).tiny ** 0.5
"""The product of two smaller numbers is subnormal, which many processors handle a hundred times slower."""

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def fold_norms(model: nn.Module, batches: Sequence[Batch], protected: Collection[str] = ()) -> nn.Module:
    """Return a copy with its BatchNorms folded and the same eval outputs, or the model if none can be."""
    edits = [
        edit
        for edit in _foldable(model, [record(model, batch) for batch in batches])
        if not any(name.startswith((f"{edit.layer}.", f"{edit.norm}.")) for name in protected)
    ]
    if not edits:
        return model
    folded = clone(model)
    try:
        apply_edits(folded, [*edits])
        for edit in edits:
            values = _fused(model.get_submodule(edit.layer), model.get_submodule(edit.norm))
            for parameter, value in zip(folded.get_submodule(edit.layer).parameters(), values, strict=True):
                parameter.detach().copy_(value.masked_fill(value.abs() < NEGLIGIBLE, 0))
        return folded if same_outputs(outputs_on(folded, batches), outputs_on(model, batches)) else model
    except Exception:  # the model's code reads the norm's attributes
        return model


def _foldable(model: nn.Module, traces: Sequence[Trace]) -> list[Fold]:
    """Return the pairs that always run together, and beside which no norm waits for another path."""
    pairs = [list(_pairs(model, trace)) for trace in traces]
    ran = [{call.module for call in trace.calls} for trace in traces]
    norms = {name for name, module in model.named_modules() if isinstance(module, AnyBatchNorm)}
    idle = norms.difference(*ran)
    return [
        pair
        for pair in pairs[0]
        if all(
            pair in found or seen.isdisjoint((pair.layer, pair.norm))
            for found, seen in zip(pairs, ran, strict=True)
        )
        and not any(name.startswith(pair.layer[: pair.layer.rfind(".") + 1]) for name in idle)
    ]


def _pairs(model: nn.Module, trace: Trace) -> Iterator[Fold]:
    for op in trace.ops:
        if op.name != "batch_norm" or not (source := op.inputs[0].producer):
            continue
        x = op.inputs[0]
        layer, norm = model.get_submodule(source.module), model.get_submodule(op.module)
        weight = trace.tensors.get(f"{source.module}.weight")
        if (
            type(layer) in _LAYERS
            and isinstance(norm, AnyBatchNorm)
            and norm.running_mean is not None
            and (norm.affine or layer.bias is not None)  # or the model would gain parameters
            and (x.ndim == 2 or not isinstance(layer, nn.Linear))
            and x.readers == [op]
            and not x.returned
            and trace.call_counts[source.module] == trace.call_counts[op.module] == 1
            and weight
            and len(weight.readers) == 1
        ):
            yield Fold(layer=source.module, norm=op.module)


def _fused(layer: Any, norm: Any) -> Iterator[Tensor]:
    tensors = (layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    wide: list[Any] = [tensor if tensor is None else tensor.double() for tensor in tensors]
    weight, bias, mean, variance, scale, shift = wide
    return map(Tensor.detach, fuse_conv_bn_weights(weight, bias, mean, variance, norm.eps, scale, shift))


def fold_parametrizations(
    model: nn.Module, batches: Sequence[Batch], ignore: str | Iterable[str] = ()
) -> nn.Module:
    """Return a copy with plain weights and the same eval outputs, or the model if there is no such copy.

    A module stays as it is if it is ignored, shares a parameter, or would gain parameters.
    """
    protected, ties = protected_by(model, ignore), Ties(model)
    modules = {
        name: module
        for name, module in model.named_modules()
        if computes_weights(module)
        and not any(ties.is_shared(p) or key in protected for key, p in module.named_parameters(name))
    }
    if names := [name for name, module in modules.items() if _is_no_larger_when_folded(module)]:
        folded = clone(model)
        apply_edits(folded, [Unparametrize(module=name) for name in names])
        with suppress(Exception):  # the model's code reads the parts of a weight
            if same_outputs(outputs_on(folded, batches), outputs_on(model, batches)):
                return folded
    return model


def _is_no_larger_when_folded(module: nn.Module) -> bool:
    folded = clone(module)
    Unparametrize(module="").apply(folded)
    return sum(p.numel() for p in folded.parameters()) <= sum(p.numel() for p in module.parameters())
