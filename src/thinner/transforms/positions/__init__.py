"""The ways to shrink that leave the weights and give them fewer positions to work on."""

from thinner.transforms.positions.resolution import Crop, Resolution
from thinner.transforms.positions.tokens import TokenMerging

__all__ = ["Crop", "Resolution", "TokenMerging"]
