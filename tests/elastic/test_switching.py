"""Elastic models: switching, training, saving and extracting."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thinner
from benchmarks.cifar_resnet import Block
from tests.compression.generation.models import prompts, t5
from tests.compression.models import digits, mlp, noise, same_state, sentences, trained, transformer
from tests.elastic.models import elastic, images, varied
from thinner import ThinnerError
from thinner.core.batches import Batch
from thinner.core.state import seeded
from thinner.elastic import OnceForAll, Sharing, USNet, extract, layout_of, recalibrate, switch
from thinner.elastic.subnets import switch_of

X = images()[0]
SUBNETS = {
    "slimmable": {"width": 0.5},
    "us-net": {"width": 0.6, "data": images()},
    "autoslim": {"width": {"left": 0.5, "join": 0.75}, "data": images()},
    "ofa": {"width": 0.6, "skip": 1, "kernel": 3, "resolution": 0.75, "data": images()},
}


def size(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("method", SUBNETS)
def test_an_extracted_subnet_equals_the_active_one_and_both_reload(method, tmp_path):
    net = elastic(method)
    whole = net(X)
    switch(net, **SUBNETS[method])
    small = extract(net)
    assert_close(small(X), net(X))
    assert size(small) < size(varied()) and not torch.allclose(net(X), whole)
    assert "forward" not in vars(small) and small.state_dict().keys() <= varied().state_dict().keys()
    thinner.save(small, tmp_path / "small")
    assert torch.equal(thinner.load(tmp_path / "small", varied())(X), small(X))
    assert torch.equal(copy.deepcopy(net)(X), net(X))
    thinner.save(net, tmp_path / "net")
    loaded = thinner.load(tmp_path / "net", varied())
    assert torch.equal(loaded(X), net(X)) and same_state(extract(loaded), small)
    switch(loaded, 1)
    assert torch.equal(loaded(X), whole) and same_state(extract(loaded, **SUBNETS[method]), small)


@pytest.mark.parametrize("method", ["us-net", "ofa"])
def test_sorting_keeps_the_function_and_puts_idle_channels_last(method):
    model, state = varied(), torch.get_rng_state()
    model.blocks[0].conv2.weight.data[:, :2] = 0
    before = model(X)
    net = thinner.make_elastic(model, images(), steps=0, widths=[0.5], method=method).model
    assert_close(net(X), before)
    assert not net.blocks[0].conv2.weight[:, -2:].any()
    assert torch.equal(model(X), before) and torch.equal(state, torch.get_rng_state())
    small = extract(net, 0.5)
    assert torch.equal(small.join.weight, net.join.weight[:4, [0, 1, 2, 3, 8, 9]])
    assert (small.depthwise.groups, small.head.in_features) == (6, 16)


def test_a_subnets_statistics_are_those_of_its_own_inputs():
    small, seen = extract(elastic("us-net"), 0.6, data=images()), []
    small.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    small(torch.cat(images()))
    assert_close(small.norm.running_mean, seen[0].mean((0, 2, 3)), atol=0.02, rtol=0)
    assert_close(small.norm.running_var, seen[0].var((0, 2, 3)), atol=0, rtol=0.1)


def test_training_one_slimmable_width_leaves_the_other_norms():
    net = elastic("slimmable").train()
    before = {name: tensor.clone() for name, tensor in net.norm.state_dict().items()}
    switch(net, 0.5)
    net(X).square().sum().backward()
    assert not net.left.weight.grad[4:].any() and net.left.weight.grad[:4].any()
    torch.optim.SGD(net.parameters(), 0.1).step()
    changed = {
        name for name, tensor in net.norm.state_dict().items() if not torch.equal(tensor, before[name])
    }
    assert changed == {name for name in before if name.endswith("_0")}


def test_the_sandwich_has_both_ends_and_its_teacher_gets_no_gradient():
    net = elastic("us-net").train()
    control, hook = switch_of(net), Sharing("us-net")
    with seeded(0):
        steps = [USNet().subnets(control, 0.5) for _ in range(10)]
    assert all(len(step) == 3 and step[0] == control.listed[0] for step in steps)
    assert len({subnet for step in steps for subnet in step}) > 4
    with thinner.Run(net, torch.optim.SGD(net.parameters(), 0.1), [hook], steps=1) as run:
        assert control.active == control.whole
        (output := net(X)).retain_grad()
        sum(run.terms(Batch((X,)), output, None).values()).backward()
    assert output.grad is None and net.left.weight.grad.any()


def test_ofa_opens_kernels_then_depth_then_width():
    control = switch_of(net := elastic("ofa"))

    def varies(progress):
        with seeded(0):
            subnets = OnceForAll(sampled=30).subnets(control, progress)
        return [len(set(values)) > 1 for values in zip(*subnets, strict=True)]

    assert [varies(progress)[:3] for progress in (0.1, 0.25, 0.9)] == [[0, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert layout_of(net).kernels == {"left": [7, 5, 3], "depthwise": [5, 3]} and varies(0)[3]
    five = net.left.weight[..., 1:6, 1:6].flatten(2) @ net.left.transform_5
    three = five.unflatten(2, (5, 5))[..., 1:4, 1:4].flatten(2) @ net.left.transform_3
    assert_close(extract(net, kernel=3, data=images()).left.weight.flatten(2), three)
    assert not torch.equal(net.left.transform_5, torch.eye(25).double())


@pytest.mark.parametrize("method", ["us-net", "slimmable"])
def test_training_lifts_the_narrow_width_and_spares_the_whole(method):
    (train, test), scores = digits(), []
    for steps in (0, 30):
        result = thinner.make_elastic(trained(), train[:8], steps=steps, widths=[0.4], method=method)
        scores.append([thinner.evaluate(extract(result.model, width), test).value for width in (0.4, 1)])
    assert scores[1][0] > scores[0][0] + 25 and scores[1][1] > scores[0][1] - 2
    assert [point.budget for point in result.report.curve] == ["width=1", "width=0.4"]


def test_the_same_seed_gives_the_same_model_and_ignored_modules_stay():
    first, second = (thinner.make_elastic(varied(), images(), steps=2, ignore="norm").model for _ in range(2))
    assert same_state(first, second) and same_state(first.norm, varied().norm)


def test_ones_own_loop():
    net = thinner.make_elastic(trained(), digits()[0][:2], steps=0, widths=[0.4]).model.train()
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    with seeded(0), thinner.Run(net, optimizer, [Sharing("us-net")], steps=20) as run:
        for x, y in digits()[0]:
            optimizer.zero_grad()
            run.loss(F.cross_entropy(net(x), y), labels=y).backward()
            optimizer.step()
    recalibrate(net, digits()[0][:4])
    assert thinner.evaluate(extract(net, 0.4), digits()[1]).value > 70


def test_a_transformers_heads_and_feed_forward_units(tmp_path):
    def fresh():
        return transformer("BertForSequenceClassification", intermediate_size=64)

    data = sentences(2)
    net = thinner.make_elastic(fresh(), data, steps=2, widths=[0.5], method="ofa").model
    switch(net, 0.5, skip=1)
    layers = (small := extract(net)).bert.encoder.layer
    assert (layers[0].intermediate.dense.out_features, layers[0].attention.self.query.out_features) == (
        32,
        16,
    )
    assert size(layers[1]) == 0
    thinner.save(small, tmp_path / "out")
    assert_close(thinner.load(tmp_path / "out", fresh())(**data[0]).logits, net(**data[0]).logits)


def test_zeros_that_pad_a_shortcut_follow_the_width():
    with seeded(0):
        model, data = (
            nn.Sequential(nn.Conv2d(3, 8, 1), Block(8, 16, 2), nn.Conv2d(16, 2, 1)),
            noise(4, 3, 4, 4),
        )
    small = extract(thinner.make_elastic(model, data, steps=0).model, 0.5)
    assert (small[1].margin, small[2].in_channels) == (2, 8) and small(data[0]).shape == (4, 2, 2, 2)


class Spelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(4, 8), mlp(8, 8, 3)

    def forward(self, x):
        return self.rest(self.first(x).view(len(x), 8))


def test_a_width_that_the_code_spells_out_stays_whole():
    result = thinner.make_elastic(Spelled(), noise(8, 4), steps=0)
    assert list(layout_of(result.model).groups) == ["rest.0"]
    assert "first" in [group.name for group in result.report.frozen]


class Tangled(nn.Module):
    """It reaches its parts through a plain list, a bound method and a hook, and keeps a result on itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 1, groups=8), nn.Linear(8, 3)
        self.order, self.finish = [self.first, self.second], self._finish
        self.second.register_forward_hook(self._note)

    def _note(self, module, args, output):
        self.features = output.detach()

    def _finish(self, x):
        return F.linear(x.mean(2) + self.features.amax(2), self.head.weight, self.head.bias)

    def forward_features(self, x):
        for layer in self.order:
            x = layer(x).relu()
        return x

    def forward(self, x):
        return self.finish(self.forward_features(x))


def test_code_that_reaches_its_parts_in_other_ways_runs_as_the_subnet():
    x = (data := noise(8, 4, 5))[0]
    switch(net := thinner.make_elastic(Tangled(), data, steps=0, widths=[0.5]).model, 0.5)
    small = extract(net)
    assert_close(net(x), small(x))
    assert net.features.shape == (8, 4, 5) and net.second.groups == 8
    assert_close(net.forward_features(x), small.forward_features(x))
    assert_close(net.first(x), small.first(x))


@pytest.mark.slow
def test_generate_runs_the_encoder_as_the_subnet_too():
    model, data = t5()
    switch(net := thinner.make_elastic(model, data, steps=0, widths=[0.5], samples=16).model, 0.5)
    options = prompts(model, data) | {
        "max_new_tokens": 2,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    assert_close(net.generate(**options).logits, extract(net).generate(**options).logits)


def test_an_interrupted_call_leaves_the_weights_whole():
    def interrupt(*_):
        raise KeyboardInterrupt

    switch(net := elastic("us-net"), 0.5)
    net.head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        net(X)
    assert same_state(net, elastic("us-net")) and net.depthwise.groups == 12


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("us-net", {"width": 0.3}, "from 0.5 to 1"),
        ("us-net", {"width": 1.5}, "from 0.5 to 1"),
        ("us-net", {"width": float("nan")}, "from 0.5 to 1"),
        ("us-net", {"width": 0.6}, "Pass data="),
        ("us-net", {"width": {"lft": 0.5}}, "'left'"),
        ("us-net", {"skip": 1}, "'ofa'"),
        ("slimmable", {"width": 0.6, "data": images()}, "only the widths 0.5, 0.75, 1"),
        ("ofa", {"kernel": 4}, "3, 5, 7"),
        ("ofa", {"resolution": 0.5}, "0.875, 0.75"),
    ],
)
def test_a_subnet_out_of_range(method, options, message):
    with pytest.raises(ThinnerError, match=message):
        switch(elastic(method), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": (1,)}, "one below 1"),
        ({"widths": (0, 0.5)}, "shares"),
        ({"method": "tas"}, "Choose from"),
        ({"method": "usnet"}, "'us-net'"),
        ({"ignore": "0"}, "No width can be switched"),
        ({"learning_rat": 1}, "'learning_rate'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ThinnerError, match=message):
        thinner.make_elastic(mlp(4, 8, 3), noise(8, 4), steps=1, **options)


def test_only_an_elastic_model_switches_and_only_a_plain_one_is_cut():
    with pytest.raises(ThinnerError, match="not elastic"):
        switch(varied(), 0.5)
    with pytest.raises(ThinnerError, match="extract"):
        thinner.prune(elastic("us-net"), X, 0.5)
    assert size(thinner.prune(extract(elastic("us-net"), 0.75), X, 0.5)) < size(varied()) / 4


@pytest.mark.parametrize(
    "change", [{"listed": [0.5] * 17}, {"groups": {"left": [2**40]}}, {"kernels": {"head": [99]}}]
)
def test_a_plan_cannot_ask_for_too_much(change, tmp_path):
    thinner.save(elastic("us-net"), tmp_path)
    manifest = json.loads((tmp_path / "plan.json").read_text())
    manifest["plan"]["edits"][0]["layout"] |= change
    (tmp_path / "plan.json").write_text(json.dumps(manifest))
    with pytest.raises(ThinnerError):
        thinner.load(tmp_path, varied())
