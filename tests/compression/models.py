"""Small trained models and their data, made once."""

import copy
from functools import cache
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class Net(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.blocks(F.relu(self.stem(x))).mean((2, 3)))


@cache
def digits():
    """Training batches and test batches, with labels."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(data.images).float()[order, None] / 16, torch.tensor(data.target)[order]
    batches = list(zip(x.split(64), y.split(64), strict=True))
    return batches[:20], batches[20:]


def unlabelled(count=6):
    return [x for x, _ in digits()[0][:count]]


@cache
def _trained():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for x, y in digits()[0] * 6:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def trained():
    return copy.deepcopy(_trained())


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def noise(*shape, batches=4, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for _ in range(batches)]


def transformer(name, **config):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 60}
    return kind(kind.config_class(**sizes | config)).eval()


def sentences(batches=6):
    """Padded batches of several lengths."""
    generator = torch.Generator().manual_seed(2)
    made = []
    for index in range(batches):
        length = 8 + 2 * (index % 3)
        mask = torch.arange(length) < torch.randint(3, length + 1, (16, 1), generator=generator)
        ids = torch.randint(3, 60, (16, length), generator=generator) * mask
        made.append({"input_ids": ids, "attention_mask": mask.long()})
    return made


def same_state(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
