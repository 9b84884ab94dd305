"""A user's own loop, and models to run it on."""

from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.compression.models import digits
from thinner.core.state import seeded

IDS = [method.id for method in thinner.methods("structured")]
KEEPING = [id for id in IDS if "scratch" not in id]
"""The methods that keep the trained weights."""


def step(model, optimizer, run, x, y):
    optimizer.zero_grad()
    run.loss(F.cross_entropy(model(x), y)).backward()
    optimizer.step()


def train(model, method, steps=10, data=None, optimizer=None, **options):
    """Returns the pruner, after its run."""
    data = data or [(x[:16], y[:16]) for x, y in digits()[0]]
    pruner = thinner.Pruner(
        data[0][0][:2], method, **options if "params" in options else {"macs": 0.5} | options
    )
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3)
    with seeded(0), thinner.Run(model, optimizer, [pruner], steps=steps) as run:
        for x, y in islice(cycle(data), steps):
            step(model, optimizer, run, x, y)
    return pruner


class Tangle(nn.Module):
    """A residual sum, a concatenation, a depthwise and a grouped convolution, and no padding to speak of."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.stem, self.left, self.right = unit(1, 8, 3), unit(8, 8), unit(8, 12)
            self.deep = nn.Sequential(unit(20, 20, 3, groups=20), nn.Conv2d(20, 16, 1, bias=False), nn.Tanh())
            self.grouped, self.head = unit(16, 16, 3, groups=2), nn.Linear(16 * 4, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.grouped(self.deep(torch.cat([x + self.left(x), self.right(x)], 1))).flatten(1))


def unit(inputs, outputs, kernel=1, groups=1):
    layers = nn.Conv2d(inputs, outputs, kernel, groups=groups, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    nn.init.uniform_(layers[1].weight, 0.5, 1.5)
    nn.init.uniform_(layers[1].bias, 0.1, 0.5)
    return nn.Sequential(*layers)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())
