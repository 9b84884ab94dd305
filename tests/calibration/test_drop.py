import pytest
import torch
from torch import nn

from thinner.calibration import drop
from thinner.calibration.agreement import Answers, agreements
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.calls = noise, 0

    def forward(self, x):
        self.calls += 1
        return x + self.noise * torch.sin(1000 * x)


def compared(x, noise, kind):
    batches = [Batch((part,)) for part in x.split(500)]
    outputs = Outputs.of(nn.Identity(), batches, {"output": kind})
    return agreements(nn.Identity(), [Noisy(noise)], batches, outputs)[0]


@pytest.mark.parametrize(("classes", "noise"), [(2, 1.0), (10, 0.5), (10, 1.5), (100, 1.0)])
def test_the_estimate_is_the_loss_of_a_calibrated_classifier(classes, noise):
    generator = torch.Generator().manual_seed(classes)
    logits = 3 * torch.randn(40_000, classes, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    before, after = (
        100 * (y.argmax(1) == labels).double().mean().item() for y in (logits, Noisy(noise)(logits))
    )
    found = compared(logits, noise, "logits")
    assert found.drop.points == pytest.approx(before - after, abs=0.35) and found.drop.points > 0.3
    predicted = drop.points_per_damage(drop.CLASSES, [logits]) * found.softened
    assert predicted == pytest.approx(found.drop.points, rel=0.4)


def test_few_samples_without_a_change_leave_a_doubt():
    found = compared(torch.eye(20) * 10, 0.0, "logits").drop
    assert found.points == 0 and found.standard_error > 1 and found.at_most > 0.5


@pytest.mark.parametrize(
    ("shape", "kind", "rule"),
    [
        ((64, 1000), "logits", drop.CLASSES),
        ((8, 32, 300), "logits", drop.TOKENS),
        ((64, 384), "values", drop.VECTORS),
        ((16, 64, 7, 7), "values", drop.VECTORS),
        ((16, 3, 40, 40), "values", drop.IMAGES),
        ((256, 2), "values", drop.VALUES),
    ],
)
def test_each_kind_of_output_has_its_point(shape, kind, rule):
    found = compared(torch.randn(shape, generator=torch.Generator().manual_seed(0)), 0.1, kind)
    assert found.drop.point == rule.point
    if rule.damage:
        assert found.drop.points == pytest.approx(found.damage / rule.damage)


def test_the_original_runs_once_for_many_comparisons():
    original, batches = Noisy(0), [Batch((x,)) for x in torch.randn(3, 8, 4)]
    answers, runs = Answers(original, batches, Outputs.of(nn.Identity(), batches)), []
    original.register_forward_hook(lambda *_: runs.append(1))
    first, second = (answers.agreements([Noisy(0.1)])[0] for _ in range(2))
    assert first == second and len(runs) == len(batches)
