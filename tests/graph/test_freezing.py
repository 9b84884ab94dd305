"""What the record cannot show to be safe stays whole, with its reason, and the rest is still cut."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import thinner
from tests.graph.nets import CheckedCut, Net, graph_of, weight
from thinner.core.errors import DataError
from thinner.graph import record
from thinner.graph.flow import RULES

X = torch.randn(2, 6)


def around(code, width=12, **parts):
    """`code` works on a first hidden layer. A second one has nothing to do with it."""
    return nn.Sequential(
        nn.Linear(6, 12), Net(code, **parts), nn.Linear(width, 10), nn.Tanh(), nn.Linear(10, 2)
    ).eval()


def assert_only_second_layer_is_cut(checked, reason):
    assert checked.small[0].out_features == 12
    assert checked.small[2].out_features < 10
    assert reason in checked.reasons


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    return x**3


@torch.library.custom_op("tests::only_float32", mutates_args=())
def only_float32(x: Tensor) -> Tensor:
    return x @ torch.ones(12, 12).triu()


def branch(m, x):
    return x.relu() if x.abs().max() < 10 else x.flip(1)


def branch_on_a_copy(m, x):
    copy = torch.zeros(len(x) + 1, x.shape[1], dtype=x.dtype)
    copy[1:] = x
    return x.relu() if copy.abs().max() < 10 else x.flip(1)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (branch, "may branch on data"),
        (branch_on_a_copy, "may branch on data"),
        (lambda m, x: x * float(x.detach().numpy()[0, 3]), "Python reads its values (numpy in 1)"),
        (lambda m, x: x * x.tolist()[0][3], "Python reads its values (tolist in 1)"),
        (lambda m, x: cube(x), "no rule says how channels cross this op (tests::cube in 1)"),
        (lambda m, x: x.softmax(1), "softmax in 1"),
        (lambda m, x: x.roll(1, 1), "roll in 1"),
        (lambda m, x: x.cumsum(1), "cumsum in 1"),
        (lambda m, x: x * x[:, 3, None], "select in 1"),
        (lambda m, x: x * x[:, 3:4], "slice in 1"),
        (lambda m, x: x[:, torch.arange(12).flip(0)], "index in 1"),
        (lambda m, x: x * x.argmax(1, keepdim=True), "argmax in 1"),
        (lambda m, x: x * torch.tensor([1.0, 2] * 6), "neither a parameter nor a buffer"),
        (lambda m, x: x + torch.arange(x.shape[1]), "arange in 1"),
        (lambda m, x: torch.fft.fft(x).real, "_fft_r2c in 1"),
        (lambda m, x: x / x.shape[-1], "follows a width (div in 1)"),
        (lambda m, x: x / torch.tensor(float(x.shape[-1])), "values differ"),
        (lambda m, x: x * (x.sum(1, keepdim=True) / torch.tensor(x.shape[-1]) > 0), "values differ"),
        (lambda m, x: x if x.shape[-1] == 12 else -x, "another path"),
    ],
)
def test_the_group_is_frozen_with_its_reason(code, reason):
    assert_only_second_layer_is_cut(CheckedCut(around(code), X, 100 * X, torch.randn(5, 6)), reason)


@pytest.mark.parametrize(("form", "reason"), [(float, "follows a width"), (torch.tensor, "values differ")])
def test_a_width_that_matters_only_in_training_is_frozen(form, reason):
    checked = CheckedCut(around(lambda m, x: x / 2 / form(x.shape[-1]) if m.training else x / 2), X)
    assert_only_second_layer_is_cut(checked, reason)


@pytest.mark.parametrize("as_buffer", [True, False])
def test_state_for_the_next_call_keeps_its_meaning(as_buffer):
    def delayed(m, x):
        before, m.state = m.state, x.mean(0).detach()
        return m.now(x) + m.then(before)

    model = around(delayed, now=nn.Linear(12, 12), then=nn.Linear(12, 12))
    (model[1].register_buffer if as_buffer else model[1].__setattr__)("state", torch.zeros(12).double())
    checked = CheckedCut(model, X, -X, X + 1)
    assert (checked.small[0].out_features < 12) == as_buffer


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_checkpointed_parts_are_cut():
    model = around(
        lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
        a=torch.jit.script(nn.Linear(12, 8)),
        b=nn.Linear(8, 12),
    )
    small = thinner.prune(model, X, 0.25)
    assert small[1].a.weight.shape == (6, 9)
    assert small.train()(X).requires_grad


def test_a_buffer_of_integers_is_frozen():
    model = around(lambda m, x: x * m.counts)
    model[1].register_buffer("counts", torch.arange(12))
    assert_only_second_layer_is_cut(CheckedCut(model, X), "a tensor of torch.int64")


def test_a_rule_lets_channels_cross_a_custom_op(monkeypatch):
    monkeypatch.setitem(RULES, "tests::cube", None)

    @thinner.op_rule("tests::cube")
    def _(flow):
        flow.einsum("...->...")

    assert CheckedCut(around(lambda m, x: cube(x)), X).small[0].out_features < 12


def test_a_rule_that_raises_is_named(monkeypatch):
    monkeypatch.setitem(RULES, "tests::cube", lambda flow: flow.einsum("abc->abc"))
    with pytest.raises(thinner.ThinnerError, match=r"rule for op 'tests::cube' failed in module '1'"):
        thinner.prune(around(lambda m, x: cube(x)), X, 0.3)


def test_an_op_without_a_float64_kernel_does_not_stop_the_rest():
    small = thinner.prune(around(lambda m, x: only_float32(x)), X, 0.3)
    assert (small[0].out_features, small[2].out_features) == (12, 7)


def optional_branch():
    return Net(
        lambda m, x, more=False: m.out(m.body(m.extra(m.a(x)) if more else m.a(x))),
        a=nn.Linear(6, 12),
        extra=nn.Linear(12, 12),
        body=nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 8)),
        out=nn.Linear(8, 2),
    )


def test_what_could_feed_an_unused_layer_is_frozen():
    checked = CheckedCut(optional_branch(), X, (X, True))
    assert checked.shrunk == {"body.0", "body.2"}
    assert "'extra.weight', which no example uses" in checked.reasons


def test_an_extra_example_frees_it():
    assert CheckedCut(optional_branch(), X, extra=[(X, True)]).shrunk == {
        "a",
        "extra",
        "body.0",
        "body.2",
        "out",
    }


def test_what_could_meet_an_unused_buffer_is_frozen():
    model = around(lambda m, x: x * m.scale if len(x) > 4 else x.relu())
    model[1].register_buffer("scale", torch.ones(12))
    assert_only_second_layer_is_cut(
        CheckedCut(model, X, torch.randn(5, 6)), "'1.scale', which no example uses"
    )


def test_a_head_that_only_training_uses_is_cut_with_the_rest():
    model = Net(
        lambda m, x: (m.b(y := m.a(x)), m.aux(y)) if m.training else m.b(m.a(x)),
        a=nn.Linear(6, 12),
        b=nn.Linear(12, 2),
        aux=nn.Linear(12, 2),
    )
    checked = CheckedCut(model.eval(), X)
    assert checked.shrunk == {"a", "b", "aux"}
    assert checked.trains(X)


@pytest.mark.parametrize("table", ["parameter", "ids"])
def test_a_table_sliced_to_the_length_keeps_all_positions(table):
    def code(m, x):
        positions = (
            m.table[: x.shape[1]] if table == "parameter" else F.embedding(m.ids[: x.shape[1]], m.table)
        )
        return m.b(m.a(x) + positions)

    model = Net(code, a=nn.Linear(6, 12), table=weight(40, 12), b=nn.Linear(12, 2))
    model.register_buffer("ids", torch.arange(40))
    checked = CheckedCut(model, torch.randn(1, 7, 6), torch.randn(2, 40, 6))
    assert len(checked.small.table) == 40
    assert checked.small.table.shape[1] < 12


def test_the_default_scale_of_attention_freezes_the_size_of_keys():
    model = Net(
        lambda m, x: m.out(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x))),
        **{name: nn.Linear(6, 8) for name in "qkv"},
        out=nn.Linear(8, 2),
    )
    checked = CheckedCut(model, torch.randn(1, 5, 6))
    assert checked.shrunk == {"v", "out"}
    assert "scale of attention" in checked.reasons


def test_groups_under_a_norm_are_marked_as_renormalising():
    model = nn.Sequential(
        nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 9), nn.BatchNorm1d(9), nn.Linear(9, 2)
    )
    assert {group.name: group.exact for group in graph_of(model, X).free} == {"0": False, "2": True}


def test_a_wrong_example_names_the_module():
    with pytest.raises(DataError, match=r"float32\[2, 7\].*module '0'"):
        thinner.prune(around(lambda m, x: x), torch.randn(2, 7), 0.3)


def test_a_model_that_cannot_be_cut_is_an_error():
    with pytest.raises(thinner.ThinnerError, match="softmax in 1"):
        thinner.prune(nn.Sequential(nn.Linear(6, 12), nn.Softmax(1), nn.Linear(12, 2)), X, 0.3)


def test_large_ops_arrive_whole():
    model = Net(
        lambda m, x: m.lstm(m.norm(F.scaled_dot_product_attention(y := m.linear(x), y, y)))[0],
        linear=nn.Linear(6, 8),
        norm=nn.LayerNorm(8),
        lstm=nn.LSTM(8, 4),
    )
    trace = record(model, thinner.Batch((torch.randn(2, 5, 6),)))
    names = [op.name for op in trace.steps if op.name != "zeros"]
    assert names == ["linear", "scaled_dot_product_attention", "layer_norm", "lstm"]
