"""The maths of each method for a frozen backbone."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.multitask.nets import X, batches, colour, net
from thinner import Tasks
from thinner.core.state import seeded
from thinner.multitask.adaptation import FineTune, make_adaptation
from thinner.multitask.adapters import Mask
from thinner.multitask.backbone import Backbone
from thinner.multitask.nettailor import choose_paths, expected_cost
from thinner.multitask.wrappers import AddedPart


@cache
def backbone():
    return Backbone(net(), X)


def built(method, shaken=True, **options):
    """A task's network with the backbone's head, and with noise on what the method added."""
    with seeded(0):
        model = make_adaptation(method, options).build(backbone(), None).eval()
        for part in (module for module in model.modules() if isinstance(module, AddedPart) and shaken):
            for parameter in part.parameters():
                parameter.detach().add_(torch.randn_like(parameter) / 4)
    return model


def test_the_graph_gives_the_head_and_the_chain_of_blocks():
    assert backbone().head == "fc"
    assert [[link.name for link in stage] for stage in backbone().stages("")] == [
        ["conv", "early"],
        ["late.0", "late.1"],
    ]


@pytest.mark.parametrize("method", ["dan", "series-adapter", "parallel-adapter", "piggyback"])
def test_an_untrained_task_is_the_backbone(method):
    assert torch.equal(built(method, shaken=False)(X), net()(X))


def test_dan_is_the_frozen_convolution_followed_by_a_1x1():
    conv = built("dan").conv
    mixing = torch.eye(4) + conv.parametrizations.weight[0].matrix
    assert_close(conv(X), F.conv2d(net().conv(X), mixing[..., None, None]))


def test_dan_fits_filters_that_lie_in_the_span_of_the_frozen_ones():
    method, tuned = make_adaptation("dan", {"start": "fitted"}), FineTune().build(backbone(), None)
    weight = tuned.early.conv1.weight.detach()
    weight.copy_(weight.flip(0) - 2 * weight.roll(1, 0))
    model = method.build(backbone(), None)
    method.imitate(model, tuned, backbone())
    assert_close(model.early.conv1.weight, weight)
    tasks = Tasks(net(), X)
    assert tasks.add("a", batches(colour), outputs=3, steps=3, method="dan", options=dict(method)).steps == 3


def test_a_parallel_adapter_is_a_1x1_beside_the_convolution():
    conv, x = built("parallel-adapter").late[0].conv1, X.repeat(1, 2, 1, 1)[:, :4]
    adapter = conv.parametrizations.weight[0]
    beside = F.conv2d(x, (adapter.gain * adapter.matrix)[..., None, None], stride=2)
    assert_close(conv(x), net().late[0].conv1(x) + beside)


def test_a_series_adapter_adds_a_1x1_of_the_normalised_output():
    conv, y = built("series-adapter").conv.train(), net().conv(X)
    adapter = conv.series_adapter
    normalised = F.batch_norm(y, None, None, adapter.norm.weight, adapter.norm.bias, training=True)
    assert_close(conv(X), y + F.conv2d(normalised, adapter.matrix[..., None, None]))


@pytest.mark.parametrize("method", ["dan", "series-adapter", "parallel-adapter"])
def test_a_linear_layers_adapter_has_low_rank_and_fuses(method):
    with seeded(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(108, 72, bias=False), nn.ReLU(), nn.Linear(72, 2))
    tasks = Tasks(model, X)
    tasks.add("a", batches(colour), outputs=3, steps=3, method=method)
    change = tasks.fuse("a")[1].weight - model[1].weight
    (adapter,) = (module for module in tasks["a"].modules() if isinstance(module, AddedPart))
    assert adapter.up.numel() + adapter.down.numel() <= change.numel() / 9
    assert torch.linalg.matrix_rank(change, rtol=1e-3) == len(adapter.down)
    assert_close(tasks.fuse("a")(X), tasks["a"](X))


def test_piggybacks_gradient_passes_the_threshold_unchanged():
    weight, slope, mask = torch.tensor([2.0, -3.0, 5.0]), torch.tensor([1.0, 10.0, 100.0]), Mask((3,))
    mask.open()
    assert_close(mask.scores.data, torch.full((3,), 0.01))
    mask.scores.data[1] = 0.004
    assert mask(weight).tolist() == [2, 0, 5]
    (mask(weight) @ slope).backward()
    assert torch.equal(mask.scores.grad, weight * slope)


def test_piggyback_stores_one_bit_a_weight_and_a_head(tmp_path):
    tasks = Tasks(backbone := net(width=8), X)
    tasks.add("a", batches(colour), outputs=3, steps=16, method="piggyback", options={"norms": False})
    weights = sum(p.numel() for p in backbone.parameters() if p.ndim == 4)
    assert 0 < tasks.save("a", tmp_path / "a") - weights / 8 - 4 * 17 * 3 < 800  # the header
    masked, frozen = tasks.fuse("a").early.conv1.weight, backbone.early.conv1.weight
    assert (masked == 0).any() and torch.equal(masked, frozen * (masked != 0))
    assert torch.equal(tasks["a"].norm.running_mean, backbone.norm.running_mean)


def test_nettailors_pruned_network_equals_the_mixture_with_those_weights_zeroed():
    model, paths, ran = built("nettailor"), ((0,), (1, 2), (0, 3)), []
    hooks = [
        mixture.shares.register_forward_hook(
            lambda _, __, shares, kept=kept: shares * torch.tensor([i in kept for i in range(len(shares))])
        )
        for mixture, kept in zip(model.mixtures, paths, strict=True)
    ]
    zeroed = model(X)
    for hook in hooks:
        hook.remove()
    assert not torch.allclose(model(X), zeroed)
    model.keep(paths)
    model.model.late[0].conv1.register_forward_hook(lambda *_: ran.append(1))
    assert_close(model(X), zeroed)
    assert not ran


def test_nettailors_cost_worked_by_hand():
    first, second = torch.tensor([0.75, 0.25]), torch.tensor([0.5, 0.25, 0.25])
    unfed, unread = 0.25 * 0.75, 0.5 * 0.75  # the first mixture's output
    by_hand = 8 * (0.75 - unread) + (0.25 - unread) + 4 * (0.5 - unfed) + 2 * (0.25 - unfed) + 3 * 0.25
    assert float(expected_cost([first, second], [[8, 1], [4, 2, 3]])) == pytest.approx(by_hand)


def test_nettailor_prunes_weak_paths_and_what_only_they_read():
    shares = [[0.9, 0.1], [0.6, 0.39, 0.01], [0.02, 0.01, 0.97, 0.0]]
    assert choose_paths(shares, 0.05, 0) == ((0, 1), (), (2,))
    assert choose_paths([[0.9, 0.1], [0.98, 0.01, 0.01]], 0.2, 1) == ((1,), (0,))
