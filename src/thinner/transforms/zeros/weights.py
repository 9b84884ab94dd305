"""Viewing every layer's weight as (outputs, inputs, *kernel), and counting how many of its values stay."""

from math import ceil
from typing import TypeAlias

import torch
from torch import Tensor, nn

from thinner.graph.layers import Layer

Counts: TypeAlias = dict[Layer, int]
"""How many weights each layer keeps."""
Scores: TypeAlias = dict[Layer, Tensor]
"""How much each weight of each layer matters, with the outputs first. No score is negative."""


def outputs_first(layer: Layer, tensor: Tensor) -> Tensor:
    """View a tensor shaped like the layer's parameter as (outputs, inputs, *kernel), or the other way."""
    return tensor.T if layer.transposed else tensor


def weight_of(layer: Layer, model: nn.Module) -> Tensor:
    """View the layer's weight with the outputs first. Writing to the view changes the model."""
    return outputs_first(layer, model.get_parameter(layer.weight).detach())


def size_of(layer: Layer) -> int:
    """Count the layer's weights."""
    return len(layer.outputs) * len(layer.inputs) * layer.area


def count_at(size: int, sparsity: float, unit: int = 1) -> int:
    """Count the most weights, in whole units and at least one, that leave this share of `size` zero."""
    return max((size - ceil(sparsity * size - 1e-6)) // unit, 1) * unit


def at_least_float32(tensor: Tensor) -> Tensor:
    """Convert a 16-bit tensor to float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
