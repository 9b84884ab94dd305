import pytest
import torch
from torch import nn

from tests.distillation.test_distill import Sure, teacher
from tests.training.tiny import accuracy, bert, cnn, has_hooks, images, same, sentences, weights
from thinner import prune
from thinner.calibration.sample import draw
from thinner.core.outputs import Outputs
from thinner.core.state import clone, seeded
from thinner.distillation.recovery import recover
from thinner.training import Hook, Trainer, TrainingOptions

INPUTS = [x for x, _ in images()]


@torch.no_grad()
def damaged(model, by=0.3):
    copy = clone(model)
    with seeded(0):
        for parameter in copy.parameters():
            parameter.mul_(1 + by * torch.randn_like(parameter))
    return copy


def run(original, small, data, steps=20, kinds=None, **options):
    sample = draw(original, data)
    outputs = Outputs.infer(sample.example.feed(original), sample.example, kinds)
    return recover(Trainer(data, TrainingOptions(steps=steps, **options), original, sample), small, outputs)


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (cnn, INPUTS),
        (lambda: cnn().double().requires_grad_(False), [x.double() for x in INPUTS]),
        (lambda: nn.Sequential(nn.Flatten(), cnn(24).head).eval(), INPUTS),
        (bert, sentences(16)),
    ],
    ids=["cnn", "frozen float64", "no hidden layer", "transformer"],
)
def test_damage_falls_and_nothing_else_changes(build, data):
    original = build()
    small, saved, flags = (
        damaged(original),
        weights(original),
        [p.requires_grad for p in original.parameters()],
    )
    summary = run(original, small, data)
    assert summary.kept and summary.held_out_after < 0.7 * summary.held_out_before
    assert same(original, saved) and [p.requires_grad for p in small.parameters()] == flags
    assert not (has_hooks(original) or has_hooks(small) or small.training)


def test_a_narrower_model_recovers():
    narrower = prune(cnn(6), INPUTS[0], ratio=0.35)
    summary = run(cnn(6), narrower, INPUTS, steps=40)
    assert narrower.head.in_features < 12
    assert summary.held_out_after < 0.7 * summary.held_out_before


def test_training_that_does_harm_is_undone():
    small = damaged(cnn(), by=0.01)
    before = small(INPUTS[0])
    summary = run(cnn(), small, INPUTS, steps=4, learning_rate=2.0)
    assert not summary.kept and summary.held_out_after == summary.held_out_before
    torch.testing.assert_close(small(INPUTS[0]), before)


def test_a_model_that_views_its_maps_is_fed_as_it_needs():
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(len(x), -1))

    original = Viewing(cnn().stem, cnn(32).head)
    assert run(original, damaged(original), INPUTS, steps=8).kept


def test_a_recovered_classifier_is_not_undone_for_being_too_sure():
    small = Sure(damaged(teacher(), by=1.0))
    before = accuracy(small, images(seed=1))
    assert run(teacher(), small, INPUTS, steps=30, kinds={"output": "logits"}).kept
    assert accuracy(small, images(seed=1)) > before + 0.1


class FirstLayerGradients(Hook):
    """Notes, at each step, whether the loss on the outputs reaches the first layer."""

    def setup(self, run):
        self.weight, self.reached = next(run.model.parameters()), []

    def loss(self, batch, output, terms):
        (gradient,) = torch.autograd.grad(terms["outputs"], self.weight, retain_graph=True, allow_unused=True)
        self.reached.append(gradient is not None)
        return terms


@pytest.mark.parametrize(
    ("build", "data"), [(cnn, INPUTS), (bert, sentences(16))], ids=["cnn", "transformer"]
)
@pytest.mark.parametrize("by_positions", [0.0, 0.5])
def test_a_refitted_model_learns_block_by_block_and_then_whole(build, data, by_positions):
    original, watcher = build(), FirstLayerGradients()
    small, sample = damaged(original), draw(original, data)
    trainer = Trainer(data, TrainingOptions(steps=18), original, sample)
    outputs = Outputs.infer(sample.example.feed(original), sample.example)
    summary = recover(trainer, small, outputs, [watcher], by_positions=by_positions, refitted=True)
    assert watcher.reached == [bool(by_positions)] * 6 + [True] * 12
    assert summary.kept and not has_hooks(small)
