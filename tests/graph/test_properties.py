"""Random networks from the op families, cut unevenly and held against the oracle; and planted faults."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.graph.nets import CheckedCut, Net, conv, weight
from thinner.graph.edits import surgery
from thinner.graph.flow import RULES

WIDTHS = (8, 12, 16, 24)


def grouped(r, c):
    return conv(c, n := r.choice(WIDTHS), r.choice((1, 3)), groups=r.choice((1, 2, 4))), n


def depthwise(r, c):
    return conv(c, n := c * r.choice((1, 2)), 3, groups=c), n


def transposed(r, c):
    return nn.ConvTranspose2d(c, n := r.choice(WIDTHS), 3, padding=1, groups=r.choice((1, 2))), n


def pointwise(r, c):
    return r.choice((nn.ReLU(), nn.GELU(), nn.PReLU(c), nn.MaxPool2d(3, 1, 1), nn.Dropout2d())), c


def norm(r, c):
    layer_norm = Net(lambda m, x: m.norm(x.movedim(1, 3)).movedim(3, 1), norm=nn.LayerNorm(c))
    return r.choice((nn.BatchNorm2d(c), nn.GroupNorm(2, c), nn.InstanceNorm2d(c, affine=True), layer_norm)), c


def residual(r, c):
    body, n = chain(r, c, 2)
    return Net(lambda m, x: x + m.back(m.body(x)), body=body, back=conv(n, c)), c


def concat(r, c):
    (a, left), (b, right) = grouped(r, c), grouped(r, c)
    return Net(lambda m, x: torch.cat([m.a(x), x, m.b(x)], 1), a=a, b=b), left + c + right


def gated(r, c):
    split = r.choice((lambda y: F.glu(y, 1), lambda y: torch.mul(*y.chunk(2, 1))))
    return Net(lambda m, x: split(m.a(x)), a=conv(c, 2 * (n := r.choice(WIDTHS)))), n


def excited(r, c):
    return Net(
        lambda m, x: x * m.b(m.a(x.mean((2, 3)))).sigmoid()[..., None, None],
        a=nn.Linear(c, 6),
        b=nn.Linear(6, c),
    ), c


def shuffled(r, c):
    by_hand = Net(lambda m, x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))
    return r.choice((by_hand, nn.ChannelShuffle(2))), c


def rescaled(r, c):
    return nn.Sequential(conv(c, 32), nn.PixelShuffle(2), conv(8, 6), nn.PixelUnshuffle(2)), 24


def padded(r, c):
    return Net(lambda m, x: F.pad(x, (0, 0, 0, 0, 4, 4)) + m.a(x), a=conv(c, c + 8)), c + 8


def on_tokens(code, **parts):
    def forward(m, x):
        return code(m, x.flatten(2).mT).mT.unflatten(2, x.shape[2:])

    return Net(forward, **parts)


def attention(r, c):
    def code(m, x):
        q, k, v = m.qkv(x).unflatten(2, (3, -1, 4)).permute(2, 0, 3, 1, 4)
        return m.out(mix(q, k, v).transpose(1, 2).flatten(2))

    mix = r.choice((F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v))
    return on_tokens(code, qkv=nn.Linear(c, 48), out=nn.Linear(16, n := r.choice(WIDTHS))), n


def contracted(r, c):
    return Net(lambda m, x: torch.einsum("bchw,oc->bohw", x, m.w), w=weight(n := r.choice(WIDTHS), c)), n


def recurrent(r, c):
    layer = r.choice((nn.LSTM, nn.GRU))(c, 8, r.choice((1, 2)), batch_first=True, bidirectional=True)
    return on_tokens(lambda m, x: m.layer(x)[0], layer=layer), 16


FAMILIES = (
    grouped,
    depthwise,
    transposed,
    pointwise,
    norm,
    residual,
    concat,
    gated,
    excited,
    shuffled,
    rescaled,
    padded,
    attention,
    contracted,
    recurrent,
)


def chain(r, width, depth):
    layers = []
    for _ in range(depth):
        layer, width = r.choice(FAMILIES)(r, width)
        layers.append(layer)
    return nn.Sequential(*layers), width


def checked_cut(body, width, seed):
    model = nn.Sequential(conv(3, 16), body, conv(width, 2)).eval()
    return CheckedCut(model, torch.randn(1, 3, 3, 3), torch.randn(3, 3, 4, 5), seed=seed)


@pytest.mark.parametrize("seed", range(60))
def test_random_networks_agree_with_the_oracle(seed):
    torch.manual_seed(seed)
    checked = checked_cut(*chain(random.Random(seed), 16, 5), seed)
    assert len(checked.shrunk) >= 3
    assert "values differ" not in checked.reasons, "verification had to catch a rule's mistake"
    assert checked.trains(torch.randn(2, 3, 4, 4))


def reversed_concat(flow):
    parts = [flow.axes(value) for value in flow["tensors"]]
    flow.emit([None, np.concatenate([axes[1] for axes in reversed(parts)]), None, None])


def interleaved_glu(flow):
    channels = flow.axes()[1]
    flow.tie(channels[::2], channels[1::2])
    flow.emit([None, channels[::2], None, None])


def strided_pixel_shuffle(flow):
    quarters = np.split(flow.axes()[1], 4)
    flow.tie(*quarters)
    flow.emit([None, quarters[0], None, None])


def unshuffled(flow):
    flow.tie(*np.split(flow.axes()[1], 2))
    flow.emit(flow.axes())


def passes_channels(flow):
    flow.emit(flow.axes())


def two_maps(m, x):
    return torch.cat([x, m.a(x)], 1)


PLANTED = {
    "cat": (reversed_concat, lambda: (Net(two_maps, a=conv(16, 16)), 32)),
    "glu": (interleaved_glu, lambda: (nn.GLU(1), 8)),
    "pixel_shuffle": (strided_pixel_shuffle, lambda: (nn.PixelShuffle(2), 4)),
    "channel_shuffle": (unshuffled, lambda: (nn.ChannelShuffle(2), 16)),
    "softmax": (passes_channels, lambda: (nn.Softmax(1), 16)),
    "roll": (passes_channels, lambda: (Net(lambda m, x: x.roll(1, 1)), 16)),
}


@pytest.mark.parametrize("op", PLANTED)
def test_a_planted_fault_is_caught(op, monkeypatch):
    rule, build = PLANTED[op]
    monkeypatch.setitem(RULES, op, rule)
    assert "values differ" in checked_cut(*build(), seed=0).reasons
    monkeypatch.setattr(surgery, "verify", lambda small, cut: [])
    with pytest.raises(AssertionError, match="the oracle disagrees"):
        checked_cut(*build(), seed=0)


def test_a_fault_behind_zeros_is_caught(monkeypatch):
    """A block that starts as nothing, as with a zero scale, hides any mistake from the real weights."""
    monkeypatch.setitem(RULES, "roll", passes_channels)
    model = Net(lambda m, x: x + m.b(m.a(x).roll(1, 1)), a=nn.Linear(6, 12), b=nn.Linear(12, 6))
    nn.init.zeros_(model.b.weight)
    with pytest.raises(thinner.ThinnerError, match="values differ"):
        thinner.prune(model, torch.randn(2, 6), 0.3)
