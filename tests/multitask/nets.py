"""Small backbones, and tasks that a few steps can learn."""

import torch
from torch import nn

from benchmarks.cifar_resnet import Block
from thinner.core.state import seeded


class Net(nn.Module):
    """A stem, and two stages of residual blocks."""

    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.early = Block(width, width)
        self.late = nn.Sequential(Block(width, 2 * width, stride=2), Block(2 * width, 2 * width))
        self.fc, self.num_classes = nn.Linear(2 * width, 5), 5

    def forward(self, x):
        return self.fc(self.late(self.early(self.norm(self.conv(x)).relu_())).mean((2, 3)))


def net(seed=0, width=4):
    with seeded(seed):
        model = Net(width)
        for _ in range(3):
            model(torch.randn(8, 3, 6, 6))
        return model.eval()


def images(count=16, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(count, 3, 1, 1, generator=random) + torch.randn(count, 3, 6, 6, generator=random) / 2


def colour(x):
    """Three classes: the brightest channel."""
    return x.mean((2, 3)).argmax(1)


def bright(x):
    """Two classes."""
    return (x.mean((1, 2, 3)) > 0).long()


def batches(label, count=2, seed=0):
    return [(x, label(x)) for x in images(16 * count, seed).split(16)]


def both(x):
    return {"colour": colour(x), "bright": bright(x)}


X = images(4, seed=9)
