"""Stale Python integers: mended by attribute or by shim so that other inputs work, or else frozen."""

import copy
import functools
import pickle

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlockV2

import thinner
from benchmarks.oracle import TOLERANCE, Oracle
from tests.graph.nets import CheckedCut, Net, conv, cut_unevenly, graph_of
from thinner.graph.edits import plan_of
from thinner.graph.saving.store import load, save

X = torch.randn(1, 5, 6)
OTHERS = [torch.randn(batch, length, 6) for batch in (1, 2, 3, 4, 16) for length in (1, 2, 3, 4, 12, 16)]


class Attention(nn.Module):
    """It keeps its sizes in attributes."""

    def __init__(self, width=16, heads=4):
        super().__init__()
        self.heads, self.size, self.inner = heads, width // heads, width
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        b, n, _ = x.shape
        q, k, v = (
            t.view(b, n, self.heads, self.size).transpose(1, 2) for t in self.qkv(x).split(self.inner, 2)
        )
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(b, n, self.inner))


class TiedToInput(Attention):
    """It takes its heads together to be as wide as its input."""

    def forward(self, x):
        b, n, c = x.shape
        q, k, v = self.qkv(x).reshape(b, n, 3, self.heads, c // self.heads).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(b, n, c))


class Divided(Attention):
    """It derives the size of a head from two attributes."""

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, self.inner // self.heads)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def stack(kind, depth=1):
    return nn.Sequential(nn.Linear(6, 16), *(kind() for _ in range(depth)), nn.Linear(16, 2)).eval()


def through(code, **parts):
    return nn.Sequential(nn.Linear(6, 12), Net(code, **parts), nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 2))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [Attention, Divided])
def test_attributes_are_found(kind, seed):
    checked = CheckedCut(stack(kind, 3), X, *OTHERS[::4], seed=seed)
    assert not checked.shims
    for layer in checked.small[1:4]:
        assert layer.heads < 4
        assert (layer.size, layer.inner) == (4, 4 * layer.heads)


@pytest.mark.parametrize("only", [lambda g: True, lambda g: g.step > 1, lambda g: g.step == 1])
def test_a_shim_holds_for_uneven_cuts_and_other_sizes(only):
    checked = CheckedCut(stack(TiedToInput), X, *OTHERS, only=only)
    assert checked.shims == ["1"]
    assert checked.small[1].heads == checked.small[1].out.in_features // 4
    assert checked.trains(OTHERS[-1])


def test_without_shims_the_group_is_frozen():
    checked = CheckedCut(stack(TiedToInput), X, shims=False)
    assert not checked.shims
    assert "the module's code fixes this size (reshape in 1)" in checked.reasons


def test_attributes_and_a_shim_share_a_module_if_neither_suffices():
    def code(m, x):
        assert x.shape[-1] == m.width
        return x.view(-1, 12).view_as(x)

    checked = CheckedCut(through(code, width=12), X, *OTHERS[::4])
    assert checked.small[1].width == checked.small[0].out_features < 12
    assert checked.shims == ["1"]


def test_a_shimmed_module_works_on_a_path_that_only_larger_inputs_take():
    block = SwinTransformerBlockV2(16, 4, window_size=[4, 4], shift_size=[2, 2])
    model = nn.Sequential(nn.Linear(3, 16), block, nn.Linear(16, 2)).eval()
    checked = CheckedCut(model, torch.randn(1, 2, 2, 3), torch.randn(2, 8, 8, 3))
    assert checked.shims == ["1.attn"]
    assert checked.small[1].attn.num_heads < 4


def like_call_inside(m, x):
    return m.inner(x.reshape(len(x), -1, 12))


@pytest.mark.parametrize(
    "model",
    [
        through(lambda m, x: x.reshape(-1, 12 * x.shape[1]).reshape(x.shape)),
        through(lambda m, x: x.reshape(12 * len(x), -1).reshape(x.shape)),
        through(lambda m, x: x.reshape(len(x), -1, 12).mT.reshape(len(x), -1, x.shape[1]).mT),
        through(like_call_inside, inner=Net(lambda m, x: x.mT.reshape(len(x), -1, x.shape[1]).mT)),
        through(
            lambda m, x: torch.cat([x[..., :4], x[..., 4:]], 2) + F.pad(x, (0, 0, 1, 0))[..., : x.shape[1], :]
        ),
        through(lambda m, x: torch.cat([x[:, :, :4], x[:, :, 4:]], 2) + x.mT[:, :, x.shape[1] - 1 :].mT),
    ],
    ids=[
        "times length",
        "times batch",
        "like call",
        "like call inside",
        "slice to length",
        "slice from length",
    ],
)
def test_no_shim_holds_only_at_the_examples_size(model):
    others = [torch.randn(2, length, 6) for length in range(1, 14)]
    assert CheckedCut(model, torch.randn(1, 7, 6), *others, *OTHERS).small[2].out_features < 10


def test_a_length_is_varied_upwards_if_the_model_takes_no_shorter_one():
    model = through(lambda m, x: x.reshape(-1, 12 * x.shape[1]).reshape(x.shape) + 0 * x[:, 9:10])
    assert CheckedCut(model, torch.randn(1, 10, 6), torch.randn(2, 13, 6)).small[2].out_features < 10


def test_an_attribute_that_equals_a_width_by_chance_stays():
    model = through(lambda m, x: x.view(len(x), -1, m.width)[:, : m.longest], longest=12, width=12)
    checked = CheckedCut(model, X, *OTHERS)
    assert checked.small[1].longest == 12
    assert checked.small[1].width < 12


def test_sizes_from_the_end_are_right_or_frozen():
    model = through(lambda m, x: torch.cat([x[..., -8:-4].tanh(), x[..., -4:], x[..., :-8].relu()], -1))
    for seed in range(3):
        assert CheckedCut(model, X, seed=seed).small[2].out_features < 10


def test_a_fault_in_every_block_freezes_only_its_own_groups():
    blocks = [
        Net(lambda m, x: m.b(checked(m.a(x))), a=nn.Linear(12, 8), b=nn.Linear(8, 12)) for _ in range(30)
    ]

    def checked(y):
        assert y.shape[-1] == 8
        return y.tanh()

    small = CheckedCut(nn.Sequential(nn.Linear(6, 12), *blocks, nn.Linear(12, 2)), X).small
    assert all(block.a.out_features == 8 and block.a.in_features < 12 for block in small[1:-1])


def test_random_draws_do_not_spoil_the_replay():
    def code(m, x):
        x = F.dropout(x + 0 * torch.randn_like(x), 0.5, m.training)
        for _ in range(8):
            x = x.sin() if m.training and torch.rand([]) < 0.5 else x.tanh()
        return x

    assert CheckedCut(through(code).eval(), X).small[0].out_features < 12


def test_a_constant_that_the_code_caches_is_cut_around_and_still_trains():
    @functools.cache
    def order(length):
        return torch.arange(length).flip(0)

    checked = CheckedCut(through(lambda m, x: x[:, order(x.shape[1])]), X)
    assert checked.small[0].out_features < 12
    assert checked.trains(X)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_code_that_branches_on_dtype_is_verified(dtype):
    model = through(lambda m, x: x.clamp(-9, 9) if x.dtype == dtype else x.float().tanh()).to(dtype)
    assert thinner.prune(model, X.to(dtype), 0.25)[0].weight.shape == (9, 6)


def test_batch_statistics_do_not_amplify_rounding_into_a_fault():
    layers = [part for _ in range(25) for part in (conv(8, 8), nn.BatchNorm2d(8, track_running_stats=False))]
    model = nn.Sequential(conv(3, 8), *layers, conv(8, 2))
    graph = graph_of(model, torch.randn(1, 3, 1, 2))
    cut_unevenly(graph)
    assert len(graph.free) == 26


@pytest.fixture(params=[Attention, TiedToInput])
def kind(request):
    return request.param


def assert_same(a, b):
    for x in (X, OTHERS[-1]):
        torch.testing.assert_close(a(x), b(x), rtol=0, atol=0)


def test_copies_stand_alone(kind):
    small = thinner.prune(stack(kind), X, 0.3)
    want = small(X)
    copies = copy.deepcopy(small), pickle.loads(pickle.dumps(small))
    nn.init.zeros_(small[1].out.weight)
    for twin in copies:
        assert torch.equal(twin(X), want)
        assert plan_of(twin) == plan_of(small)


def test_two_plans_compose(kind, tmp_path):
    def twice(model):
        return cut_unevenly(graph_of(thinner.prune(model, X.double(), 0.25), X.double()), seed=1)

    oracle = Oracle(stack(kind, 2), twice)
    assert oracle.small[1].out.in_features < 12
    assert max(oracle.error(lambda m, x=x: m(x)) for x in OTHERS[::4]) < TOLERANCE
    save(oracle.small.float(), tmp_path / "twice")
    assert_same(load(tmp_path / "twice", stack(kind, 2)), oracle.small)


def test_the_result_compiles_whole(kind):
    small = thinner.prune(stack(kind), X, 0.3)
    assert_same(torch.compile(small, backend="eager", fullgraph=True), small)


@pytest.mark.filterwarnings("ignore")
def test_the_result_exports_with_open_sizes(kind):
    small = thinner.prune(stack(kind), X, 0.3)
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(small, (torch.randn(2, 5, 6),), dynamic_shapes=sizes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for x in OTHERS[::4]:
        (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.from_numpy(got), small(x), rtol=1e-4, atol=1e-5)


def test_a_result_without_shims_scripts():
    model = nn.Sequential(
        nn.Linear(6, 16), nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), nn.Linear(16, 2)
    )
    small = thinner.prune(model.eval(), X, 0.3)
    assert small[1].self_attn.num_heads == 3
    torch.testing.assert_close(torch.jit.script(small)(X), small(X))
