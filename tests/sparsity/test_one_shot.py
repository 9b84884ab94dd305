"""The maths of patterns, distributions, scores and one-shot methods."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.compression.models import mlp, noise, trained, unlabelled
from tests.sparsity.nets import sparsity_of, weights
from thinner.calibration.statistics import gather
from thinner.core.batches import read_batches
from thinner.graph import Graph
from thinner.pruning import Evidence
from thinner.sparsity.goal import Goal, Request, apportion
from thinner.sparsity.one_shot import Wanda, sparsegpt, wanda
from thinner.transforms.zeros.curvature import Curvature, KroneckerFactor
from thinner.transforms.zeros.pattern import Pattern, read_pattern


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def goal_of(model, data, sparsity=0.5):
    batches = list(read_batches(model, data))
    return Goal.of(Request.read(sparsity, None), Evidence(Graph(model, batches[0]), batches))


def correlated(rows, width):
    return torch.randn(rows, width) @ (torch.eye(width) + 0.5 * torch.randn(width, width))


def test_patterns_by_hand():
    scores = torch.tensor([[8.0, 7, 6, 5, 1, 2, 3, 4], [0, 0, 0, 9, 0, 0, 0.5, 0.2]])
    kept = [
        read_pattern(text).keep(scores, n).int().tolist() for text, n in [(None, 3), ("2x2", 4), ("1:4", 4)]
    ]
    assert kept[0] == [[1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0, 0]]
    assert kept[1] == [[0, 0, 1, 1, 0, 0, 0, 0]] * 2
    assert kept[2] == [[1, 0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 0, 0, 1, 0]]
    assert read_pattern("1:4").keep(scores, 5)[0].int().tolist() == [1, 1, 0, 0, 0, 0, 0, 1]
    assert read_pattern("1:4").keep(scores, 3)[1].int().tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(0, 1e3), st.integers(0, 50)), min_size=1, max_size=6), st.floats(0, 1))
def test_a_total_is_shared_out_exactly_even_when_layers_fill(layers, share):
    claims, room = (dict(enumerate(column)) for column in zip(*layers, strict=True))
    counts = apportion(total := int(share * sum(room.values())), claims, room, 1)
    assert sum(counts.values()) == total and all(0 <= counts[key] <= room[key] for key in room)


def test_distributions():
    model = mlp(10, 40, 100, 2)
    model[4].weight.data *= 1e-6
    goal = goal_of(model, noise(16, 10), 0.9)
    counts = {
        d: list(goal.counts(d, goal.scores("magnitude")).values()) for d in ("uniform", "erk", "global")
    }
    assert counts["uniform"] == [40, 400, 20] and sum(counts["global"]) == 460 and counts["global"][2] == 1
    assert counts["erk"] == pytest.approx([460 * sides / 292 for sides in (50, 140, 102)], abs=1.5)


def test_scores_that_read_data():
    model, x, y = mlp(6, 8, 5), correlated(64, 6), torch.randint(5, (64,))
    goal = goal_of(model, [(x, y)])
    layer, weight = goal.layers[0], model[0].weight
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), y, reduction="sum"), weight)
    assert torch.allclose(goal.scores("snip")[layer], (weight * gradient).abs(), atol=1e-6)
    moments = gather(model, goal.layers, goal.evidence.batches, goal.evidence.outputs).moments[layer]
    hessian, squares = torch.kron(moments.gradients, moments.inputs).double(), weight.flatten().double() ** 2
    for score, expected in (("obd", hessian.diagonal()), ("obs", 1 / hessian.inverse().diagonal())):
        assert torch.allclose(
            goal.scores(score)[layer].flatten().double(), squares * expected, rtol=1e-3, atol=0
        )


def test_wanda_ignores_the_scale_of_an_input_and_compares_within_rows():
    weight, x, scale = torch.randn(6, 20) * torch.rand(6, 1), torch.randn(50, 20), 10 ** torch.randn(20)
    sparse = wanda(weight, x.square().sum(0), Pattern(), 30)
    assert torch.equal(sparse != 0, wanda(weight / scale, (x * scale).square().sum(0), Pattern(), 30) != 0)
    best = (weight.abs() * x.norm(dim=0)).topk(5).indices
    assert torch.equal(sparse, torch.zeros(6, 20).scatter(1, best, weight.gather(1, best)))


def test_each_block_is_fed_by_the_sparse_ones_before_it():
    model, (x,) = mlp(8, 24, 8), noise(64, 8, batches=1)
    sparse = Wanda().apply(goal_of(model, [x], 0.75))[0]
    expected = [wanda(model[2].weight, m[:2](x).square().sum(0), Pattern(), 48) for m in (sparse, model)]
    assert torch.equal(sparse[2].weight, expected[0]) and not torch.equal(*expected)


def test_sparsegpt_is_one_optimal_surgery_after_another():
    weight, x = torch.randn(4, 140).double(), correlated(400, 140).double()
    gram = x.T @ x
    sparse, expected = sparsegpt(weight, gram, Pattern(), 280), weight.clone()
    damped = gram + 0.01 * gram.diagonal().mean() * torch.eye(140)
    for j in range(140):
        row = damped[j:, j:].inverse()[0]
        expected[:, j:] -= (expected[:, j] * (sparse[:, j] == 0))[:, None] * row / row[0]
    assert torch.allclose(sparse, expected, atol=1e-5) and sparse.count_nonzero() == 280
    assert (x @ (sparse - weight).T).norm() < 0.8 * (x @ (weight * (sparse == 0)).T).norm()


@pytest.mark.parametrize("pattern", [None, "2:4", "2x2"])
def test_sparsegpt_changes_no_survivor_under_a_diagonal_hessian(pattern):
    weight, gram = torch.randn(4, 8, 3), torch.rand(24).add(0.1).diag()
    sparse = sparsegpt(weight, gram, read_pattern(pattern), 48)
    assert torch.equal(sparse, weight * (sparse != 0)) and sparse.count_nonzero() == 48
    assert pattern != "2:4" or (sparse.view(4, 2, 4, 3).count_nonzero(2) == 2).all()
    gram[5, 5] = 0
    assert not sparsegpt(weight, gram, read_pattern(pattern), 48).flatten(1)[:, 5].any()


def test_admm_ends_at_the_best_weights_for_its_mask():
    weight, (g, a) = torch.randn(6, 12).double(), (correlated(99, n).double().T.cov() for n in (6, 12))
    curvature, hessian = Curvature(KroneckerFactor.of(g), KroneckerFactor.of(a)), torch.kron(g, a)
    sparse = curvature.sparsest(weight, Pattern().keep, 18, 90)
    live = sparse.flatten() != 0
    best = torch.linalg.solve(hessian[live][:, live], (hessian @ weight.flatten())[live])
    assert live.sum() == 18 and torch.allclose(sparse.flatten()[live], best, atol=1e-3)
    damage, change = curvature.damage(sparse - weight), sparse - weight
    assert damage == pytest.approx(float((g @ change @ a @ change.T).trace()))
    assert damage < 0.7 * curvature.damage(sparsegpt(weight, a, Pattern(), 18) - weight)


def test_the_predicted_damage_is_what_the_solver_does(quick):
    goal = goal_of(model := trained(), unlabelled(2))
    predicted = goal.solver.damage([0, 0.3, 0.7, 0.9])
    assert all(values[0] == 0 and (np.diff(values) > 0).all() for values in predicted.values())
    moments = gather(model, goal.layers, goal.evidence.batches, goal.evidence.outputs).moments
    sparse = goal.solver.solve(goal.solver.counts(dict.fromkeys(goal.layers[1:], 0.7)), refitted=False)
    assert [round(sparsity_of([weight]), 2) for weight in weights(sparse)] == [0] + [0.7] * 5
    for layer in goal.layers[1:]:
        assert (
            0.5
            < moments[layer].damage(layer.matrix(sparse) - layer.matrix(model)) / predicted[layer][2]
            < 1.2
        )


def test_a_tall_layers_damage_from_some_rows_and_moments_on_disk(quick, monkeypatch):
    monkeypatch.setattr("thinner.calibration.statistics._ROOM", 1)
    model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 4))
    goal = goal_of(model, noise(64, 8), 0.8)
    sparse = goal.solver.solve(goal.counts("damage", {}))
    assert sparsity_of(weights(sparse)) == pytest.approx(0.8, abs=1e-3) and not goal.solver._kept
