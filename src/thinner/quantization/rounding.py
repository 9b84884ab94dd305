"""Rounding weights to the quantizer's grid beforehand, so that the errors cancel on the data.

The quantizer rounds each weight to the nearest step, which costs a pretrained CNN far more than rounding its
activations does. Here each column's error is made up for by the columns after it, as in GPTQ (Frantar et al.,
2023), and the rest of it by the bias. The quantizer then finds the weights on its grid, and leaves them.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from thinner.calibration.moments import damp
from thinner.calibration.statistics import gather
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.torch_private import AnyConv
from thinner.graph import Graph
from thinner.graph.layers import find_layers
from thinner.graph.zeros import sparse_weights

LEVELS = 64
"""Each output's largest weight is so many steps."""
_BLOCK = 128
_NEIGHBOURS = 0.9
"""The correlation taken for the inputs under a depthwise filter."""


def round_weights(
    model: nn.Module, batches: Sequence[Batch], outputs: Outputs, floats: Collection[str]
) -> None:
    """Put the weights of all layers but those in `floats` on the grid, in place."""
    spared, sparse = tuple(f"{name}." for name in floats), sparse_weights(model)
    layers = find_layers(Graph(model, min(batches, key=lambda batch: batch.size)))
    layers = [layer for layer in layers if not layer.weight.startswith(spared)]
    for layer, moments in track(gather(model, layers, batches, outputs).moments.items(), "Rounding weights"):
        before = layer.matrix(model).to(moments.mean, copy=True)
        covariance = damp(moments.inputs.clone(), 0.003, 0.003)
        layer.set_matrix(model, after := rounded(before, covariance, keep_zeros=layer.weight in sparse))
        layer.shift(model, (before - after) @ moments.mean)
    for name, module in model.named_modules():
        if isinstance(module, AnyConv) and _is_depthwise(module) and not f"{name}.".startswith(spared):
            filters = module.weight.detach().flatten(1)
            alike = torch.eye(filters.shape[1]).to(filters).lerp(filters.new_ones(()), _NEIGHBOURS)
            filters = rounded(filters, alike, keep_zeros=f"{name}.weight" in sparse)
            module.weight.detach().copy_(filters.view_as(module.weight))


def _is_depthwise(layer: AnyConv) -> bool:
    return layer.in_channels == layer.groups > 1 and not layer.transposed


def rounded(weight: Tensor, covariance: Tensor, *, keep_zeros: bool = False) -> Tensor:
    """A matrix on each row's grid that is close to `weight` on inputs of this covariance."""
    step = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / LEVELS
    exact = (weight / step).T.contiguous()
    # Each row's largest weight stays where it is, or the grid would move.
    pinned = torch.zeros_like(exact, dtype=torch.bool).scatter_(0, exact.abs().argmax(0, keepdim=True), True)
    if keep_zeros:
        pinned |= exact == 0
    low, high = (torch.where(pinned, exact.round(), end) for end in (-LEVELS, LEVELS))
    root = torch.linalg.cholesky(covariance.double().flip(0, 1)).flip(0, 1)
    feedback = (root / root.diagonal()).T.to(exact).contiguous()
    errors = torch.zeros_like(exact)
    for start in range(0, len(exact), _BLOCK):
        wanted = exact[start : start + _BLOCK] + feedback[start : start + _BLOCK, :start] @ errors[:start]
        for column, row in enumerate(wanted, start):
            row = row + feedback[column, start:column] @ errors[start:column]
            errors[column] = exact[column] - row.round().clamp(low[column], high[column])
    return (exact - errors).round().T * step
