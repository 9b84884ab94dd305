"""The layers that read the channels: where their inputs can be reached, and what some units add to them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinner.calibration.consumers import columns_of
from thinner.calibration.taps import Taps, input_rows, positions
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.outputs import outputs_on
from thinner.core.torch_private import child_table
from thinner.graph import Graph
from thinner.graph.layers import Layer, find_layers
from thinner.structured.channels import CandidateUnits, Slices, at_positions


class DenseReader(NamedTuple):
    """A dense layer, and the units along its input."""

    layer: Layer
    slices: Slices

    @property
    def dim(self) -> int:
        """The axis of its input and its output that holds the channels."""
        return _dim(self.layer)


def readers(channels: CandidateUnits, axes: Sequence[Slices]) -> list[DenseReader]:
    """Pick those of the slices that belong to dense layers."""
    layers = {layer.weight: layer for layer in find_layers(channels.graph)}
    return [DenseReader(layers[slices.tensor], slices) for slices in axes if slices.tensor in layers]


def is_module(graph: Graph, layer: Layer) -> bool:
    """Tell whether the layer is a module of its own, from one tensor to one, which hooks can watch."""
    return all(
        op.module == layer.name
        and not child_table(graph.model.get_submodule(op.module))
        and len(op.call.inputs) == len(op.call.outputs) == 1
        and op.call.inputs[0].ndim == op.call.outputs[0].ndim > 1
        and np.array_equal(graph.units(graph.axes[op.call.inputs[0]][_dim(layer)]), graph.units(layer.inputs))
        for op in layer.ops
    )


def contributions(
    model: nn.Module, found: Sequence[DenseReader], chosen: Tensor, batches: Sequence[Batch]
) -> dict[Layer, Tensor]:
    """Average what the chosen units add to each layer's output, for the layers where that is not zero.

    For a channel that is constant, it is all that the channel does, but for the borders of a padded layer.
    """
    means: dict[Layer, list[Tensor]] = defaultdict(list)

    def note(layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        y = compute()
        if layer.window.kernel:
            rows = input_rows(layer, x.mean(0, keepdim=True), torch.arange(positions(layer, y[:1])))
        else:
            rows = x.reshape(-1, x.shape[-1])
        means[layer].append(rows.mean(0))
        return y

    stays = 1.0 - chosen.float()
    inputs = {layer: (at_positions(stays, at.units) == 0).nonzero()[:, 0].cpu() for layer, at in found}
    with Taps(model, [layer for layer in inputs if len(inputs[layer])], note):
        outputs_on(model, batches)
    shifts: dict[Layer, Any] = {}
    for layer, _ in found:
        matrix, columns = layer.matrix(model), columns_of(layer, inputs[layer])
        mean = torch.stack(means[layer] or [matrix.new_zeros(matrix.shape[1])]).mean(0)
        shifts[layer] = matrix[:, columns].to(mean) @ mean[columns]
    agreed = zip(shifts, broadcast([shift.cpu() for shift in shifts.values()]), strict=True)
    return {layer: shift.to(chosen.device) for layer, shift in agreed if shift.any()}


def _dim(layer: Layer) -> int:
    return 1 if layer.window.kernel else -1
