"""The rules of the strategies that cut channels."""

from itertools import combinations, product

import pytest
import torch
from torch import nn

from tests.compression.models import mlp, noise, trained, unlabelled
from tests.strategies.contexts import context_for
from thinner.graph.costs import Energy, counts
from thinner.pruning.units import filters, outlets
from thinner.strategies import Proposal
from thinner.strategies.amc import Agent, _shapes, episode
from thinner.strategies.context import magnitudes
from thinner.strategies.ecc import Constraint, zeroed
from thinner.strategies.energy_aware import EnergyAware, by_energy, restore
from thinner.strategies.morphnet import ScalePenalty, penalty
from thinner.strategies.netadapt import attempts, best_of
from thinner.strategies.offer import cost_at
from thinner.strategies.width_mult import WidthMultiplier


@pytest.fixture(autouse=True)
def _no_grad():
    trained()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_half_the_width_quarters_dense_and_halves_depthwise_macs():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 1), nn.Conv2d(32, 4, 1)
    )
    context = context_for(model.eval(), noise(8, 3, 6, 6))
    half = {group: width // 2 for group, width in context.offer.whole.items()}
    sizes = WidthMultiplier().propose(context, context.offer.cost(half)).sizes
    assert sizes == half
    assert [count(sizes) / count({}) for count in counts(context.graph, "macs")] == [0.5, 0.5, 0.25, 0.5]


def test_netadapt_counts_the_consumer_and_picks_as_enumeration_does():
    model = mlp(10, 20, 30, 5)
    context = context_for(model, noise(32, 10))
    whole = context.offer.whole
    # Of 950 MACs, a unit of the first group takes 10 + 30, and one of the second 20 + 5.
    narrowed = list(attempts(context.offer, whole, 190 / 950))
    assert [list(sizes.values()) for sizes in narrowed] == [[15, 30], [20, 22]]
    errors, removed = [], []
    for index, count in ((0, 5), (2, 8)):
        masked = mlp(10, 20, 30, 5)
        removed.append(masked[index].weight.norm(dim=1).argsort()[:count])
        masked[index + 2].weight[:, removed[-1]] = 0
        errors.append(context.error(masked))
    best = best_of(context, Proposal(whole, magnitudes(context.graph, whole, filters, 2)), narrowed, 0, 0)
    assert best.sizes == narrowed[errors.index(min(errors))]
    assert context.error(context.build(best).model) == pytest.approx(min(errors), rel=1e-3)


def test_the_order_follows_energy_where_macs_disagree():
    model = nn.Sequential(
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, 512),
        nn.ReLU(),
        nn.Linear(512, 32),
    )
    context = context_for(model.eval(), noise(4, 8, 16, 16))
    assert by_energy(context.shrinker.cost, context.offer.whole)[-1].name == "5"
    assert by_energy(Energy(context.graph), context.offer.whole)[-1].name == "0"


def test_each_restored_unit_lowers_the_error_most():
    parts = torch.randn(9, 6)
    cut = torch.tensor([7, 0, 2, 3, 5, 8])
    left = cut.tolist()
    for count in (5, 4, 3):
        left = list(min(combinations(left, count), key=lambda gone: parts[list(gone)].sum(0).norm()))
        assert restore(parts @ parts.T, cut, count).tolist() == left


def test_the_refit_of_energy_aware_lowers_the_error():
    context = context_for(mlp(12, 48, 6), noise(128, 12))
    proposal = EnergyAware().propose(context, 0.5)
    assert context.error(context.build(proposal).model) < context.error(context.slice(proposal).model)


@pytest.mark.parametrize(("s", "y"), [(2.0, 0.0), (3.4, 0.1), (6.0, 0.6), (0.5, 0.0)])
def test_the_prox_of_ecc_equals_brute_force(s, y):
    scores, r1, rate = torch.rand(6), 0.7, 0.3

    def objective(gone):
        over = 6 - sum(gone) - s
        return scores[torch.tensor(gone)].sum() / (2 * rate) + r1 / 2 * max(over, 0) ** 2 + y * over

    assert tuple(zeroed(scores, s, y, r1, rate).tolist()) == min(
        product([False, True], repeat=6), key=objective
    )


@pytest.mark.parametrize("share", [0.5, 0.25])
def test_admm_reaches_the_budget_by_itself_and_its_duals_stay_positive(share):
    duals = []

    class Watched(Constraint):
        def after_step(self):
            super().after_step()
            duals.extend([*self.y, self.z])

    context = context_for(trained(), unlabelled(2), steps=60)
    hook = Watched({g: outlets(context.graph, g) for g in context.offer.whole}, context.shrinker.cost, share)
    context.train(
        context.trainable_copy(), 60, [hook], optimizer=lambda weights: torch.optim.Adam(weights, 1e-4)
    )
    assert min(duals) >= 0 and max(duals) > 0
    assert cost_at(
        context.shrinker.cost, dict(zip(context.offer.whole, hook.live, strict=True))
    ) == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("act", [lambda state: 1.0, lambda state: 0.0, lambda state: float(torch.rand(()))])
def test_every_episode_of_amc_meets_the_budget(act):
    offer = context_for(mlp(10, 20, 30, 20, 5), noise(32, 10)).offer
    for share in (0.1, 0.4, 0.9):
        assert offer.cost(episode(offer, _shapes(offer), offer.least, share, act).sizes) <= share


def test_the_agent_learns_from_the_last_reward():
    agent, states = Agent(2), list(torch.eye(2))
    for _ in range(40):
        actions = [agent.act(state, 0.5) for state in states]
        agent.remember(states, actions, -actions[1])
    agent.learn(60)
    assert agent.act(states[1], 1e-3) < 0.3


def test_with_binary_gammas_the_penalty_is_twice_an_interior_layer():
    context = context_for(mlp(10, 20, 30, 5), noise(32, 10))
    gammas = {
        group: (torch.arange(n) < k).float()
        for (group, n), k in zip(context.offer.whole.items(), (7, 12), strict=True)
    }
    assert 950 * float(penalty(context.shrinker.cost, gammas)) == pytest.approx(10 * 7 + 2 * 7 * 12 + 12 * 5)


def test_the_penalty_drives_gammas_down():
    context = context_for(trained(), unlabelled(2), steps=30)
    model = context.trainable_copy()
    hook = ScalePenalty(context.graph, model, context.offer.whole, context.shrinker.cost, 1.0)
    context.train(model, 30, [hook])
    assert model.blocks[0].bn1.weight.abs().mean() < 0.8 * trained().blocks[0].bn1.weight.abs().mean()
