"""Tiny models, and ways to give them a router without training."""

import torch
from torch import nn

import thinner
from thinner.calibration.sample import draw
from thinner.core.outputs import Outputs
from thinner.core.state import clone, seeded
from thinner.dynamic.builder import RouterBuilder
from thinner.dynamic.make_adaptive import attach, read_method
from thinner.graph import Graph
from thinner.graph.edits.substitutions import fold_norms
from thinner.nn.routers import router_of

LOGITS = {"output": "logits"}


class Block(nn.Module):
    def __init__(self, width, norm=nn.Identity):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm = norm(width)

    def forward(self, x):
        return (x + self.conv2(self.norm(self.conv1(x)).relu())).relu()


def resnet(blocks=4, norm=nn.Identity):
    with seeded(0):
        stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        body = nn.Sequential(*(Block(8, norm) for _ in range(blocks)))
        return nn.Sequential(stem, body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()


def images(rows=16, size=8, seed=0):
    with seeded(seed):
        return 2 * torch.randn(rows, 3, 1, 1) + torch.randn(rows, 3, size, size)


class Encoder(nn.Module):
    """Of torch's own layers, with a mask of positions by positions beside the one for padding."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, tokens, attention_mask):
        far = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(3)
        states = self.encoder(self.embed(tokens), far, attention_mask == 0)
        return self.head(states[:, 0]).log_softmax(-1)


def sentences(rows=16, length=6, name="tokens"):
    with seeded(0):
        mask = (torch.arange(length) < torch.randint(3, length + 1, (rows, 1))).long()
        return {name: torch.randint(1, 20, (rows, length)) * mask, "attention_mask": mask}


@torch.no_grad()
def routed(model, batch, method, outputs=LOGITS, **options):
    """A copy with the method's router, as it is before training."""
    with seeded(0):
        sample = draw(model, [batch])
        counted = Outputs.infer(sample.example.run(model), sample.example, outputs)
        model = fold_norms(model, [sample.example])

        def shrink(shares):
            return thinner.compress(model, [batch], macs=0.7 * shares[0], runtime=lambda *_: 1e-3).model

        builder = RouterBuilder(Graph(clone(model), sample.example), sample, counted, shrink)
        attach(read_method(method, options, steps=1), builder, model)
    return builder.model


@torch.no_grad()
def stirred(model):
    """The model, with noise on its router's weights so that inputs take different paths."""
    with seeded(1):
        for parameter in router_of(model).parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model
