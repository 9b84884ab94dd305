"""Each structured method's own rule."""

import copy
from math import log

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import thinner
from tests.compression.models import Net, digits, mlp, noise, same_state, trained, transformer
from tests.structured.loops import Tangle, size, step, train, unit
from thinner.core.state import seeded
from thinner.core.weights import named_tensors
from thinner.graph.edits import plan_of
from thinner.optim import NAG, group_threshold
from thinner.structured.lasso import GrOWL
from thinner.structured.scratch import Scratch, reinitialise

X, Y = (part[:16] for part in digits()[0][0])


def begin(model, method, lr=0.0, steps=100, x=X, **options):
    """A run, its optimizer and the method's hook."""
    optimizer, pruner = (
        torch.optim.SGD(model.parameters(), lr),
        thinner.Pruner(x, method, macs=0.5, **options),
    )
    return thinner.Run(model, optimizer, [pruner], steps=steps), optimizer, pruner.hook


@pytest.mark.parametrize("id", ["sss", "bn-ista", "ssl"])
def test_a_proximal_step_reaches_exact_zeros_before_any_choice(id):
    model = trained()
    run, optimizer, hook = begin(model, id, strength=0.1)
    for _ in range(15):
        step(model, optimizer, run, X, Y)
    assert hook.removed is None and 0 < (hook.values == 0).sum() < len(hook.values)


def test_sss_with_nag_on_the_weights_loses_nothing_in_the_cut():
    model = trained()
    small = train(model, "sss", optimizer=NAG(model.parameters(), 1e-3)).shrink()
    assert_close(small(X), model(X), atol=1e-4, rtol=1e-4)


def test_ssl_shrinks_each_group_by_its_proximal_operator():
    model, x = mlp(4, 8, 3), noise(6, 4)[0]
    before = torch.cat([model[0].weight, model[2].weight.T], 1).detach()
    run, optimizer, hook = begin(model, "ssl", x=x, strength=5e-12, cost_power=0)
    run.loss(0 * model(x).sum()).backward()
    optimizer.step()
    group = hook.optimizer.param_groups[0]
    want = group_threshold(before, (group["lr"] * group["penalty"] * hook.sizes)[:, None])
    assert_close(torch.cat([model[0].weight, model[2].weight.T], 1).detach(), want)
    assert 0.5 < want.norm() / before.norm() < 0.9


def test_slimming_changes_only_the_gradient_of_gamma():
    gradients = []
    for strength in (0, 1e-4):
        model = trained()
        model.blocks[0].bn1.weight.data[0] *= -1
        run, _, hook = begin(model, "slimming", strength=strength, cost_power=0)
        run.loss(F.cross_entropy(model(X), Y)).backward()
        hook.after_backward()
        gradients.append([hook.values.grad, *(p.grad for p in model.parameters())])
    assert list(hook.scales.gammas) == ["blocks.0.bn1.weight", "blocks.1.bn1.weight"]  # the stem has no norm
    assert_close(gradients[1][0] - gradients[0][0], 1e-4 * hook.values.detach().sign(), atol=1e-7, rtol=0)
    assert_close(gradients[1][1:], gradients[0][1:])


def test_slimming_cuts_by_one_threshold():
    model = nn.Sequential(unit(1, 16, 3), unit(16, 16), unit(16, 16), nn.Flatten(), nn.Linear(16 * 36, 10))
    model[1][1].weight.data *= 0.6
    run, _, hook = begin(model, "slimming")
    run.close()
    gammas, gone = torch.cat([model[i][1].weight for i in range(3)]), hook.choose()
    assert gammas[gone].max() < gammas[~gone].sort().values[2]
    first, second, _ = hook.channels.kept(gone).values()
    assert first > second


def test_bn_ista_weighs_memory_and_folds_constants_into_a_new_bias():
    model = Tangle().eval()
    pruner = train(model, "bn-ista", params=0.6)
    small, hook = pruner.shrink(), pruner.hook
    assert "bias" in {edit.edit for edit in plan_of(small).edits} and small.deep[1].bias.abs().min() > 0
    assert_close(small(X), model(X), atol=1e-5, rtol=1e-4)
    chain = nn.Sequential(unit(1, 4, 3), unit(4, 6, 3), nn.Conv2d(6, 2, 1))
    hook = begin(chain, "bn-ista")[2]
    assert hook.weights[0] / hook.weights[-1] == pytest.approx((9 + 9 * 6 + 36) / (9 * 4 + 2 + 16))


def test_bn_ista_takes_the_same_course_however_gamma_is_rescaled():
    """So the paper's rescaling, of gamma and beta by a and of the next weights by 1 / a, has no work left."""
    ends = []
    for a in (1, 1 / 64):
        with seeded(0):
            model = nn.Sequential(unit(1, 8, 3), unit(8, 8, 3), nn.Conv2d(8, 10, 4), nn.Flatten()).eval()
        for norm, reader in ((model[0][1], model[1][0]), (model[1][1], model[2])):
            norm.weight.data *= a
            norm.bias.data *= a
            reader.weight.data /= a
        before = model(X)
        pruner = train(model, "bn-ista", optimizer=torch.optim.SGD(model.parameters(), 0))
        small = pruner.shrink()
        assert_close(small(X), model(X))
        ends.append((before, pruner.hook.removed, small[0][1].weight / a, small(X)))
    assert_close(*ends)


def test_c_sgd_closes_the_gaps_at_its_rate():
    model = Tangle().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01)
    pruner = thinner.Pruner(X.double(), "c-sgd", macs=0.5, strength=0.3)
    with thinner.Run(model, optimizer, [pruner], steps=100) as run:
        parts = [
            c
            for c in pruner.hook.producers
            if c.tensor is model.stem[0].weight or c.tensor is model.left[1].bias
        ]
        before = [c.tensor.detach() - c.means(c.tensor) for c in parts]
        step(model, optimizer, run, X.double(), Y)
    for clusters, gap in zip(parts, before, strict=True):
        assert gap.any()
        assert_close(clusters.tensor.detach() - clusters.means(clusters.tensor), (1 - 0.1 * 0.31) * gap)
    assert torch.equal(parts[0].leaders, parts[1].leaders)


def test_c_sgd_merges_heads_without_loss():
    model = transformer("BertForSequenceClassification", intermediate_size=16, num_hidden_layers=1)
    ids = torch.randint(60, (8, 6), generator=torch.Generator().manual_seed(0))
    optimizer, pruner = torch.optim.Adam(model.parameters()), thinner.Pruner(ids, "c-sgd", macs=0.5)
    with thinner.Run(model, optimizer, [pruner], steps=3) as run:
        for _ in range(3):
            run.loss(model(ids).logits.square().sum()).backward()
            optimizer.step()
    small = pruner.shrink()
    assert small.bert.encoder.layer[0].attention.self.query.out_features < 32
    assert_close(small(ids).logits, model(ids).logits)


def test_aofp_scores_without_a_trace():
    model, plain = trained().train(), trained().train()
    run, optimizer, hook = begin(model, "aofp", steps=1000)
    state = torch.get_rng_state()
    step(model, optimizer, run, X, Y)
    F.cross_entropy(plain(X), Y).backward()
    assert (
        hook.damage_sums.min() > 0 and same_state(model, plain) and torch.equal(state, torch.get_rng_state())
    )
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )


@pytest.mark.parametrize("options", [{}, {"threshold": 1e-6}])
def test_aofp_finds_dead_filters(options):
    model, data = mlp(8, 16, 6), [(x, torch.arange(256) % 6) for x in noise(256, 8)]
    model[0].bias.data[[1, 6, 7, 12]] = -100
    pruner = train(
        model,
        "aofp",
        40,
        data,
        torch.optim.SGD(model.parameters(), 0),
        macs=0.75,
        rounds=16,
        examples=256,
        **options,
    )
    assert pruner.hook.removed.nonzero().flatten().tolist() == [1, 6, 7, 12]


def test_the_penalty_of_vib():
    information = begin(trained(), "vib")[2].penalty
    mean, std = torch.tensor([0.0, 1, -3]), torch.tensor([0.5, 1, 0.1])
    assert_close(information(mean, std), torch.tensor([0, log(2), log(901)]))
    assert_close(information(7 * mean, 7 * std), information(mean, std))


@pytest.mark.parametrize(("id", "differ"), [("vib", True), ("variational", False)])
def test_noise_is_for_training_alone(id, differ):
    model, x = trained(), X[:1].repeat(2, 1, 1, 1)
    want = model(x)
    with begin(model, id)[0], seeded(0):
        got = model(x)
        assert not torch.allclose(got, want) and torch.allclose(got[0], got[1]) != differ
        with torch.no_grad():
            assert_close(model(x), want)


def test_a_saliency_of_zero_silences_any_shift_and_its_penalty_is_the_kl():
    model = nn.Sequential(unit(1, 4, 3), nn.Conv2d(4, 2, 1, bias=False))
    hook, mean, std = (
        begin(model, "variational", prior_std=0.3)[2],
        torch.tensor([0.0, 2]),
        torch.tensor([0.3, 1]),
    )
    assert_close(hook.penalty(mean, std), kl_divergence(Normal(mean, std), Normal(0, 0.3)))
    with torch.no_grad():
        hook.values.zero_()
        assert not model(X).any()


def test_growl_ties_inputs_that_are_alike_and_saves_them_once(tmp_path):
    model, data = mlp(16, 64, 256), noise(64, 16)
    for copies, axis in ((model[0].weight, 0), (model[0].bias, 0), (model[2].weight, 1)):
        copies.data = copies.data.index_select(axis, torch.arange(64) // 8) * (
            1 + 0.01 * torch.randn(copies.shape)
        )
    sizes = {}
    for name, method in {"tied": GrOWL(), "apart": GrOWL(preference=1)}.items():
        result = thinner.compress(model, data, macs=0.75, steps=10, method=method)
        result.save(tmp_path / name)
        sizes[name] = (
            len(result.model[2].weight.T.unique(dim=0)),
            (tmp_path / name / "weights.safetensors").stat().st_size,
        )
        assert same_state(thinner.load(tmp_path / name, mlp(16, 64, 256)), result.model)
    assert sizes["tied"][0] <= 12 and sizes["apart"][0] == 48 and sizes["tied"][1] < 0.4 * sizes["apart"][1]


@pytest.mark.parametrize(
    "make",
    [trained, lambda: transformer("GPT2LMHeadModel"), lambda: transformer("LlamaModel", intermediate_size=8)],
)
def test_nothing_is_inherited(make):
    first, second = make(), make()
    for tensor in second.state_dict().values():
        tensor += 1 if not tensor.is_floating_point() else 0.1 * torch.rand(tensor.shape) - 0.05
    for model in (first, second):
        with seeded(1):
            reinitialise(model)
    fresh = named_tensors(first).keys() & first.state_dict().keys()
    assert not same_state(first, make())
    assert all(torch.equal(named_tensors(first)[name], named_tensors(second)[name]) for name in fresh)


def test_scratch_b_trains_twice_as_long_at_half_of_the_macs():
    model, data = mlp(8, 32, 4), noise(16, 8)
    runs = [
        thinner.compress(model, data, macs=0.5, steps=5, method=Scratch(equal=e)) for e in ("steps", "cost")
    ]
    assert [result.report.training.steps for result in runs] == [5, 10]


def test_prune_from_scratch_searches_on_frozen_weights():
    with seeded(0):
        model = Net()
    before = copy.deepcopy(model)
    pruner = train(
        model, "prune-from-scratch", 20, optimizer=torch.optim.AdamW(model.parameters()), learning_rate=0.1
    )
    gates = pruner.hook.gates
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    assert (
        0 <= gates.min() < 0.4 < 0.6 < gates.max() <= 1 and 0.45 < size(pruner.shrink()) / size(model) < 0.52
    )
