"""Preparing a model for a precision: evening out its channels, and rounding so that errors cancel.

Rounding each weight to its nearest value costs a pretrained CNN far more than rounding its activations does.
Here each column's error is made up for by the columns after it, as in GPTQ (Frantar et al., 2023), and the
remainder by the bias. A back end's quantizer then finds the weights already on its grid, and keeps them.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from thinner.calibration.statistics import gather
from thinner.core.batches import Batch
from thinner.core.linalg import damp, reversed_cholesky
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import evaluating, sandbox
from thinner.core.torch_private import AnyConv
from thinner.core.weights import Ties
from thinner.graph import Graph
from thinner.graph.layers import find_layers
from thinner.graph.zeros import sparse_weights
from thinner.nn import Factorized
from thinner.quantization.precision import Precision

_BLOCK = 128
_NEIGHBOUR_CORRELATION = 0.9
"""The correlation that is assumed between the inputs under a depthwise filter."""
_SHARE = 0.6
"""How much of the evening out goes to the activations. The rest spares the next factor's weights."""


def round_model(
    model: nn.Module,
    precision: Precision,
    batches: Sequence[Batch],
    outputs: Outputs,
    floats: Collection[str],
) -> None:
    """Round the weights of all layers but those in `floats`, in place and with error feedback."""
    skipped, sparse = tuple(f"{name}." for name in floats), sparse_weights(model)
    layers = find_layers(Graph(model, min(batches, key=lambda batch: batch.size)))
    layers = [layer for layer in layers if not layer.weight.startswith(skipped)]
    for layer, moments in track(gather(model, layers, batches, outputs).moments.items(), "Rounding weights"):
        before = layer.matrix(model).to(moments.mean, copy=True)
        covariance = damp(moments.inputs.clone(), 0.003, 0.003)
        after = round_with_feedback(before, covariance, precision, keep_zeros=layer.weight in sparse)
        layer.set_matrix(model, after)
        layer.shift(model, (before - after) @ moments.mean)
    for name, module in model.named_modules():
        if isinstance(module, AnyConv) and _is_depthwise(module) and not f"{name}.".startswith(skipped):
            filters = module.weight.detach().flatten(1)
            taps = filters.shape[1]
            covariance = filters.new_full((taps, taps), _NEIGHBOUR_CORRELATION).fill_diagonal_(1)
            keep_zeros = f"{name}.weight" in sparse
            filters = round_with_feedback(filters, covariance, precision, keep_zeros=keep_zeros)
            module.weight.detach().copy_(filters.view_as(module.weight))


def _is_depthwise(layer: AnyConv) -> bool:
    return layer.in_channels == layer.groups > 1 and not layer.transposed


def round_with_feedback(
    weight: Tensor, covariance: Tensor, precision: Precision, *, keep_zeros: bool = False
) -> Tensor:
    """Return a matrix in this precision that acts nearly as `weight` does on inputs of this covariance."""
    scales = precision.scales(weight)
    unit = scales.amax(1, keepdim=True)
    # Each group's largest weight takes no feedback, or the group's scale would change.
    pinned = weight.abs() == precision.peaks(weight)
    if keep_zeros:
        pinned |= weight == 0
    # From here on the shapes are (inputs, outputs), and each output is in units of its largest scale.
    exact, steps, pinned = (matrix.T.contiguous() for matrix in (weight / unit, scales / unit, pinned))
    root = reversed_cholesky(covariance.double())
    feedback = (root / root.diagonal()).T.to(exact).contiguous()
    errors = torch.zeros_like(exact)
    for start in range(0, len(exact), _BLOCK):
        block = exact[start : start + _BLOCK] + feedback[start : start + _BLOCK, :start] @ errors[:start]
        for column, wanted in enumerate(block, start):
            own, step = exact[column], steps[column]
            wanted = wanted + feedback[column, start:column] @ errors[start:column]
            wanted = torch.where(pinned[column], own, wanted)
            errors[column] = own - precision.nearest(wanted / step) * step
    return precision.nearest((exact - errors) / steps).T * scales


def equalize(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Cross-layer equalization: rescale the channels between factors in place, so one range suits all."""
    places = Ties(model).places

    def can_rescale(factor: nn.Module) -> bool:
        return isinstance(factor, nn.Linear | AnyConv) and len(places.get(factor.weight, ())) == 1

    rows: list[Any] = [module for module in model.modules() if isinstance(module, Factorized)]
    links = [link for row in rows for link in pairwise(row) if all(map(can_rescale, link))]
    if not links:
        return
    peaks: dict[nn.Module, Tensor] = {}

    def watch(factor: nn.Module, args: Any, output: Tensor) -> None:
        channels = output.movedim(-1 if isinstance(factor, nn.Linear) else 1, 0).flatten(1)
        peaks[factor] = peaks.get(factor, 0) + channels.float().pow(4).mean(1)

    with sandbox(model), evaluating(model), ExitStack() as hooks:
        for first, _ in links:
            hooks.enter_context(first.register_forward_hook(watch))
        for batch in batches:
            batch.run(model)
    for first, second in links:
        if first in peaks:
            _rescale(first.weight.detach(), second, peaks[first] ** 0.25)


def _rescale(first: Tensor, second: Any, peak: Tensor) -> None:
    reader = second.weight.detach()
    if getattr(second, "groups", 1) > 1:  # each channel's filter has a scale of its own
        scale = peak
    else:
        reader = reader.transpose(0, 1)
        scale = peak**_SHARE / reader.flatten(1).norm(dim=1) ** (1 - _SHARE)
    scale = torch.where(scale.isfinite() & (scale > 0), scale / scale.nanmedian(), 1).clamp(1e-4, 1e4)
    first.movedim(0, -1).div_(scale)
    reader.movedim(0, -1).mul_(scale)
