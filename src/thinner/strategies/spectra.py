"""The singular values of the matrix that a layer's form splits."""

import numpy as np
import torch

from thinner.graph.layers import Layer
from thinner.strategies.context import StrategyContext
from thinner.transforms.lowrank import SpatialSplit


def spectrum(context: StrategyContext, layer: Layer) -> tuple[np.ndarray, int]:
    """Of the plain weights, largest first, with the length of the matrix's longer side."""
    matrix = layer.matrix(context.graph.model).cpu().double()
    if context.offer.forms[layer] is SpatialSplit:  # (output, column) by (input, row)
        matrix = matrix.unflatten(1, (-1, layer.window.kernel[1])).mT.flatten(0, 1)
    return torch.linalg.svdvals(matrix).numpy(), max(matrix.shape)
