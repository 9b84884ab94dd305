"""A layer that runs as a product of thinner layers."""

from torch import nn


class Factorized(nn.Sequential):
    """A low-rank layer: plain linear or convolutional layers in a row, of which only the last has a bias."""
