"""Tiny float64 models in which no weight is zero or one, and so none hides a fault."""

import torch
from torch import nn

from benchmarks.cifar_resnet import Block
from tests.graph import nets
from tests.graph.nets import conv
from thinner.core.state import seeded


class Net(nets.Net):
    def forward(self, x):
        return self.code(self, x)


def lively(model):
    with seeded(0), torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and tensor.ndim == 1:
                tensor.uniform_(*(0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3))
    return model.double().eval()


def resnet():
    """Two stages. The second has only a block that pads its shortcut's channels."""
    with seeded(0):
        return lively(
            Net(
                lambda m, x: m.head(m.two(m.one(m.stem(x))).mean((2, 3))),
                stem=nn.Sequential(conv(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
                one=nn.Sequential(Block(4, 4), Block(4, 4)),
                two=nn.Sequential(Block(4, 8, stride=2)),
                head=nn.Linear(8, 3),
            )
        )


def mixed():
    """A residual sum, a concatenation, a depthwise and a dilated layer, and a flatten."""

    def code(m, x):
        a = m.norm(m.a(x)).relu()
        both = torch.cat([(a + m.b(a)).relu(), m.c(a).relu()], 1)
        return m.head(m.pool(m.pointwise(m.depthwise(both)).relu()).flatten(1))

    with seeded(0):
        layers = {"a": conv(3, 4, 3), "norm": nn.BatchNorm2d(4), "b": conv(4, 4, 3, bias=False)}
        layers |= {"c": nn.Conv2d(4, 6, 3, padding=2, dilation=2), "pool": nn.AdaptiveMaxPool2d(2)}
        layers |= {
            "depthwise": conv(10, 10, 3, groups=10),
            "pointwise": conv(10, 6),
            "head": nn.Linear(24, 3),
        }
        return lively(Net(code, **layers))


def images(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape or (2, 3, 6, 6), dtype=torch.float64, generator=generator)


def labelled(batches=4):
    """The class is the brightest colour."""
    inputs = images(16 * batches, 3, 1, 1) + images(16 * batches, 3, 6, 6) / 2
    return list(zip(inputs.split(16), inputs.mean((2, 3)).argmax(1).split(16), strict=True))


def gap(child, parent, x=None):
    """The largest difference, by default on inputs of another size than the example's."""
    x = images(3, 3, 9, 7) if x is None else x
    with torch.no_grad():
        return float((child(x) - parent(x)).abs().max())


def weights(model):
    return sum(p.numel() for p in model.parameters())
