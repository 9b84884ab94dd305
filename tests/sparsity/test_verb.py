"""`sparsify` as a user meets it."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.compression.models import digits, mlp, noise, same_state, trained, unlabelled
from tests.sparsity.nets import fresh, labelled, sparsity_of, weights
from thinner.graph.saving.store import saved_bytes

pytestmark = pytest.mark.usefixtures("quick")


def test_the_default_does_the_least_damage():
    found = {
        method: thinner.sparsify(trained(), unlabelled(4), 0.85, method=method).report
        for method in (None, "sparsegpt", "wanda", "magnitude")
    }
    damage = {method: report.agreement.damage for method, report in found.items()}
    assert 2 * damage.pop(None) < min(damage.values()) and damage["sparsegpt"] < damage["wanda"]
    assert all(report.sparsity == pytest.approx(0.85, abs=0.005) for report in found.values())


def test_the_report_and_the_saved_size(tmp_path):
    model = trained()
    result = thinner.sparsify(model, labelled(), 0.9, method="magnitude", eval_data=digits()[1][:1])
    report, text = result.report, " ".join(str(result).split())
    assert "Zeros alone make nothing faster" in text and "Zeros alone make nothing faster" in report.to_html()
    assert (
        report.command
        == "thinner.sparsify(model, data, sparsity=0.9, method='magnitude', eval_data=eval_data)"
    )
    assert report.metric.on == "eval_data" and report.after.macs == report.before.macs
    assert report.figures[1].after == saved_bytes(result.model)
    saved = saved_bytes(nn.ParameterList(weights(result.model)))
    assert saved < sum(weight.nbytes for weight in weights(model)) / 5
    for new, old in zip(weights(result.model), weights(model), strict=True):
        assert torch.equal(new, old.where(new != 0, 0))


def test_steps_learn_from_the_original_unless_it_is_untrained():
    polished = thinner.sparsify(trained(), labelled(), 0.9, steps=8, method="magnitude").report
    assert polished.training.held_out_after < polished.training.held_out_before and polished.sparsity >= 0.9
    assert "trained on the original's" in str(polished)
    taught = thinner.sparsify(fresh(16), digits()[0], 0.7, steps=40, samples=256).report
    assert "gradual" in str(taught) and "trained on the labels" in str(taught)
    assert taught.metric.after.value > 3 * taught.metric.before.value


@pytest.mark.parametrize("method", ["admm", "magnitude", "rigl"])
def test_ignored_and_frozen_modules(method):
    model = trained()
    model.head.requires_grad_(False)
    result = thinner.sparsify(model, unlabelled(1), 0.5, method=method, steps=2, ignore="blocks.0")
    assert same_state(result.model.blocks[0], model.blocks[0]) and len(result.report.parts) == 4
    assert not result.model.head.weight.requires_grad and not result.model.training


def test_a_sparsity_for_each_layer():
    result = thinner.sparsify(mlp(8, 16, 16, 4), noise(16, 8), {"[02]": 0.5, "2": 0.75})
    assert [sparsity_of([weight]) for weight in weights(result.model)] == [0.5, 0.75, 0]


@pytest.mark.parametrize("method", ["admm", "sparsegpt", "wanda", "log-uniform"])
def test_torchs_own_attention(method):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    result = thinner.sparsify(model, noise(8, 5, 16), 0.5, method=method, steps=2)
    assert result.report.sparsity == pytest.approx(0.5, abs=0.02) and len(result.report.parts) == 4
    assert result.report.agreement.cosine > 0.9


def test_a_layer_that_starts_at_zero_still_learns():
    model = mlp(8, 16, 4)
    nn.init.zeros_(model[2].weight)
    data = [(x, x[:, :4].argmax(1)) for x in noise(32, 8)]
    result = thinner.sparsify(model, data, 0.5, method="magnitude", distribution="uniform", steps=3)
    assert result.model[2].weight.any() and result.report.sparsity >= 0.5


def test_the_hook_takes_outputs_as_the_verb_does():
    data = noise(32, 8)

    def pruned(outputs):
        model = mlp(8, 16, 4)
        hook = thinner.Sparsifier(data[0], 0.5, "admm", data=data, outputs=outputs)
        with thinner.Run(model, torch.optim.SGD(model.parameters(), 0.1), [hook], steps=1):
            return model

    whole, part = pruned({"output": "values"}), pruned(lambda output: output[:, :2])
    assert sparsity_of(weights(whole)) >= 0.5 and not same_state(whole, part)
    with pytest.raises(thinner.ThinnerError, match="scors"):
        pruned("scors")


def test_a_loss_of_the_users():
    data, calls = [(x, x[:, :4]) for x in noise(32, 8)], []

    def loss(output, labels):
        calls.append(torch.is_grad_enabled())
        return F.l1_loss(output, labels)

    thinner.sparsify(mlp(8, 16, 4), data, 0.5, steps=5, loss=loss)
    assert sum(calls) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"sparsity": s}, "at least 0 and below 1")
            for s in (1, -0.1, 90, "0.9", None, True, {}, float("nan"))
        ),
        ({"sparsity": 0.9, "pattern": "2:4"}, "makes 0.5 of the weights zero"),
        ({"pattern": "4:2"}, "Write '2:4'"),
        ({"pattern": "4x1"}, "at least 0 and below 1"),
        ({"pattern": "2:4"}, "does not divide '0', which has 16 outputs and 6 inputs"),
        ({"sparsity": 0.999}, "would empty a layer"),
        ({"sparsity": {"hed": 0.5}}, "matches 'hed'"),
        ({"sparsity": 0.5, "ignore": "*"}, "no linear layer"),
        ({"sparsity": 0.5, "method": "rigl"}, "Pass steps="),
        ({"sparsity": 0.5, "method": "rigel"}, "Closest: 'rigl'"),
        ({"sparsity": 0.5, "method": "kd"}, "is a distillation method"),
        ({"sparsity": 0.5, "method": "set", "steps": 9, "options": {"end": 10}}, "takes 10 steps"),
        ({"sparsity": 0.5, "method": "set", "steps": 9, "options": {"start": 5, "end": 4}}, "after its end"),
        ({"sparsity": 0.5, "method": "wanda", "score": "obd"}, "no option 'score'"),
        ({"sparsity": 0.5, "distribution": "even"}, "'uniform', 'erk'"),
        ({"sparsity": 0.5, "score": "snip"}, "needs a loss"),
        ({"sparsity": 0.5, "steps": 2, "learn_from": "labels"}, "needs labels"),
        ({"sparsity": 0.5, "learn_from": "teacher"}, "'original' or 'labels'"),
        ({"sparsity": 0.5, "pattern": "2x2", "method": "deep-r", "steps": 2}, "single weights"),
        ({"sparsity": 0.5, "learnin_rate": 1}, "Closest: 'learning_rate'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(thinner.ThinnerError, match=re.escape(message)):
        thinner.sparsify(mlp(6, 16, 4), noise(8, 6, batches=1), **options)
