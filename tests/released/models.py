"""Tiny seeded models with their data. Any change here changes the pinned results."""

import torch
from torch import nn

CLASSES = 5


def batches(count=8, seed=1):
    """Labelled 8x8 images, 16 to a batch. Each class has a colour and a texture."""
    looks, noise = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    means = torch.randn(CLASSES, 3, 1, 1, generator=looks) + torch.randn(CLASSES, 3, 8, 8, generator=looks)
    labels = torch.randint(CLASSES, (16 * count,), generator=noise)
    images = means[labels] + torch.randn(len(labels), 3, 8, 8, generator=noise)
    return list(zip(images.split(16), labels.split(16), strict=True))


def image():
    return batches(1, seed=2)[0][0][:1]


def layer(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = layer(width, width)
        self.second = layer(width, width)[:2]

    def forward(self, x):
        return (x + self.second(self.first(x))).relu()


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = layer(3, width, stride=2)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, CLASSES)

    def features(self, x):
        return self.blocks(self.stem(x)).mean((2, 3))

    def forward(self, x):
        return self.head(self.features(x))


@torch.no_grad()
def classifier(width=16):
    """A residual network that predicts its labels. Its head is solved for, as training would not repeat."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Classifier(width)
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.weight.uniform_(0.2, 1.5)  # so that no two channels matter alike
                norm.bias.uniform_(0, 0.5)
                norm.momentum = 1.0
    model.blocks[1].second[1].weight *= 0.3
    images, labels = map(torch.cat, zip(*batches(), strict=True))
    model(images)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 0.1
    features = nn.functional.pad(model.eval().features(images).double(), (0, 1), value=1)
    targets = 8 * (nn.functional.one_hot(labels).double() - 1 / CLASSES)
    solved = torch.linalg.solve(features.T @ features + torch.eye(width + 1), features.T @ targets)
    model.head.weight.copy_(solved[:-1].T)
    model.head.bias.copy_(solved[-1])
    return model


def untrained(width=8):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return Classifier(width).eval()


def perceptron():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
        ).eval()


def rows():
    """Unlabelled batches for `perceptron`."""
    return list(torch.randn(256, 16, generator=torch.Generator().manual_seed(1)).split(32))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 4
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)
        self.feed = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, 4)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(self.norm(x))


def transformer():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(40, 16), Attending(), nn.Linear(16, 4)).eval()


def tokens():
    """Unlabelled batches for `transformer`."""
    return list(torch.randint(40, (128, 6), generator=torch.Generator().manual_seed(1)).split(32))
