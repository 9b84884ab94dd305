"""Each criterion against a hand-worked case or a slow reference."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thinner
from tests.pruning.models import cnn, evidence_of, labelled_images, mlp, scores
from thinner.graph import Cut
from thinner.graph.edits import cut_safely
from thinner.pruning import criteria
from thinner.pruning.channels import compensate


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def with_weights(model, *weights):
    for layer, weight in zip(model[::2], weights, strict=False):
        layer.weight.data.copy_(torch.as_tensor(weight))
    return model


def gated(model, x, gate):
    """The CNN's output with its hidden channels scaled."""
    return model[3:](model[:3](x) * gate[:, None, None])


def finite_difference(function, size, step=1e-6):
    """The gradient of `function` at a vector of ones."""
    with torch.no_grad():
        shifts = step * torch.eye(size, dtype=torch.float64)
        return torch.stack([(function(1 + d) - function(1 - d)) / (2 * step) for d in shifts])


def example_slopes(model, data):
    rows = []
    for x, labels in data:
        for image, label in zip(x.split(1), labels.split(1), strict=True):
            hidden = model[:3](image)
            (gradient,) = torch.autograd.grad(F.cross_entropy(model[3:](hidden), label), hidden)
            rows.append((hidden * gradient).sum((0, 2, 3)).detach())
    return torch.stack(rows)


def test_l1_norm_cut_equals_the_net_masked_after_batchnorm():
    model, [(x, _)] = cnn(), labelled_images(4)
    norms = model[0].weight.detach().abs().sum((1, 2, 3))
    assert_close(scores("l1-norm", model, [x])["0"], norms)
    mask = (norms > norms.sort().values[1]).double()
    assert_close(thinner.prune(model, x, 1 / 3)(x), gated(model, x, mask))


def test_fpgm_removes_the_filter_nearest_the_median():
    model = with_weights(mlp(1, 5, 1), column(0, 4, 5, 6, 20))
    assert scores("fpgm", model, [column(1)])["0"].tolist() == [35, 23, 22, 23, 65]
    assert thinner.prune(model, column(1), 0.2, criterion="fpgm")[0].weight[:, 0].tolist() == [0, 4, 6, 20]


def test_random_is_uniform_and_ignores_the_weights():
    model, x = mlp(2, 8, 1), torch.ones(1, 2).double()
    evidence = evidence_of(model, [x])
    removed = torch.zeros(8)
    for evidence.seed in range(2000):
        removed[criteria.random(evidence.graph.free[0], evidence).argsort()[:2]] += 1
    assert (removed - 500).abs().max() < 80  # four standard deviations
    before = scores("random", model, [x])
    model[0].weight.data.normal_()
    assert_close(scores("random", model, [x]), before)
    assert thinner.prune(model, x, 0.25, criterion="random")[0].out_features == 6


def test_apoz_counts_zeros_before_pooling_whatever_the_batches():
    model, [(x, _)] = cnn(), labelled_images(7)
    model.insert(3, nn.MaxPool2d(2))
    model[1].bias.data[2] = -100
    found = scores("apoz", model, [x])["0"]
    assert found[2] == 0
    assert_close(found, (model[:3](x) != 0).double().mean((0, 2, 3)))
    assert_close(scores("apoz", model, x.split([1, 4, 2]))["0"], found)


def test_entropy_is_zero_for_a_constant_and_ln_m_for_an_even_spread():
    model = with_weights(mlp(1, 2, 1), column(0, 1))
    model[0].bias.data.fill_(1)
    found = scores(partial(criteria.entropy, bins=8), model, column(*range(64)).split(24))["0"]
    assert found.tolist() == pytest.approx([0, math.log(8)])


def test_obd_is_the_exact_rise_of_a_quadratic_at_its_minimum():
    model, x = mlp(3, 4, 1, activation=nn.Tanh), torch.randn(9, 3).double()
    output = model(x).detach()
    rises = []
    for unit in range(4):
        silenced = copy.deepcopy(model)
        silenced[2].weight.data[:, unit] = 0
        rises.append((silenced(x) - output).square().mean().detach())
    # The damage is the squared error over the variance of the output.
    assert_close(
        scores("obd", model, x.split(1))["0"],
        torch.stack(rises) / output.var(correction=0),
        rtol=1e-3,
        atol=0,
    )


def test_obs_follows_the_least_squares_refit_of_a_regression():
    model = with_weights(
        mlp(5, 5, 1, activation=nn.Identity, bias=False), torch.eye(5), [[3, 2.5, 1, 2, 0.6]]
    )
    x = torch.randn(500, 5).double()
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]  # a heavy feature that another can stand in for
    y = model(x).detach()

    def refit(kept):
        return torch.linalg.lstsq(x[:, kept], y).solution

    def error(kept):
        return (x[:, kept] @ refit(kept) - y).norm()

    kept, order = list(range(5)), []
    while len(kept) > 1:
        order.append(min(kept, key=lambda q: error([i for i in kept if i != q])))
        kept.remove(order[-1])
    assert order[0] == 1
    assert scores("obs", model, [x])["0"].argsort().tolist() == order + kept
    others = torch.tensor([0, 2, 3, 4])
    assert_close(compensate(model[2].weight.detach(), x.T @ x, others), refit(others).T)


def test_taylor_act_matches_a_loop_over_examples():
    model, data = cnn(), labelled_images(3, 2)
    assert_close(
        scores("taylor-act", model, data)["0"], F.normalize(example_slopes(model, data).abs().mean(0), dim=0)
    )


def test_taylor_act_cancels_across_pixels_but_not_across_examples():
    model = nn.Sequential(nn.Conv1d(2, 2, 1, bias=False), nn.Identity(), nn.Conv1d(2, 1, 1)).double()
    with_weights(model, torch.eye(2)[..., None], torch.ones(1, 2, 1))
    x = torch.tensor([[[1, -1], [1, 1]], [[1, -1], [-1, -1]]]).double()
    assert scores("taylor-act", model, [x], loss=lambda output, _: output.mean())["0"].tolist() == [0, 1]


def test_taylor_weight_is_the_squared_slope_of_a_gate_after_batchnorm():
    model, data = cnn(), labelled_images(3, 4)
    gamma, beta, squares = model[1].weight, model[1].bias, []
    for x, labels in data:
        d_gamma, d_beta = torch.autograd.grad(F.cross_entropy(model(x), labels), [gamma, beta])
        squares.append((gamma * d_gamma + beta * d_beta).detach().square())
    assert_close(scores("taylor-weight", model, data)["0"], torch.stack(squares).mean(0), atol=0, rtol=1e-9)


def test_fisher_squares_each_example_not_the_batch():
    model, data = cnn(), labelled_images(5)
    slopes, found = example_slopes(model, data), scores("fisher", model, data)["0"]
    assert_close(found, slopes.square().mean(0) / 2, atol=0, rtol=1e-9)
    assert not torch.allclose(found, slopes.mean(0).square() / 2, rtol=0.1)
    macs = 5 * 16 * 9 * (2 + 3)
    assert_close(scores(partial(criteria.fisher, per_mac=0.5), model, data)["0"], found - 0.5 * macs)


def test_snip_is_proportional_to_the_slope_in_each_weights_mask():
    model = mlp(2, 3, 4, 3, activation=nn.Tanh)
    x, labels = torch.randn(5, 2).double(), torch.randint(3, (5,))

    def sensitivity(name):
        weight = model.get_parameter(name)

        def loss(mask):
            masked = {name: weight * mask.view_as(weight)}
            return F.cross_entropy(torch.func.functional_call(model, masked, x), labels)

        return finite_difference(loss, weight.numel()).view_as(weight).abs().sum(1)

    want = torch.cat([sensitivity("0.weight"), sensitivity("2.weight")])
    found = scores("snip", model, [(x, labels), (-x, labels)])
    assert_close(torch.cat([found["0"], found["2"]]), want / want.sum())


@pytest.mark.parametrize("classes", [True, False])
def test_skeleton_is_a_moving_average_of_the_signed_slope(classes):
    model, data, want = cnn(), labelled_images(3, 3), 0
    data = data if classes else [(x, torch.randn(3, 3).double()) for x, _ in data]
    for x, labels in data:

        def error(gate, x=x, labels=labels):
            output = gated(model, x, gate)
            return (F.one_hot(labels, 3) - output.softmax(1) if classes else labels - output).abs().sum()

        want = 0.8 * want - 0.2 * finite_difference(error, 6)
    assert want.min() < 0 < want.max()
    assert_close(scores("skeleton", model, data)["0"], want)


def test_oracle_equals_deleting_each_filter():
    model, [(x, labels)] = cnn(), labelled_images(7)
    graph = evidence_of(model, [x]).graph
    cuts = [cut_safely(graph, partial(Cut, graph, {graph.free[0]: [unit]}))[0] for unit in range(6)]
    rises = [F.cross_entropy(m(x[:5]), labels[:5]) - F.cross_entropy(model(x[:5]), labels[:5]) for m in cuts]
    data = list(zip(x.split(3), labels.split(3), strict=True))
    assert_close(scores(partial(criteria.oracle, samples=5), model, data)["0"], torch.stack(rises).detach())
