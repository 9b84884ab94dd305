"""A model with every structure that a switch must follow, and elastic models made once."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.compression.models import Block, noise
from thinner.core.state import seeded


class Varied(nn.Module):
    """A 7x7 kernel, a concatenation, a depthwise 5x5, residual blocks, and a flattened map."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 8, 7, padding=3), nn.Conv2d(3, 4, 1)
        self.depthwise, self.norm = nn.Conv2d(12, 12, 5, padding=2, groups=12), nn.BatchNorm2d(12)
        self.join, self.blocks = nn.Conv2d(12, 8, 1, stride=2), nn.Sequential(Block(8), Block(8))
        self.head = nn.Linear(32, 6)

    def forward(self, x):
        x = self.norm(self.depthwise(torch.cat([self.left(x), self.right(x)], 1).relu()))
        return self.head(F.adaptive_avg_pool2d(self.blocks(self.join(x).relu()), 2).flatten(1))


def varied():
    with seeded(0):
        return Varied().double().eval()


def images():
    return [x.double() for x in noise(16, 3, 8, 8, batches=2)]


@cache
def _elastic(method):
    return thinner.make_elastic(varied(), images(), steps=3, widths=(0.5, 0.75), method=method).model


def elastic(method):
    return copy.deepcopy(_elastic(method))
