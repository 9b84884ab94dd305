"""The rules of autoslim, ofa, tas and fgnas. What they promise as strategies is tested with the others."""

from itertools import pairwise, product

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinner
from tests.compression.models import mlp, noise, same_state
from tests.elastic.models import images, varied
from thinner.calibration.sample import draw
from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import Shrinker
from thinner.core.outputs import Outputs
from thinner.core.state import seeded
from thinner.core.weights import named_tensors
from thinner.elastic import FGNAS, TAS, AutoSlim, OnceForAll
from thinner.elastic.autoslim import slimming
from thinner.elastic.context import ElasticContext, Gated
from thinner.elastic.fgnas import Operations, binary, folded
from thinner.elastic.tas import Transformable, _pooling
from thinner.graph import Graph
from thinner.graph.costs import Counted, count_macs
from thinner.strategies import Proposal

X = images()[0]
QUICK = [AutoSlim(bins=4), OnceForAll(measured=8, generations=2), TAS(), FGNAS(strength=1000)]


def context_for(ways, resource="macs"):
    sample = draw(model := varied(), images())
    graph, first = Graph(model, sample.example), sample.fitting[0]
    outputs = Outputs.infer(first.run(model), first)
    shrinker = Shrinker(
        PrunableParts.of(graph, set(ways) - {"kernels"}), Counted(graph, resource), sample, outputs
    )
    return ElasticContext(ways, shrinker, images(), None, 0)


def test_each_round_of_slimming_is_the_best_of_all_single_steps():
    choices = {"a": [8, 7, 6, 5, 4, 3, 2], "b": [4, 3, 2, 1], "c": [12, 9, 6, 3]}

    def error(sizes):
        return 3 / sizes["a"] + 1 / sizes["b"] + 5 / (sizes["c"] * sizes["b"])

    rounds = list(slimming(choices, 4, error))
    assert rounds[-1] == {"a": 2, "b": 1, "c": 3}
    for before, after in pairwise(rounds):
        steps = [before | {k: before[k] - n[0] // 4} for k, n in choices.items() if before[k] > n[-1]]
        assert after == min(steps, key=error)


def test_a_one_hot_choice_of_tas_is_the_plain_subnet():
    context = context_for(["channels", "blocks"])
    hook = Transformable(TAS(), context, model := context.trainable_copy(), 0.5)
    hook.attach()
    hook.choose([[4, 0]] * len(hook.sizes), torch.eye(2)[[0] * len(hook.sizes)], [torch.tensor([1.0, 0])])
    context.offer = context.offer.with_fixed(context.skipping([1]))
    plain = context.slice(
        Proposal({group: sizes[4] for group, sizes in hook.sizes.items()}, hook.scores)
    ).model
    assert_close(model(X), plain.train()(X))
    assert not list(plain.blocks[1].parameters())


def test_tas_pools_channels_as_torch_does():
    places, x = torch.tensor([2, 0, 4, 1, 3]), torch.randn(5)
    pooled = (_pooling(places, 2, 3) @ x)[places.argsort()]
    assert_close(pooled, torch.tensor([x[1], (x[1] + x[3]) / 2, x[3], 0, 0]))


def test_the_cost_of_tas_is_an_expectation_whose_sign_flips_across_the_band():
    context = context_for(["channels", "blocks"])
    hook = Transformable(TAS(), context, context.trainable_copy(), 0.5)
    hook.widths.data[:] = -1e4
    hook.widths.data[:, [1, 5]] = torch.tensor([0.5, 0.0])
    expected, odds, depths = 0, hook.widths[0, [1, 5]].softmax(0).tolist(), hook.depths[0].softmax(0).tolist()
    for depth, *picks in product((0, 1), repeat=1 + len(hook.sizes)):
        sizes = {
            group: sizes[(1, 5)[pick]] for (group, sizes), pick in zip(hook.sizes.items(), picks, strict=True)
        }
        chance = depths[depth] * torch.tensor(odds)[picks].prod()
        expected += chance * context.offer.with_fixed(context.skipping([1 - depth])).cost(sizes)
    likeliest = context.offer.cost(hook.likeliest()[1])
    for factor, sign in ((0.9, 1), (1, 0), (1.1, -1)):
        hook.share, hook.widths.grad = factor * likeliest, None
        assert_close(term := hook.cost_term(), sign * 2 * expected.log())
        term.backward()
        assert (hook.widths.grad[:, 1].sign() == sign).all()


def test_a_gate_is_hard_forward_and_smooth_backward():
    logits = torch.tensor([-1.0, 2.0], requires_grad=True)
    binary(logits).sum().backward()
    assert binary(logits).tolist() == [0, 1]
    assert_close(logits.grad, logits.sigmoid() * (1 - logits.sigmoid()))


def test_folding_a_kernel_keeps_its_sum():
    weight = torch.arange(1.0, 6).view(1, 1, 5)
    assert [folded(weight, size).flatten().tolist() for size in (3, 1)] == [[0, 3, 3, 9, 0], [0, 0, 15, 0, 0]]


@pytest.mark.parametrize("resource", ["macs", "params"])
def test_the_resource_of_fgnas_is_the_count_of_the_network_that_it_exports(resource):
    context = context_for(["channels", "kernels"], resource)
    hook = Operations(context, model := context.trainable_copy(), 1.0, 1.0)
    with seeded(0):
        for logits in hook.logits.values():
            logits.data.normal_(0.2)
    hook.share = float(hook.resource().detach()) + 1e-6
    small = context.build(hook.proposal()).model

    def count(model):
        macs = count_macs(model, context.graph.batches[0])
        return macs if resource == "macs" else sum(p.numel() for p in model.parameters())

    assert count(small) / count(varied()) == pytest.approx(hook.share, abs=1e-5)
    assert len({layer.kernel_size for layer in small.left.layers}) > 1
    Gated(context.graph, model, context.norms, hook.current)
    assert_close(small.train()(X), model(X))


def sizes(conv):
    return {layer.kernel_size for layer in conv.modules() if isinstance(layer, nn.Conv2d)}


@pytest.mark.parametrize("method", QUICK[1:], ids=lambda method: type(method).__name__)
def test_kernels_and_blocks_count_towards_the_budget_and_reload(method, tmp_path):
    result = thinner.compress(varied(), images(), macs=0.3, steps=30, method=method, ignore="head")
    assert 0.25 <= result.report.after.macs / result.report.before.macs <= 0.3
    whole, convs = dict(varied().named_modules()), result.model.named_modules()
    changed = {n for n, m in convs if isinstance(whole.get(n), nn.Conv2d) and sizes(m) != sizes(whole[n])}
    assert changed == {part.name for part in result.report.parts if part.way == "kernel area"}
    assert changed or isinstance(method, TAS)
    result.save(tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", varied())(X), result.model(X))
    assert torch.equal(result.model.head.weight, varied().head.weight)


def test_using_narrows_a_search():
    small = thinner.compress(varied(), images(), macs=0.3, steps=4, method=QUICK[1], using="channels").model
    assert named_tensors(small).keys() == named_tensors(varied()).keys() and small.left.kernel_size == (7, 7)


@pytest.mark.parametrize("method", QUICK, ids=lambda method: type(method).__name__)
def test_a_budget_in_parameters(method):
    report = thinner.compress(varied(), images(), params=0.4, steps=6, method=method).report
    assert 0.35 <= report.after.parameters / report.before.parameters <= 0.4


@pytest.mark.parametrize("method", QUICK, ids=lambda method: type(method).__name__)
def test_a_speed_up(method):
    def timer(model, example):
        return 1e-7 * sum(p.numel() for p in model.parameters())

    model, options = mlp(64, 128, 128, 8), {"runtime": timer, "example": torch.randn(64, 64), "steps": 4}
    result = thinner.compress(model, noise(64, 64, batches=2), speedup=1.5, method=method, **options)
    assert timer(model, None) / timer(result.model, None) >= 0.95 * 1.5


class Failing:
    """Data that fails once, in its third pass."""

    def __init__(self, batches):
        self.batches, self.passes = batches, 0

    def __iter__(self):
        self.passes += 1
        if self.passes == 3:
            raise KeyboardInterrupt
        return iter(self.batches)


@pytest.mark.parametrize("method", [TAS(), FGNAS()], ids=lambda method: type(method).__name__)
def test_an_interrupted_search_resumes(method, tmp_path):
    model, batches = mlp(8, 16, 16, 4), noise(16, 8, batches=2)
    options = {"macs": 0.5, "steps": 12, "method": method}
    with pytest.raises(KeyboardInterrupt):
        thinner.compress(model, Failing(batches), checkpoint=tmp_path / "run", **options)
    assert (tmp_path / "run.search").exists()
    resumed = thinner.compress(model, batches, checkpoint=tmp_path / "run", **options)
    assert same_state(resumed.model, thinner.compress(model, batches, **options).model)
