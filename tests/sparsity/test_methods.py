"""Each training method's own rule, in a user's loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.sparsity.nets import Loop, fresh, labelled, sparsity_of, weights
from thinner.sparsity.nest import bridge
from thinner.training import Soap
from thinner.training.optimizer import reset_state

TOTAL = 153
"""The weights that a Loop keeps."""


def test_gradual_follows_a_cubic_and_then_freezes():
    loop = Loop("gradual", end=8, every=2, distribution="uniform")
    assert sparsity_of([loop.weight]) == 0
    assert sparsity_of([loop.step(4).weight]) == pytest.approx(0.875 * 0.8, abs=0.002)
    last = loop.step(4).live
    assert torch.equal(loop.step(4).weight != 0, last) and loop.counts == [102, 51]
    assert sparsity_of([Loop("gradual", initial=0.5, distribution="uniform").weight]) == pytest.approx(
        0.5, abs=0.002
    )


def test_a_skipped_step_does_not_skip_the_last_update():
    loop = Loop("gradual", end=4).step(3)
    loop.run.step += 2
    assert sum(loop.step().counts) == TOTAL


def test_dsd_holds_its_zeros_and_then_restarts_them_slowly():
    loop = Loop("dsd", 0.5, start=2, end=5, ends_dense=True, distribution="uniform")
    dormant = ~loop.step(2).live
    assert dormant.sum() == 256 and not loop.step(3).weight[dormant].any() and loop.live.all()
    loop.backward()
    gradient = loop.weight.grad.clone()
    loop.optimizer.step()
    assert torch.allclose(loop.weight[dormant], -0.005 * gradient[dormant])
    assert loop.optimizer.param_groups[0]["lr"] == 0.05 and loop.step(6).weight.all()


def test_dpf_moves_masked_weights_and_lets_them_return():
    loop = Loop("dpf", initial=0.8, every=1, rate=0.5)
    dormant, dense = ~loop.live, loop.masks.tensors[loop.masks.layers[0]]
    before = dense.clone()
    loop.backward()
    expected = before - 0.5 * (loop.weight.grad + 0.01 * before)
    loop.optimizer.step()
    assert torch.allclose(dense, expected) and torch.equal(loop.weight, dense * loop.live)
    assert loop.step(8).weight[dormant].any() and sum(loop.counts) == TOTAL


def test_set_drops_the_nearest_zero_of_each_sign():
    loop = Loop("set", fraction=0.5, curve="constant", every=1, rate=0)
    loop.weight.data = loop.weight.where(loop.weight > 0, loop.weight * 1e-3).detach()
    before, counts = loop.weight.detach().clone(), loop.counts
    after = loop.step().weight
    for side in (before > 0, before < 0):
        largest = before[side].abs().topk(int(side.sum()) // 2 - 1).indices
        assert after[side][largest].all() and after[side].count_nonzero() < 0.7 * side.sum()
    assert after.min() == before.min() and loop.counts == counts


def test_dsr_adapts_its_threshold_and_conserves_the_total_when_a_layer_fills():
    loop = Loop("dsr", 0.5, fraction=0.3, curve="constant", every=1, rate=0)
    loop.model[2].weight.data *= 100
    loop.masks.memory["threshold"] = 1e-4
    for parameter in loop.model.parameters():
        parameter.grad = None  # it reads none
    for _ in range(2):
        loop.optimizer.step()
    assert loop.masks.memory["threshold"] == 4e-4
    loop.masks.memory["threshold"] = 1.0
    loop.optimizer.step()
    assert loop.masks.memory["threshold"] == 0.5 and loop.counts == [128, 256]


@pytest.mark.parametrize("pattern", [None, "1:4"])
def test_deep_r_keeps_its_count_and_its_signs(pattern):
    loop = Loop("deep-r", 0.75, temperature=0.5, pattern=pattern)
    first, counts, signs = loop.live, loop.counts, loop.masks.tensors[loop.masks.layers[0]].clone()
    for _ in range(12):
        assert (loop.step().weight * signs >= 0).all() and loop.counts == counts
        assert not loop.weight[~loop.live].any()
    assert (loop.live & ~first).any()


def test_sparse_momentum_grows_where_dormant_weights_have_gathered_momentum():
    loop = Loop("sparse-momentum", every=3)
    before, momentum, counts = loop.live, 0, loop.counts
    for _ in range(3):
        loop.backward()
        momentum = 0.9 * momentum + 0.1 * loop.weight.grad
        loop.optimizer.step()
    born, still = loop.live & ~before, ~loop.live & ~before
    assert momentum[born].abs().min() >= momentum[still].abs().max() > 0
    assert sum(loop.counts) == TOTAL and loop.counts != counts


def test_rigl_grows_by_dense_gradients_in_place_of_an_update():
    loop = Loop("rigl", every=4, end=8, fraction=0.4).step(4)
    live, before, counts, bias = (
        loop.live,
        loop.weight.detach().clone(),
        loop.counts,
        loop.model[0].bias.clone(),
    )
    loop.backward()
    kept = before.abs() >= before.abs().flatten().topk(counts[0] - round(0.2 * counts[0])).values[-1]
    grown = loop.weight.grad.abs().masked_fill(kept, 0).flatten().topk(round(0.2 * counts[0])).indices
    loop.optimizer.step()
    assert torch.equal(loop.live, kept.flatten().index_fill(0, grown, True).view_as(kept))
    assert torch.equal(loop.weight, before * loop.live) and torch.equal(loop.model[0].bias, bias)
    momentum = loop.optimizer.state[loop.weight]["momentum_buffer"]
    assert not momentum[loop.live & ~live].any() and momentum[kept].all() and loop.counts == counts


@pytest.mark.parametrize("build", [torch.optim.Adam, partial(Soap, longest=0)])
def test_a_regrown_weight_starts_afresh_in_any_optimizer(build):
    weight, where = nn.Parameter(torch.ones(4, 2, 3).bfloat16()), torch.arange(24).view(4, 2, 3) % 5 == 0
    optimizer, weight.grad = build([weight], lr=0.1), torch.ones_like(weight)
    optimizer.step()
    weight.data[where] = 0
    reset_state(optimizer, weight, where)
    weight.grad.zero_()
    optimizer.step()
    assert not weight[where].any() and (weight[~where] < 0.87).all()


def test_a_new_neuron_opposes_the_bridging_gradient():
    gradient = torch.tensor([[0.1, -4.0, 0.2], [1.0, 0.0, 0.3]])
    for sign in (1, -1):
        fan_in, fan_out = bridge(sign * gradient, 1)
        assert torch.equal(fan_out[:, None] * fan_in, -sign * gradient * (gradient == -4))


def test_nest_grows_links_by_their_gradients_and_wakes_its_neurons():
    loop = Loop("nest", steps=40, every=2, dormant=0).step(2)
    before = loop.live
    loop.backward()
    gradient = loop.weight.grad.abs()
    loop.optimizer.step()
    assert gradient[loop.live & ~before].min() >= gradient[~loop.live].max()
    loop = Loop("nest", steps=40, dormant=0.5)
    (dormant,) = loop.masks.memory["dormant"]
    assert (
        len(dormant) == 16 and not loop.weight[dormant].any() and not loop.model[2].weight[:, dormant].any()
    )
    assert loop.step(7).weight[dormant].any(1).all() and sum(loop.counts) == pytest.approx(
        3 * TOTAL, rel=0.05
    )
    assert sum(loop.step(21).counts) == TOTAL


def test_nest_grows_filters_and_prunes_whatever_their_scale_before_batchnorm():
    def begun(scale, **options):
        model = fresh()
        model.blocks[0].conv1.weight.data[:3] *= scale
        model.blocks[0].bn1.running_var[:3] *= scale**2
        hook = thinner.Sparsifier(labelled()[0][0], 0.8, "nest", data=labelled(1), **options)
        return thinner.Run(model, torch.optim.SGD(model.parameters(), 0.01), [hook], steps=40)

    assert torch.equal(*(begun(scale, dormant=0).model.blocks[0].conv1.weight != 0 for scale in (1, 50)))
    run, (x, y) = begun(1, dormant=0.25, every=4), labelled()[0]
    weight, dormant = run.model.blocks[0].conv1.weight, run.hooks[0].masks.memory["dormant"][0]
    assert len(dormant) == 2 and not weight[dormant].any()
    for _ in range(5):
        F.cross_entropy(run.model(x), y).backward()
        run.optimizer.step()
    assert weight[dormant].flatten(1).any(1).all()


def test_variational_dropout_finds_the_inputs_that_do_not_matter():
    torch.manual_seed(0)
    model, x = nn.Linear(12, 2), torch.randn(256, 12)
    y, optimizer = x[:, :2] + 0.1 * torch.randn(256, 2), torch.optim.Adam(model.parameters(), 0.02)
    hook = thinner.Sparsifier(x, 0, "log-uniform", threshold=3, end=250, every=250, weight=0.1)
    with thinner.Run(model, optimizer, [hook], steps=250) as run:
        for step in range(250):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 250)
            optimizer.zero_grad()
            run.loss(F.mse_loss(model(x), y)).backward()
            optimizer.step()
    assert torch.equal(model.weight != 0, torch.eye(2, 12).bool()) and torch.equal(model(x), model(x))


def test_the_baselines_have_equal_weights_and_the_static_mask_never_moves(quick):
    run = partial(thinner.sparsify, fresh(24), labelled(1), 0.75, method="sparse-baselines", steps=2)
    counts = {
        kind: sum(int(w.count_nonzero()) for w in weights(run(options={"kind": kind}).model))
        for kind in ("dense", "thin", "static", "compressed")
    }
    assert counts["dense"] == pytest.approx(4 * counts["compressed"], abs=4)
    assert 0.9 * counts["compressed"] < counts["thin"] <= counts["compressed"]
    assert counts["static"] == counts["compressed"]
    loop = Loop("sparse-baselines")
    assert torch.equal(loop.live, loop.step(12).weight != 0)


def test_a_hook_says_what_data_it_lacks():
    model = nn.Linear(4, 4)
    hook = thinner.Sparsifier(torch.ones(2, 4), 0.5, score="obs")
    with pytest.raises(thinner.ThinnerError, match="gradual needs data"):
        thinner.Run(model, torch.optim.SGD(model.parameters(), 0.1), [hook], steps=4)


def test_a_methods_own_passes_leave_batchnorm_alone():
    model, (x, y) = fresh(), labelled()[0]
    hook = thinner.Sparsifier(x, 0.8, "nest", data=labelled(1), dormant=0.25, every=2)
    with thinner.Run(model, torch.optim.SGD(model.parameters(), 0.01), [hook], steps=40) as run:
        for _ in range(3):
            F.cross_entropy(model(x), y).backward()
            run.optimizer.step()
    assert model.blocks[0].bn1.num_batches_tracked == 3
