"""Small models, and ways to look at their zeros."""

import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.compression.models import Net, digits


def fresh(width=8):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Net(width)


def labelled(count=3, size=32):
    return [(x[:size], y[:size]) for x, y in digits()[0][:count]]


def weights(model):
    return [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def sparsity_of(tensors):
    return sum(int((t == 0).sum()) for t in tensors) / sum(t.numel() for t in tensors)


class Loop:
    """A user's own loop, on two linear layers."""

    def __init__(self, method, sparsity=0.8, steps=12, *, rate=0.05, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
        self.x, self.y = torch.randn(64, 16), torch.randint(8, (64,))
        self.optimizer = torch.optim.SGD(self.model.parameters(), rate, momentum=0.9, weight_decay=0.01)
        self.hook = thinner.Sparsifier(self.x, sparsity, method, data=[(self.x, self.y)], **options)
        self.run = thinner.Run(self.model, self.optimizer, [self.hook], steps=steps)
        self.weight, self.masks = self.model[0].weight, self.hook.masks

    @property
    def live(self):
        return self.masks.live(self.masks.layers[0])

    @property
    def counts(self):
        return list(self.masks.counts.values())

    def backward(self):
        self.optimizer.zero_grad()
        self.run.loss(F.cross_entropy(self.model(self.x), self.y)).backward()

    def step(self, count=1):
        for _ in range(count):
            self.backward()
            self.optimizer.step()
        return self
