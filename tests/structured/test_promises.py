"""What every structured method promises, in `compress` and in the user's own loop."""

import copy
import signal
from functools import cache

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import thinner
from tests.compression.models import Net, digits, mlp, noise, same_state, sentences, trained, transformer
from tests.structured.loops import IDS, KEEPING, Tangle, size, step, train
from tests.training.tiny import accuracy, has_hooks
from thinner import ThinnerError
from thinner.core.weights import is_finite
from thinner.graph.edits import plan_of
from thinner.structured import SSS


def compress(id, **options):
    data = [(x[:24], y[:24]) for x, y in digits()[0][:3]]
    return thinner.compress(trained(), data, macs=0.5, steps=16, method=id, **options)


uninterrupted = cache(compress)


@pytest.mark.parametrize("id", IDS)
def test_a_cnn_meets_the_budget_and_reloads(id, tmp_path):
    state, result, x = torch.get_rng_state(), uninterrupted(id), digits()[1][0][0]
    assert 0.47 <= result.report.after.macs / result.report.before.macs <= 0.5
    assert id not in KEEPING or accuracy(result.model, digits()[1]) > 0.85
    assert torch.equal(state, torch.get_rng_state()) and not has_hooks(result.model)
    result.save(tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", Net())(x), result.model(x))


@pytest.mark.parametrize("id", IDS)
def test_a_run_that_is_stopped_in_each_phase_repeats_the_result(id, tmp_path):
    wanted = uninterrupted(id).model  # first, or the hook would count the steps that train the original
    taken, stops = [], (1 if id == "prune-from-scratch" else 5, 11)

    def count(optimizer, *_):
        if any(p.ndim == 4 for p in optimizer.param_groups[0]["params"]):
            taken.append(optimizer)
            if len(taken) in stops:
                signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count):
        for _ in stops:
            with pytest.raises(KeyboardInterrupt):
                compress(id, checkpoint=tmp_path / "run.pt")
        result = compress(id, checkpoint=tmp_path / "run.pt")
    assert same_state(result.model, wanted)
    assert len(taken) == 16 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("id", IDS)
def test_a_transformer_without_labels(id, tmp_path):
    def fresh():
        return transformer("BertForSequenceClassification", intermediate_size=96, num_hidden_layers=1)

    data = sentences(2)
    result = thinner.compress(fresh(), data, params=0.85, steps=6, method=id)
    assert 0.8 <= result.report.after.parameters / result.report.before.parameters <= 0.85
    result.save(tmp_path / "out")
    assert torch.equal(
        thinner.load(tmp_path / "out", fresh())(**data[0]).logits, result.model(**data[0]).logits
    )


@pytest.mark.parametrize("id", KEEPING)
def test_in_ones_own_loop_the_cut_changes_nothing(id, tmp_path):
    model, x = Tangle().double(), digits()[1][0][0].double()
    data = [(x[:16].double(), y[:16]) for x, y in digits()[0][:4]]
    small = train(model, id, data=data, params=0.6).shrink()
    assert (
        small.training and not has_hooks(model) and model.state_dict().keys() == Tangle().state_dict().keys()
    )
    assert 0.55 <= size(small) / size(model) <= 0.6
    assert small.stem[1].num_batches_tracked == 10
    assert_close(small.eval()(x), model.eval()(x))
    thinner.save(small, tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", Tangle().double()).eval()(x), small(x))


@pytest.mark.parametrize("id", KEEPING)
def test_ones_own_loop_keeps_most_of_the_accuracy(id):
    assert accuracy(train(trained().train(), id, steps=40).shrink().eval(), digits()[1]) > 0.85


@pytest.mark.parametrize("id", ["sss", "ssl", "growl", "slimming", "bn-ista", "vib", "variational"])
@pytest.mark.parametrize("fill", [0.0, 0.1])
def test_a_crushing_penalty_on_zero_or_equal_weights_empties_no_layer(id, fill):
    model, data = mlp(4, 8, 8, 3), [(x, torch.arange(6) % 3) for x in noise(6, 4)]
    nn.init.constant_(model[2].weight, fill)
    small = train(model, id, data=data, strength=1e6).shrink()
    assert all(map(is_finite, small.parameters())) and small[4].weight.any()
    assert not fill or small[2].weight.any()


@pytest.mark.parametrize("id", ["slimming", "growl", "vib", "c-sgd", "aofp", "prune-from-scratch"])
def test_16_bits_and_an_ignored_module(id):
    model, data = trained().bfloat16(), [x[:16].bfloat16() for x, _ in digits()[0][:2]]
    small = thinner.compress(model, data, macs=0.8, steps=4, method=id, ignore="blocks.0").model
    assert {p.dtype for p in small.parameters()} == {torch.bfloat16}
    assert same_state(small.blocks[0], model.blocks[0])


def test_a_model_that_has_lost_a_block_is_taken_further(tmp_path):
    data, x = [(x[:24], y[:24]) for x, y in digits()[0][:3]], digits()[1][0][0]
    shallow = thinner.compress(trained(), data, macs=0.7, using="blocks").model
    result = thinner.compress(shallow, data, macs=0.7, steps=4, method="sss")
    assert {"drop", "slice"} <= {edit.edit for edit in plan_of(result.model).edits}
    result.save(tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", Net())(x), result.model(x))


def test_widths_are_rounded():
    small = train(trained(), "sss", steps=4, round_to=8).shrink()
    assert {layer.out_channels % 8 for layer in small.modules() if isinstance(layer, nn.Conv2d)} == {0}


def test_a_run_that_fails_leaves_a_plain_model_with_its_function():
    model, (x, y) = trained(), digits()[0][0]
    optimizer, pruner = torch.optim.SGD(model.parameters(), 0.01), thinner.Pruner(x, macs=0.5)
    with (
        pytest.raises(ThinnerError, match="not over"),
        thinner.Run(model, optimizer, [pruner], steps=20) as run,
    ):
        for _ in range(5):
            step(model, optimizer, run, x, y)
        gated, twin = model(x), copy.deepcopy(model)
        pruner.shrink()
    assert_close(model(x), gated)
    assert not has_hooks(model) and size(pruner.shrink()) < 0.6 * size(model) and is_finite(twin(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: thinner.compress(mlp(8, 32, 4), noise(16, 8), macs=0.5, method="sss"), "Pass steps="),
        (lambda: compress("vib", using="rank"), "leaves out"),
        (lambda: SSS(strength=-1), "strength"),
        (lambda: thinner.Pruner(None, "sss"), "macs= and params="),
        (lambda: thinner.Pruner(None, "sss", macs=1.5), r"\(0, 1\]"),
        (lambda: thinner.Pruner(None, "sss", macs=0.5, ramp=1.5), "ramp"),
        (lambda: thinner.Pruner(None, "slim", macs=0.5), "Closest: 'slimming'"),
        (lambda: thinner.Pruner(None, "aofp", macs=0.5, round=3), "Closest: 'rounds'"),
        (lambda: train(trained(), "ssl", macs=0.001), "cannot reach"),
        (lambda: train(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), "slimming"), "cannot reach"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ThinnerError, match=message):
        call()
