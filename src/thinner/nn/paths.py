"""Layers that run beside a skip connection, or beside each other."""

import torch
from torch import Tensor, nn


class Residual(nn.Sequential):
    """Layers in a row whose output is added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for layer in self:
            y = layer(y)
        return x + y


class Branches(nn.Module):
    """Layers that read one input, and whose outputs are concatenated along `dim`."""

    def __init__(self, layers: list[nn.Module], dim: int) -> None:
        super().__init__()
        self.layers, self.dim = nn.ModuleList(layers), dim

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self.layers], self.dim)
