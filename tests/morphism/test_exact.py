import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinner
from tests.graph.nets import Net, conv
from tests.morphism.models import gap, images, labelled, lively, mixed, resnet, weights
from thinner.core.digests import digest_weights
from thinner.core.state import modes_of
from thinner.graph.edits import plan_of
from thinner.morphism.exact import Net2Wider

EXACT = [method.id for method in thinner.methods("morphism") if method.implementation.exact]


@pytest.mark.parametrize("method", EXACT)
def test_the_function_stays_and_the_model_reloads(method, tmp_path):
    model = mixed()
    before, state = digest_weights(model), torch.get_rng_state()
    child = thinner.morph(model, images(), method, data=labelled(1))
    assert plan_of(child).edits and gap(child, model) < 1e-12
    assert (digest_weights(model), plan_of(model).edits) == (before, []) and torch.equal(
        state, torch.get_rng_state()
    )
    assert not any(modes_of(child).values())
    assert digest_weights(thinner.morph(model, images(), method, data=labelled(1))) == digest_weights(child)
    thinner.save(child, tmp_path / "child")
    assert gap(thinner.load(tmp_path / "child", mixed()), child) == 0


def test_morphisms_and_cuts_make_one_plan(tmp_path):
    x, model = images(), thinner.prune(resnet(), images(), 0.25)
    child = model
    for method in ("branch", "net2wider", "net2deeper", "insert-skip", "widen-kernel"):
        child = thinner.morph(child, x, method, at="two.0.conv2")
    assert gap(child, model) < 1e-12
    small = thinner.prune(child, x, 0.3)
    assert weights(small) < weights(child)
    thinner.save(small, tmp_path / "small")
    assert gap(thinner.load(tmp_path / "small", resnet()), small) == 0


def test_a_unit_that_is_copied_thrice_has_its_outgoing_weights_divided_by_four():
    model, x = lively(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))), images(5, 3)
    wide = thinner.widen(model, x, factor=4, noise=0)
    assert torch.equal(wide[0].weight, model[0].weight.repeat_interleave(4, 0))
    assert_close(wide[2].weight, model[2].weight.repeat_interleave(4, 1) / 4)
    assert gap(wide, model, x) < 1e-14


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_parts_of_a_weight_add_up_to_it_exactly_and_copies_train_apart(dtype):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)).to(dtype)
    wide = thinner.widen(model, x := images(5, 3).to(dtype), factor=3)
    assert torch.equal(wide[2].weight.double().view(4, 8, 3).sum(2), model[2].weight.double())
    wide(x).square().sum().backward()
    assert not torch.equal(wide[0].weight.grad[0], wide[0].weight.grad[1])


def test_widening_goes_through_a_padded_shortcut_and_holds_in_train_mode():
    wide = thinner.widen(model := resnet(), images())
    assert (wide.stem[0].out_channels, wide.head.in_features, wide.two[0].margin) == (6, 12, 3)
    assert gap(wide, model) < 1e-12 and gap(wide.train(), model.train()) < 1e-12


def test_channels_under_a_layer_norm_grow_only_by_a_whole_factor():
    layers = nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 6), nn.GELU(), nn.Linear(6, 2)
    model, x = lively(nn.Sequential(*layers)), images(4, 3)
    for factor, widths in ((1.5, (9, 8)), (2.5, (15, 16))):
        wide = thinner.widen(model, x, factor)
        assert wide[2].weight.shape == widths and gap(wide, model, x) < 1e-12
    with pytest.raises(thinner.ThinnerError, match="0: a norm takes a statistic"):
        thinner.widen(model, x, at="0")


def test_what_copies_would_change_is_found_by_verification():
    parts = {"a": nn.Linear(3, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 2)}
    model = lively(Net(lambda m, x: m.c(m.b((y := m.a(x)) / y.std(-1, keepdim=True)).relu()), **parts))
    wide = thinner.widen(model, x := images(4, 3), factor=2)
    assert wide.b.weight.shape == (8, 4) and gap(wide, model, x) < 1e-12
    with pytest.raises(thinner.ThinnerError, match="values differ"):
        thinner.widen(model, x, factor=2, at="a")


def test_heads_are_copied_whole_and_cached_generation_agrees():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).double().eval(), torch.arange(3, 9)[None]
    wide = thinner.widen(model, tokens)
    layer = wide.model.layers[0]
    assert (layer.self_attn.k_proj.out_features, layer.mlp.up_proj.out_features) == (12, 18)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(each.generate(tokens, **options).logits for each in (wide, model)))


def test_separable_widening_divides_only_the_pointwise_weights():
    wide = thinner.morph(model := mixed(), images(), "separable-morph", how="widen", factor=2)
    assert torch.equal(wide.depthwise.weight, model.depthwise.weight.repeat_interleave(2, 0))
    assert_close(wide.pointwise.weight.view(6, 10, 2).sum(2), model.pointwise.weight.flatten(1))
    assert wide.depthwise.groups == 20 and gap(wide, model) < 1e-12


def test_a_new_norm_takes_its_statistics_from_the_data():
    model, data = mixed(), labelled(2)
    deep = thinner.deepen(model, images(), at="b", data=data)
    seen = model.norm(model.a(torch.cat([x for x, _ in data[:2]]))).relu()
    norm = deep.b.inserted[1]
    assert_close(norm.running_mean, seen.mean((0, 2, 3)), atol=0.1, rtol=0)
    assert_close(norm.weight.detach(), (norm.running_var + norm.eps).sqrt())
    assert_close(norm.bias.detach(), norm.running_mean)
    assert torch.equal(deep.norm.running_mean, model.norm.running_mean)
    assert len(thinner.deepen(model, images(), at="b").b.inserted) == 2


@pytest.mark.parametrize("activation", [nn.Sigmoid(), nn.Tanh()])
def test_only_a_relu_can_be_repeated(activation):
    model = lively(nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2)))
    with pytest.raises(
        thinner.ThinnerError, match=f"2: its input comes from {activation._get_name().lower()}"
    ):
        thinner.deepen(model, images(2, 3))


@pytest.mark.parametrize(
    "options", [{"padding": "same"}, {"padding": "valid"}, {"padding": (0, 3), "stride": 2}]
)
def test_a_larger_kernel_keeps_the_borders(options):
    model = lively(nn.Sequential(nn.Conv2d(3, 2, (3, 1), dilation=(1, 2), **options)))
    child = thinner.morph(model, images(), "widen-kernel", margin=2)
    assert child[0].weight.shape[2:] == child[0].kernel_size == (7, 5) and gap(child, model) < 1e-14


def test_a_new_skip_starts_at_zero_and_learns():
    child = thinner.morph(mixed(), images(), "insert-skip", at="b")
    child(images()).square().sum().backward()
    last = child.b.inserted[-1].weight
    assert not last.any() and last.grad.abs().sum() > 0


def test_branches_hold_the_same_weights():
    child = thinner.morph(model := mixed(), images(), "branch", at=["c", "head"])
    assert [layer.out_features for layer in child.head.layers] == [2, 1] and weights(child) == weights(model)


def test_a_layer_whose_weight_other_code_reads_stays():
    model = lively(Net(lambda m, x: m.b(m.a(x).to(m.b.weight.dtype)), a=conv(3, 4), b=conv(4, 2)))
    child = thinner.morph(model, images(), "branch")
    assert type(child.b) is nn.Conv2d and type(child.a) is not nn.Conv2d


def test_ignored_modules_stay():
    wide = thinner.morph(mixed(), images(), Net2Wider(factor=2), ignore="head")
    assert wide.pointwise.weight.shape[:2] == (6, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factor": 1}, "factor=1 is not valid"),
        ({"factor": float("nan")}, "factor=nan is not valid"),
        ({"factor": 1e6}, "less than or equal to 4"),
        ({"facter": 2}, "Closest: 'factor'"),
        ({"at": "pointwize"}, "Closest: 'pointwise'"),
        ({"at": "head"}, "head: the model's output"),
        ({"at": []}, "at takes module names"),
        ({"steps": 5}, "nothing to repair"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.widen(mixed(), images(), **options)


@pytest.mark.parametrize("method", ["net2wider", "widen-kernel"])
@pytest.mark.parametrize(("size", "message"), [(1, "where it states 1"), (10**12, "times the original's")])
def test_a_plan_cannot_grow_past_what_it_states(method, size, message, tmp_path):
    thinner.save(thinner.morph(mixed(), images(), method, at="c"), tmp_path / "child")
    manifest = json.loads((file := tmp_path / "child" / "plan.json").read_text())
    manifest["plan"]["edits"][0]["size"] = size
    file.write_text(json.dumps(manifest))
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.load(tmp_path / "child", mixed())
