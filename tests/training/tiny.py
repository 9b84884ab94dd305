"""Models and data small enough to train in a fraction of a second."""

import torch
import torch.nn.functional as F
from torch import nn

from thinner.core.state import seeded


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.norm(self.conv(x)), inplace=True)


class Net(nn.Module):
    def __init__(self, width, classes=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.early = Block(width)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.late = Block(2 * width)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, x):
        return self.head(self.dropout(self.late(self.down(self.early(self.stem(x)))).mean((2, 3))))


def cnn(width=4, seed=0, classes=4):
    with seeded(seed):
        return Net(width, classes).eval()


def mlp(seed=0):
    with seeded(seed):
        return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.Tanh(), nn.Linear(8, 4)).eval()


def images(batches=4, size=16, seed=0):
    """Each class has a colour of its own, under noise."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (batches * size,), generator=generator)
    colours = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]])
    inputs = colours[labels][..., None, None] + 0.7 * torch.randn(len(labels), 3, 4, 4, generator=generator)
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def bert(width=16, layers=2, seed=0):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = BertConfig(vocab_size=30, num_attention_heads=2, num_labels=3, initializer_range=0.3, **sizes)
    with seeded(seed):
        return BertForSequenceClassification(config).eval()


def sentences(batches=3, size=8, length=6):
    """Padded on the right. The label follows from the first token."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 30, (batches, size, length), generator=generator)
    masks = (
        torch.arange(length) < torch.randint(3, length + 1, (batches, size, 1), generator=generator)
    ).long()
    return [
        {"input_ids": ids * mask, "attention_mask": mask, "labels": ids[:, 0] % 3}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(model, saved):
    state = model.state_dict()
    return state.keys() == saved.keys() and all(torch.equal(state[name], saved[name]) for name in saved)


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@torch.no_grad()
def accuracy(model, data):
    return float(torch.cat([model(x).argmax(1) == y for x, y in data]).float().mean())
