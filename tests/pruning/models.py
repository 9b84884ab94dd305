"""Tiny classifiers of every kind of structure, and helpers to score them."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from thinner.core.batches import as_example, read_batches
from thinner.graph import Graph
from thinner.pruning import Evidence, score_groups


class Branched(nn.Module):
    """A residual stream, a depthwise layer, a concatenation, a grouped layer and a flattened map."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.block = nn.Sequential(
            nn.Conv2d(8, 10, 1), nn.Conv2d(10, 10, 3, padding=1, groups=10), nn.SiLU(), nn.Conv2d(10, 8, 1)
        )
        self.side = nn.Conv2d(8, 6, 1)
        self.join = nn.Conv2d(14, 8, 1)
        self.grouped = nn.Conv2d(8, 8, 1, groups=2)
        self.head = nn.Linear(8 * 4, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x)
        x = self.grouped(self.join(torch.cat([x, self.side(x).relu()], 1)).relu())
        return self.head(F.max_pool2d(x.relu(), 2).flatten(1))


class Attentive(nn.Module):
    """Four heads and a feed-forward layer on a normalised stream."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 12), nn.LayerNorm(12)
        self.qkv, self.out = nn.Linear(12, 3 * 16), nn.Linear(16, 12)
        self.feed = nn.Sequential(nn.Linear(12, 10), nn.GELU(), nn.Linear(10, 12))
        self.head = nn.Linear(12, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 4)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.head((x + self.feed(x)).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(16, 10, batch_first=True)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0][:, -1])


class Encoder(nn.Module):
    """torch's own transformer layer, behind a weight-normed and a transposed convolution."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 6, 1))
        self.up = nn.ConvTranspose1d(6, 16, 2, stride=2)
        self.layer = nn.TransformerEncoderLayer(16, 4, 10, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.layer(self.up(self.first(x).tanh()).mT).mean(1))


def seeded_model(kind, make_input):
    def build():
        torch.manual_seed(0)
        return kind().eval(), make_input()

    return build


MODELS = {
    "branched": seeded_model(Branched, lambda: torch.randn(6, 3, 4, 4)),
    "attentive": seeded_model(Attentive, lambda: torch.randint(20, (6, 5))),
    "recurrent": seeded_model(Recurrent, lambda: torch.randn(6, 4, 5)),
    "encoder": seeded_model(Encoder, lambda: torch.randn(6, 5, 3)),
}


def mlp(*widths, activation=nn.ReLU, bias=True):
    """Linear layers at the even indices, in float64."""
    torch.manual_seed(0)
    pairs = pairwise(widths)
    layers = [layer for a, b in pairs for layer in (nn.Linear(a, b, bias=bias), activation())]
    return nn.Sequential(*layers[:-1]).double().eval()


def cnn(width=6):
    """Convolution, BatchNorm and ReLU, read by a convolution whose 3 channels are pooled to logits."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, 3, 3, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    with torch.no_grad():
        for tensor in (model[1].weight, model[1].running_var):
            tensor.uniform_(0.5, 1.5)
        for tensor in (model[1].bias, model[1].running_mean):
            tensor.normal_(std=0.3)
    return model.double().eval()


def labelled_images(*sizes):
    """Batches for `cnn`."""
    torch.manual_seed(1)
    return [(torch.randn(size, 2, 4, 4).double(), torch.randint(3, (size,))) for size in sizes]


def evidence_of(model, data, **options):
    """Evidence from exactly these batches."""
    batches = list(read_batches(model, data))
    return Evidence(Graph(model, as_example(model, batches[0])), batches, **options)


def scores(criterion, model, data, **options):
    """The scores of each free group, by name."""
    evidence = evidence_of(model, data, **options)
    return {g.name: values for g, values in score_groups(criterion, evidence, evidence.graph.free).items()}
