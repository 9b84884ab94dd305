"""Each method against its rule."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.dynamic.nets import images, resnet, routed, stirred
from thinner.core.batches import Batch
from thinner.core.state import seeded
from thinner.dynamic.blocks import InferenceGraph, InferenceGraphHook, bounded, reinforce, reward
from thinner.dynamic.cascade import regret
from thinner.dynamic.channels import BoostingHook
from thinner.dynamic.exits import ExitHook, spliced
from thinner.dynamic.pixels import PixelHook, bernoulli_kl
from thinner.dynamic.tradeoff import find_setting, with_setting
from thinner.graph.costs import count_macs
from thinner.nn.routers import router_of
from thinner.nn.routers.exits import uncertainty


def hooked(kind, model, method=None, progress=0.0, rate=0.5):
    hook = kind(method, SimpleNamespace(router=router_of(model), rate=rate, costs=[1, 1, 1, 5]))
    hook.setup(SimpleNamespace(listening=True, progress=progress))
    return hook


def rows_seen(module):
    rows = []
    module.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    return rows


def test_a_closed_gate_is_the_identity():
    model, x = with_setting(routed(resnet(), images(), "aig"), 1), images()
    assert torch.equal(model[1](model[0](x)), model[0](x))


def test_gates_start_mostly_open_and_get_gradient():
    model = routed(resnet(), images(), "aig")
    hook = hooked(InferenceGraphHook, model, InferenceGraph(evenness=1))
    with seeded(0):
        model(images(200)).square().sum().backward()
    gates = torch.stack(list(hook.seen.values())).detach()
    assert set(gates.round(decimals=5).unique().tolist()) == {0, 1}
    assert float(gates.mean()) == pytest.approx(0.85, abs=0.04)
    assert all(gate.scores.weight.grad.any() for gate in router_of(model).gates)

    hook.run.progress, hook.seen = 1, dict(enumerate(torch.tensor([[1.0, 1], [1, 0], [0, 0], [1, 0]])))
    assert hook.loss(None, None, {}) == {"rates": 0.125, "budget": 0}


def test_the_policy_gradient_is_that_of_the_expected_reward():
    logits = torch.tensor([[0.3, -1.0, 2.0]], requires_grad=True)
    choices = torch.tensor(list(itertools.product((0.0, 1.0), repeat=3)))
    rewards, chances = reward(choices, choices[:, 1] == 1, penalty=2), bounded(logits)
    assert rewards[[0, 2, 7]].tolist() == pytest.approx([-2, 8 / 9, 0])
    assert bounded(torch.tensor([-99.0, 99])).tolist() == pytest.approx([0.2, 0.8])
    weights = (choices * chances + (1 - choices) * (1 - chances)).prod(1)
    (exact,) = torch.autograd.grad(weights @ rewards, logits, retain_graph=True)
    losses = [reinforce(chances, choices[[i]], rewards[[i]] - rewards[5]) for i in range(8)]
    torch.testing.assert_close(-torch.autograd.grad(weights.detach() @ torch.stack(losses), logits)[0], exact)


def test_dropped_blocks_never_run():
    model, x = stirred(routed(resnet(), images(), "blockdrop")), images()
    router = router_of(model)
    odds = router.policy(model[0](x))
    router.threshold.value.fill_(odds.median().item())
    seen = [rows_seen(block.conv1) for block in model[1]]
    model(x)
    assert list(map(sum, seen)) == (odds > odds.median()).sum(0).tolist()


def test_excitation_starts_by_halving():
    model, x = routed(resnet(), images(), "se"), torch.randn(2, 8, 4, 4)
    conv = model[1][0].conv2
    torch.testing.assert_close(conv(x), F.conv2d(x, conv.weight, conv.bias, padding=1) / 2)


def test_skipping_channels_equals_masking_them():
    model, x, live = with_setting(stirred(routed(resnet(), images(), "fbs")), 0.7), images(), []
    model[1][0].conv1.register_forward_hook(lambda _, __, y: live.append(y.flatten(2).any(2)))
    skipped = model(x)
    assert live[0].sum(1).max() == 3 and len(live[0].unique(dim=0)) > 1
    hooked(BoostingHook, model, progress=1, rate=0.3)
    torch.testing.assert_close(skipped, model(x))


def test_the_first_block_gets_the_mean_gradient_of_the_heads():
    model, x = stirred(routed(resnet(), images(), "multi-exit")), images()
    router, weight, features = router_of(model), model[1][0].conv1.weight, []
    hooks = [block.register_forward_hook(lambda _, __, y: features.append(y)) for block in model[1][:3]]
    plain, heads = model(x), [None]
    for number, y in enumerate(features):
        heads.append(router.answer(number, router.heads[number].pool(y, None), heads[-1]))
    want = torch.autograd.grad(sum(y.square().sum() for y in (*heads[1:], plain)) / 4, weight)[0]
    assert len(router.heads) == len(hooks)

    hook = hooked(ExitHook, model)
    output = model(x)
    assert torch.equal(output, plain)
    got = torch.autograd.grad(sum(y.square().sum() for y in (*hook.seen.values(), output)), weight)[0]
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def test_the_first_confident_head_answers_and_parts_of_the_model_run_whole():
    model, x = stirred(routed(resnet(), images(), "multi-exit")), images()
    first = router_of(model).heads[0](model[1][0](model[0](x)))
    router_of(model).threshold.value.fill_(uncertainty(first).median().item())
    sure, later = uncertainty(first) <= uncertainty(first).median(), rows_seen(model[1][1].conv1)
    torch.testing.assert_close(model(x)[sure], first[sure])
    assert later == [8]
    torch.testing.assert_close(model[1](model[0](x)), resnet()[:2](x))


def test_no_patch_is_the_coarse_net_and_all_are_the_fine_one():
    model, x = routed(resnet(2), images(), "dcn", margin=5), images(3, size=30)
    router, fine = router_of(model), []
    assert [routed.module for routed in router.routed_modules] == ["0", "1.0"]
    coarse = router.coarse(x)
    torch.testing.assert_close(with_setting(model, 1)(x), resnet(2)[2:](resnet(2)[1][1](coarse)))
    model = with_setting(model, 0.01)
    model[1][0].conv1.register_forward_pre_hook(lambda _, args: fine.append(args[0].shape))
    torch.testing.assert_close(model(x), resnet(2)(x))
    assert fine == [(12, 8, 25, 25)]


def test_saliency_matches_finite_differences():
    model, x, notes = routed(resnet(2).double(), images().double(), "dcn"), images(1, size=4).double(), []
    model, top = with_setting(model, 0.75), resnet(2).double()
    router = router_of(model)
    model[4].register_forward_hook(lambda *_: notes.append(router.state.values))
    model(x)

    def entropy(vectors):
        return torch.distributions.Categorical(logits=top[2:](top[1][1](vectors))).entropy()

    coarse, steps = router.coarse(x), 1e-6 * torch.eye(8 * 16).double().view(-1, 8, 4, 4)
    want = ((entropy(coarse + steps) - entropy(coarse - steps)) / 2e-6).view(1, 8, 4, 4).norm(dim=1)
    torch.testing.assert_close(notes[-1]["saliency"], want, rtol=1e-3, atol=1e-8)
    tiles = F.avg_pool2d(want, 2)
    assert torch.equal(notes[-1]["refined"][:, ::2, ::2], tiles == tiles.max())


def plain(conv, x):
    return F.conv2d(x, conv.weight, conv.bias, padding=1)


def test_a_pixel_mask_is_binary_and_gets_gradient():
    model, x = routed(resnet(), images(), "pag"), torch.randn(4, 8, 6, 6)
    hooked(PixelHook, model)
    with seeded(0):
        y = model[1][0].conv1(x)
    computed, passed = ((y - other).abs().amax(1) < 1e-5 for other in (plain(model[1][0].conv1, x), x))
    assert (computed ^ passed).all() and computed.any() and passed.any()
    y.square().sum().backward()
    assert router_of(model).gates[0].weight.grad.any()
    p, q = (torch.distributions.Bernoulli(torch.tensor(share)) for share in (0.3, 0.6))
    assert abs(bernoulli_kl(0.3, q.probs) - torch.distributions.kl_divergence(p, q)) < 0.002


def test_each_pixel_equals_its_chosen_branch():
    model = stirred(routed(resnet(), images(), "multipool"))
    x = 9 * torch.randn(4, 8, 9, 9, generator=torch.Generator().manual_seed(0))
    router = router_of(model)
    router.threshold.value.zero_()
    branches = torch.stack([x, plain(model[1][0].conv1, x), *(conv(x) for conv in router.dilated[0])])
    chosen = router.gates[0](x).argmax(1)
    assert len(chosen.unique()) == 4 and [conv.dilation[0] for conv in router.dilated[0]] == [2, 4]
    want = branches.gather(0, chosen[None, :, None].expand_as(branches[:1]))[0]
    torch.testing.assert_close(model[1][0].conv1(x), want, atol=1e-4, rtol=1e-4)


def test_a_closed_pixel_starts_by_adding_next_to_nothing():
    model, x = routed(resnet(1), images(), "pag"), images()
    block, features = model[1][0], model[0](x)
    branch = block.conv2(block.conv1(features).relu()) - block.conv2.bias[:, None, None]
    closed = block.conv2(features) - block.conv2.bias[:, None, None]
    assert closed.norm() < 0.4 * branch.norm()


def test_a_spliced_sentence_starts_as_its_own_and_ends_as_another():
    lengths = torch.arange(4, 12)[:, None]
    mask = (torch.arange(12) < lengths).long()
    with seeded(0):
        new = spliced(Batch((lengths * mask,), {"attention_mask": mask}))
    tokens = new.args[0]
    assert torch.equal(tokens > 0, new.mask) and torch.equal(tokens[:, :1], lengths)
    last = tokens.gather(1, new.mask.sum(1, keepdim=True) - 1)
    assert torch.equal(last, new.mask.sum(1, keepdim=True)) and (last != lengths).any()


def test_a_cascade_costs_each_stage_times_the_chance_of_reaching_it():
    model, x = routed(resnet(), images(), "cascade", stages=[0.5, 0.9]), images(20)
    router = router_of(model)
    router.threshold.value.fill_(uncertainty(router.stages[0](x)).median().item())
    unsure = [uncertainty(stage(x)) > router.threshold.value for stage in router.stages]
    reach = [20, int(unsure[0].sum()), int((unsure[0] & unsure[1]).sum())]
    costs = [count_macs(stage, Batch((x[:1],))) for stage in (*router.stages, resnet())]
    assert costs == sorted(set(costs)) and 0 < reach[2] <= reach[1] < 20
    assert count_macs(model, Batch((x,))) == sum(n * cost for n, cost in zip(reach, costs, strict=True))


def test_a_stage_answers_only_for_the_rows_that_it_keeps():
    model = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.6, 0.4]]).log()
    stage = torch.tensor([[5.0, 0], [0, 4], [3, 0], [0, 1]])
    assert [regret(stage, model, passed) for passed in (0, 0.25, 0.75)] == pytest.approx([0.2, 0.15, 0])


def test_a_cascade_may_let_only_one_class_leave():
    x, original = images(20), resnet()
    original[4].bias.data -= original(x).mean(0)
    model = with_setting(routed(original, images(), "cascade", only=[1]), 1)
    cheap = router_of(model).stages[0]
    cheap[4].bias.data -= cheap(x).mean(0)
    leaves = cheap(x).argmax(1) == 1
    assert leaves.any() and not leaves.all()
    torch.testing.assert_close(model(x), cheap(x).where(leaves[:, None], original(x)))


@pytest.mark.parametrize("cost", [lambda at: 1 - 0.9 * at, lambda at: 0.1 + 0.9 * (1 - at) ** 6])
def test_the_search_ends_in_the_band(cost):
    assert 0.69 <= cost(find_setting(cost, (1, 0.1), (0.69, 0.7), start=0.6, trials=8)) <= 0.7


def test_the_search_stays_within_a_budget_that_lies_on_a_step():
    assert (
        find_setting(lambda at: 0.9 if at < 0.4 else 0.6, (1, 0.1), (0.69, 0.7), start=0.3, trials=8) >= 0.4
    )
