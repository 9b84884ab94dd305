"""Each structure must lose channels in every layer, and agree with the oracle at other sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import thinner
from benchmarks.cifar_resnet import ResNet
from tests.graph.nets import CheckedCut, Net, conv, weight

IMAGES = (1, 3, 8, 8), (3, 3, 12, 10)
FIXED_IMAGES = (1, 3, 8, 8), (3, 3, 8, 8)
SEQUENCES = (1, 5, 6), (3, 11, 6)


def between(*layers, width=12, out=None):
    return nn.Sequential(conv(3, width, 3), *layers, conv(out or width, 2))


def shuffle(m, x):
    y = m.a(x)
    b, c, h, w = y.shape
    return m.c(m.b(y.view(b, 2, c // 2, h, w).transpose(1, 2).reshape(b, c, h, w)))


def c2f(m, x):
    parts = list(m.a(x).chunk(2, 1))
    for block in (m.b, m.c):
        parts.append(parts[-1] + block(parts[-1]).relu())
    return m.d(torch.cat(parts, 1))


def two_branches(m, x):
    left, right = m.a(x).chunk(2, 1)
    return m.b(left) + m.c(right)


def assembled(m, x):
    a, b = m.a(x), m.b(x)
    y = a.new_zeros(len(a), a.shape[1] + b.shape[1], *a.shape[2:])
    y[:, : a.shape[1]], y[:, a.shape[1] :] = a, b
    return m.c(y)


def packed(m, x):
    lengths = torch.arange(len(x)) % 2 * -1 + x.shape[1]
    y = pack_padded_sequence(m.a(x), lengths, batch_first=True, enforce_sorted=False)
    return m.c(pad_packed_sequence(m.b(y)[0], batch_first=True)[0])


def stepped(m, x):
    state = None
    for step in m.a(x).unbind(1):
        state = m.b(step, state)
    return m.c(state[0] if isinstance(state, tuple) else state)


def recurrent(kind, **options):
    layer = kind(10, 12, batch_first=True, **options)
    width = (layer.proj_size or 12) * (1 + layer.bidirectional)
    return Net(lambda m, x: m.c(m.b(m.a(x))[0]), a=nn.Linear(6, 10), b=layer, c=nn.Linear(width, 2))


def attention(code, **options):
    layer = nn.MultiheadAttention(16, 4, batch_first=True, **options)
    return Net(code, a=nn.Linear(6, 16), b=layer, c=nn.Linear(16, 2))


def cross_attention():
    net = attention(lambda m, x: m.c(m.b(m.a(x), m.k(x), m.v(x))[0]), kdim=10, vdim=14)
    net.k, net.v = nn.Linear(6, 10), nn.Linear(6, 14)
    return net


def einsum_attention(m, x):
    q, k, v = torch.einsum("btc,nchd->nbthd", m.a(x), m.qkv)
    weights = torch.einsum("bthd,bshd->bhts", q, k).softmax(-1)
    return torch.einsum("bhts,bshd,hdo->bto", weights, v, m.out)


class Doubled(nn.Module):
    def forward(self, w):
        return 2 * w.tanh()


def upscaler(memory_format):
    return between(nn.ReLU(), conv(12, 32, 3), nn.PixelShuffle(2), out=8).to(memory_format=memory_format)


def by_hand_pixel_shuffle(order):
    def code(m, x):
        y = m.a(x)
        b, _, h, w = y.shape
        y = (
            y.view(b, -1, 2, 2, h, w)
            if order == "channels first"
            else y.view(b, 2, 2, -1, h, w).movedim(3, 1)
        )
        return m.b(y.permute(0, 1, 4, 2, 5, 3).reshape(b, -1, 2 * h, 2 * w))

    return Net(code, a=conv(3, 32), b=conv(8, 2))


def in_dimensions(layer, norm):
    return nn.Sequential(layer(3, 8, 3), norm(8), nn.ReLU(), layer(8, 10, 2, groups=2), layer(10, 2, 1))


STRUCTURES = {
    "channel shuffle": (lambda: Net(shuffle, a=conv(3, 12), b=conv(12, 12, groups=2), c=conv(12, 2)), IMAGES),
    "ChannelShuffle": (lambda: between(nn.ChannelShuffle(3)), IMAGES),
    "padded channels": (lambda: ResNet(1), ((1, 3, 8, 8), (3, 3, 16, 16))),
    "NHWC flatten": (
        lambda: Net(
            lambda m, x: m.b(m.a(x).permute(0, 2, 3, 1).flatten(1)), a=conv(3, 6), b=nn.Linear(384, 2)
        ),
        FIXED_IMAGES,
    ),
    "view(-1, 400)": (
        lambda: Net(lambda m, x: m.b(m.a(x).view(-1, 400)), a=nn.Conv2d(3, 16, 4), b=nn.Linear(400, 2)),
        FIXED_IMAGES,
    ),
    "chunk into two": (lambda: Net(two_branches, a=conv(3, 12), b=conv(6, 2), c=conv(6, 2)), IMAGES),
    "grouped after concat": (
        lambda: Net(
            lambda m, x: m.d(m.c(torch.cat([m.a(x), m.b(x)], 1))),
            a=conv(3, 8),
            b=conv(3, 16),
            c=conv(24, 12, 3, groups=3),
            d=conv(12, 2),
        ),
        IMAGES,
    ),
    "C2f": (lambda: Net(c2f, a=conv(3, 12), b=conv(6, 6, 3), c=conv(6, 6, 3), d=conv(24, 2)), IMAGES),
    "PixelShuffle": (lambda: upscaler(torch.contiguous_format), IMAGES),
    "PixelShuffle, channels last": (lambda: upscaler(torch.channels_last), IMAGES),
    "pixel shuffle by hand": (lambda: by_hand_pixel_shuffle("channels first"), IMAGES),
    "depth to space by hand": (lambda: by_hand_pixel_shuffle("channels last"), IMAGES),
    "PixelUnshuffle": (lambda: between(nn.PixelUnshuffle(2), out=48), IMAGES),
    "depthwise with a multiplier": (lambda: between(conv(12, 36, 3, groups=12), out=36), IMAGES),
    "glu": (lambda: between(nn.GLU(1), out=6), IMAGES),
    "PReLU": (lambda: between(nn.PReLU(12), conv(12, 12)), IMAGES),
    "InstanceNorm": (lambda: between(nn.InstanceNorm2d(12, affine=True, track_running_stats=True)), IMAGES),
    "InstanceNorm without tensors": (lambda: between(nn.InstanceNorm2d(12)), IMAGES),
    "GroupNorm": (lambda: between(nn.GroupNorm(3, 12)), IMAGES),
    "GroupNorm of single channels": (lambda: between(nn.GroupNorm(12, 12)), IMAGES),
    "GroupNorm without tensors": (lambda: between(nn.GroupNorm(2, 12, affine=False)), IMAGES),
    "LayerNorm without tensors": (
        lambda: nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12, elementwise_affine=False), nn.Linear(12, 2)),
        SEQUENCES,
    ),
    "LayerNorm over a map": (lambda: between(nn.LayerNorm([12, 8, 8])), FIXED_IMAGES),
    "RMSNorm": (lambda: nn.Sequential(nn.Linear(6, 12), nn.RMSNorm(12), nn.Linear(12, 2)), SEQUENCES),
    "Unflatten": (
        lambda: nn.Sequential(nn.Linear(6, 48), nn.Unflatten(1, (12, 2, 2)), nn.ConvTranspose2d(12, 2, 2)),
        ((1, 6), (3, 6)),
    ),
    "transposed": (lambda: between(nn.ConvTranspose2d(12, 10, 4, 2), out=10), IMAGES),
    "transposed, grouped": (lambda: between(nn.ConvTranspose2d(12, 8, 2, groups=2), out=8), IMAGES),
    "transposed, depthwise": (lambda: between(nn.ConvTranspose2d(12, 12, 2, 2, groups=12)), IMAGES),
    "transposed, multiplier": (lambda: between(nn.ConvTranspose2d(12, 24, 2, groups=12), out=24), IMAGES),
    "1-D": (lambda: in_dimensions(nn.Conv1d, nn.BatchNorm1d), ((1, 3, 9), (3, 3, 14))),
    "3-D": (lambda: in_dimensions(nn.Conv3d, nn.BatchNorm3d), ((1, 3, 5, 5, 5), (3, 3, 6, 7, 5))),
    "1-D transposed": (lambda: in_dimensions(nn.ConvTranspose1d, nn.BatchNorm1d), ((1, 3, 9), (3, 3, 14))),
    "reflected padding": (lambda: between(conv(12, 12, 3, padding_mode="reflect")), IMAGES),
    "circular padding": (lambda: between(conv(12, 12, 3, padding_mode="circular")), IMAGES),
    "pools and upsampling": (
        lambda: between(nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.LPPool2d(2, 2)),
        IMAGES,
    ),
    "unpooling": (
        lambda: Net(
            lambda m, x: m.b(F.max_unpool2d(*F.max_pool2d(m.a(x), 2, return_indices=True), 2)),
            a=conv(3, 12),
            b=conv(12, 2),
        ),
        IMAGES,
    ),
    "unfold and fold": (lambda: between(nn.Unfold(3), nn.Tanh(), nn.Fold(8, 3)), FIXED_IMAGES),
    "Fourier transform of maps": (
        lambda: between(
            Net(
                lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.view_as_complex(m.w)),
                w=weight(12, 1, 1, 2),
            )
        ),
        IMAGES,
    ),
    "weight_norm": (lambda: between(parametrizations.weight_norm(conv(12, 12, 3))), IMAGES),
    "old weight_norm": (lambda: between(nn.utils.weight_norm(conv(12, 12, 3))), IMAGES),
    "parametrization": (
        lambda: between(parametrize.register_parametrization(conv(12, 12), "weight", Doubled())),
        IMAGES,
    ),
    "LSTM": (lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True), SEQUENCES),
    "LSTM with a projection": (lambda: recurrent(nn.LSTM, num_layers=2, proj_size=4), SEQUENCES),
    "GRU": (lambda: recurrent(nn.GRU, num_layers=3, bidirectional=True, bias=False), SEQUENCES),
    "RNN": (lambda: recurrent(nn.RNN, num_layers=2, nonlinearity="relu"), SEQUENCES),
    "packed LSTM": (
        lambda: Net(packed, a=nn.Linear(6, 10), b=nn.LSTM(10, 12, bidirectional=True), c=nn.Linear(24, 2)),
        SEQUENCES,
    ),
    "LSTM's last state": (
        lambda: Net(
            lambda m, x: m.b(torch.cat(tuple(m.a(x)[1][0][-2:]), 1)),
            a=nn.LSTM(6, 12, 2, batch_first=True, bidirectional=True),
            b=nn.Linear(24, 2),
        ),
        SEQUENCES,
    ),
    "LSTMCell": (
        lambda: Net(stepped, a=nn.Linear(6, 10), b=nn.LSTMCell(10, 12), c=nn.Linear(12, 2)),
        SEQUENCES,
    ),
    "GRUCell": (
        lambda: Net(stepped, a=nn.Linear(6, 10), b=nn.GRUCell(10, 12), c=nn.Linear(12, 2)),
        SEQUENCES,
    ),
    "MultiheadAttention": (lambda: attention(lambda m, x: m.c(m.b(y := m.a(x), y, y)[0])), SEQUENCES),
    "MultiheadAttention, extra key": (
        lambda: attention(lambda m, x: m.c(m.b(y := m.a(x), y, y, need_weights=False)[0]), add_bias_kv=True),
        SEQUENCES,
    ),
    "cross attention": (cross_attention, SEQUENCES),
    "Transformer": (
        lambda: Net(
            lambda m, x: m.c(m.b(m.a(x), m.a(x)[:, 1:])),
            a=nn.Linear(6, 16),
            b=nn.Transformer(16, 4, 1, 1, 24, batch_first=True),
            c=nn.Linear(16, 2),
        ),
        SEQUENCES,
    ),
    "einsum": (
        lambda: Net(einsum_attention, a=nn.Linear(6, 10), qkv=weight(3, 10, 4, 5), out=weight(4, 5, 2)),
        SEQUENCES,
    ),
    "Bilinear": (
        lambda: Net(
            lambda m, x: m.d(m.c(m.a(x), m.b(x))),
            a=nn.Linear(6, 8),
            b=nn.Linear(6, 9),
            c=nn.Bilinear(8, 9, 10),
            d=nn.Linear(10, 2),
        ),
        SEQUENCES,
    ),
    "one ReLU, in place, twice": (lambda: between(relu := nn.ReLU(True), conv(12, 7), relu, out=7), IMAGES),
    "one head on two maps": (
        lambda: Net(lambda m, x: (m.c(m.a(x)), m.c(m.b(x))), a=conv(3, 8), b=conv(3, 8, 3), c=conv(8, 2)),
        IMAGES,
    ),
    "one layer twice in a row": (lambda: between(layer := conv(12, 12, 3), nn.Tanh(), layer), IMAGES),
    "written into zeros": (lambda: Net(assembled, a=conv(3, 8), b=conv(3, 6), c=conv(14, 2)), IMAGES),
    "mean and max over channels": (
        lambda: Net(
            lambda m, x: m.b((y := m.a(x)) * (y.mean(1, keepdim=True) + y.amax(1, keepdim=True)).sigmoid()),
            a=conv(3, 12),
            b=conv(12, 2),
        ),
        IMAGES,
    ),
    "unit length": (
        lambda: Net(lambda m, x: m.b(F.normalize(m.a(x), dim=1)), a=conv(3, 12), b=conv(12, 2)),
        IMAGES,
    ),
}


def test_bags_of_embeddings():
    model = nn.Sequential(nn.EmbeddingBag(20, 12), nn.Linear(12, 2))
    small = CheckedCut(model, torch.randint(20, (2, 4)), torch.randint(20, (3, 9))).small
    assert small[0].embedding_dim == small[1].in_features < 12


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_fused_encoder_takes_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 2)
    model = Net(
        lambda m, x, pad=None: m.c(m.b(m.a(x), src_key_padding_mask=pad)),
        a=nn.Linear(6, 16),
        b=encoder,
        c=nn.Linear(16, 2),
    )
    x, padding = torch.randn(2, 5, 6), torch.arange(5) >= torch.tensor([[5], [3]])
    small = thinner.prune(model.eval(), x, 0.3)
    with torch.no_grad():
        fused = small(x, padding)
    assert small.a.out_features < 16
    torch.testing.assert_close(fused[~padding], small(x, padding)[~padding])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", STRUCTURES)
def test_every_layer_is_cut_and_the_oracle_agrees(name):
    build, shapes = STRUCTURES[name]
    example, other = map(torch.randn, shapes)
    model = build().eval()
    checked = CheckedCut(model, example, other)
    assert checked.shrunk == {name.rpartition(".")[0] or name for name, _ in model.named_parameters()}
    assert {group.frozen.why for group in checked.graph.groups if group.frozen and group.width > 5} <= {
        "the model's output"
    }
    assert checked.trains(other)
    assert not checked.shims or name in {"view(-1, 400)", "padded channels"}


def test_a_flatten_that_happens_to_accept_larger_images():
    model = Net(lambda m, x: m.b(m.a(x).view(-1, 512)), a=nn.Conv2d(3, 8, 3, padding=1), b=nn.Linear(512, 2))
    checked = CheckedCut(model.eval(), torch.randn(1, 3, 8, 8), torch.randn(3, 3, 8, 8))
    assert checked.shrunk == {"a", "b"}
