"""What holds for every registered method."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import same_state, sentences, transformer
from tests.sparsity.nets import Loop, fresh, labelled, sparsity_of, weights
from thinner.sparsity.method import OneShot

METHODS = {method.id: method.implementation for method in thinner.methods("sparsity")}
ADAM = partial(torch.optim.AdamW, lr=0.01)

pytestmark = pytest.mark.usefixtures("quick")


class Interrupted:
    """Data whose reader is interrupted when the loop has taken so many batches."""

    def __init__(self, batches, after):
        self.batches, self.left = batches, after + len(batches)

    def __iter__(self):
        for batch in self.batches:
            if not (left := self.left):
                raise KeyboardInterrupt
            self.left = left - 1
            yield batch


@pytest.mark.parametrize("method", METHODS)
def test_it_meets_the_budget_reloads_and_resumes(method, tmp_path):
    model, checkpoint = fresh(), tmp_path / "run.pt"
    run = partial(
        thinner.sparsify, sparsity=0.8, method=method, steps=8, checkpoint=checkpoint, optimizer=ADAM
    )
    states = torch.get_rng_state(), random.getstate()
    result = run(model, labelled())
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert same_state(model, fresh()) and result.model.training
    assert 0.8 <= sparsity_of(weights(result.model)) == pytest.approx(result.report.sparsity)
    assert result.report.sparsity < 0.82 and all(weight.any() for weight in weights(result.model))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in result.model.modules())
    result.save(tmp_path / "out")
    assert same_state(thinner.load(tmp_path / "out", fresh()), result.model)
    with pytest.raises(KeyboardInterrupt):
        run(model, Interrupted(labelled(), 3))
    resumed = run(model, labelled())
    assert resumed.report.training.resumed_from == 3 and same_state(resumed.model, result.model)


@pytest.mark.parametrize("method", METHODS)
def test_two_of_four_in_a_transformer(method):
    model = transformer("GPT2LMHeadModel", num_hidden_layers=1)
    steps = 0 if issubclass(METHODS[method], OneShot) else 4
    result = thinner.sparsify(model, sentences(1), pattern="2:4", method=method, steps=steps, optimizer=ADAM)
    assert (
        len(result.report.parts) == 4 and result.model.lm_head.weight is result.model.transformer.wte.weight
    )
    for part in result.report.parts:
        groups = result.model.get_submodule(part.name).weight.T.unflatten(1, (-1, 4))
        assert groups.count_nonzero(2).max() == 2 and part.after > 0.4 * part.before


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"deep-r"}))
def test_blocks_in_the_users_loop(method):
    loop = Loop(method, 0.75, pattern="4x2").step(12)
    for model in (copy.deepcopy(loop.model), loop.model):
        assert sparsity_of(weights(model)) >= 0.75 and sum(loop.counts) == 192
        blocks = model[0].weight.view(8, 4, 8, 2).count_nonzero((1, 3))
        assert set(blocks.flatten().tolist()) == {0, 8}


@pytest.mark.parametrize("method", ["rigl", "dpf", "log-uniform"])
def test_a_loop_may_load_its_weights_before_the_hook_starts(method):
    whole, first = Loop(method, score="random").step(12), Loop(method, score="random").step(5)
    saved = copy.deepcopy([part.state_dict() for part in (first.run, first.optimizer, first.model)])
    second = Loop(method, score="random")
    second.model[0].bias.data, second.model[2].bias.data = saved[2]["0.bias"], saved[2]["2.bias"]
    second.run.load_state_dict(saved[0])
    second.optimizer.load_state_dict(saved[1])
    assert same_state(second.model, first.model) and second.counts == first.counts
    assert second.step(7).counts == whole.counts


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("method", ["admm", "sparsegpt", "rigl", "log-uniform"])
def test_other_dtypes(method, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(dtype)
    result = thinner.sparsify(model, [torch.randn(32, 8).to(dtype)], 0.5, method=method, steps=3)
    assert result.report.sparsity == pytest.approx(0.5, abs=0.02) and result.model[0].weight.dtype == dtype


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_shortest_runs_end_sparse(steps):
    for method in METHODS:
        assert sparsity_of(weights(Loop(method, steps=steps).step(steps).model)) >= 0.8, method
