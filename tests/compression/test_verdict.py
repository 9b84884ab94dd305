"""The report judges each kind of output in its own terms, and says first when the quality is gone."""

import json

import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import r2_score
from torch import nn

import thinner
from tests.compression.models import digits, mlp, noise, trained, unlabelled
from thinner.calibration.agreement import agreements
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs


class Changed(nn.Module):
    def __init__(self, change=lambda x: x):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(x)


def agreement(values, change, size=32):
    batches = [Batch((part,)) for part in values.split(size)]
    return agreements(Changed(), [Changed(change)], batches, Outputs.of(Changed(), batches))[0]


def test_a_ruined_model_says_so_first_everywhere():
    data = [x for x, _ in digits()[0]]
    report = thinner.compress(trained(), data, macs=0.03, refit=False, using="channels").report
    lead = "Most of the quality is gone"
    assert report.quality == "mostly gone" and report.agreement.top1 < 50
    assert str(report).startswith(lead) and f"<h1>{lead}" in report.to_html()
    assert next(iter(json.loads(report.to_json()).values())).startswith(lead)
    assert type(report).model_validate_json(report.to_json()).verdict == report.verdict


def test_the_first_sentence_has_the_metric_with_its_paired_interval_and_the_speed():
    test = digits()[1]
    result = thinner.compress(model := trained(), unlabelled(), macs=0.1, eval_data=test)
    hits = [torch.cat([m(x).argmax(1) == y for x, y in test]).double() * 100 for m in (model, result.model)]
    change, (low, high) = hits[1] - hits[0], result.report.metric.interval
    assert (low + high) / 2 == pytest.approx(float(change.mean()))
    assert (high - low) / 2 == pytest.approx(1.96 * float(change.std()) / len(change) ** 0.5, rel=0.3)
    first = result.report.verdict.split(". ")[0]
    assert f"{result.report.speedup}" in first and f"(a change of {low:+.2f} to {high:+.2f})" in first
    assert "flatters" not in str(result.report)


def test_the_worst_samples_are_named_by_their_place_in_the_data():
    data = unlabelled()
    result = thinner.compress(model := trained(), data, macs=0.3)
    report, x = result.report, torch.cat(data)
    ours, theirs = result.model(x).log_softmax(1), model(x).log_softmax(1)
    divergence = (theirs.exp() * (theirs - ours)).sum(1).tolist()
    assert len(report.agreement.worst) == 3
    for worst in report.agreement.worst:
        assert worst.damage == pytest.approx(divergence[worst.sample], rel=1e-3, abs=1e-5)
    assert f"worst on samples {report.agreement.worst[0].sample}, " in report.verdict
    low, high = report.agreement.interval
    assert low < report.agreement.top1 <= high <= 100 and "flatters" in str(report)


@pytest.mark.parametrize("size", [1, 7, 256])
def test_a_score_is_judged_over_all_samples_whatever_the_batches(size):
    scores = 5 * noise(128, 1)[0]
    scores[0] = 1e-4
    found = agreement(scores, lambda x: x + 0.15 * x.mul(9).cos(), size)
    assert found.r2 == pytest.approx(r2_score(scores, scores + 0.15 * scores.mul(9).cos()), abs=1e-5)
    assert found.rank_correlation == pytest.approx(spearmanr(scores, scores + 0.15 * scores.mul(9).cos())[0])
    assert found.cosine is None


@pytest.mark.parametrize("columns", [3, 60])
def test_offsets_and_units_do_not_hide_an_error(columns):
    units = torch.tensor([2.0, 1e6, 0.01]).repeat(columns // 3)
    values = noise(128, columns)[0] * units + torch.tensor([290.0, 0, 0]).repeat(columns // 3)
    for column in range(3):
        change = lambda x, column=column: x + units * (torch.arange(columns) % 3 == column) / 2  # noqa: E731
        assert agreement(values, change).r2 == pytest.approx(r2_score(values, change(values)), abs=0.005)


def test_boxes_and_scores_in_one_tensor_are_values_in_their_own_units():
    torch.manual_seed(0)
    values = torch.cat([640 * torch.rand(64, 4, 100), (torch.randn(64, 2, 100) * 3 - 7).sigmoid()], 1)
    found = agreement(values, lambda x: x * (torch.arange(6) < 4)[:, None])
    assert found.top1 is None and found.r2 == pytest.approx(4 / 6, abs=0.03)


def test_large_features_are_not_taken_for_logits():
    assert agreement(6 * noise(256, 16)[0], lambda x: x).top1 is None
    assert agreement(trained()(torch.cat(unlabelled())).detach(), lambda x: x).top1 == 100


def test_always_giving_the_common_answer_keeps_nothing():
    logits = {"logits": torch.eye(2)[(torch.arange(400) % 10 == 0).long()]}
    batches, outputs = [Batch((logits["logits"],))], Outputs({"output": "logits"})
    (found,) = agreements(Changed(), [Changed(lambda x: x * 0 + torch.tensor([1.0, 0]))], batches, outputs)
    assert found.top1 == pytest.approx(90) and found.kept < 0.1


def test_a_regressor_with_an_offset_is_held_to_its_r2():
    model, (data, test) = mlp(8, 64, 64, 2), (noise(64, 8, batches=8, seed=seed) for seed in (1, 2))
    model[4].bias.data += 290
    model[4].weight.data[1] *= 1000
    labelled = [(x, model(x).detach()) for x in test]
    result = thinner.compress(model, data, max_drop=0.05, eval_data=labelled)
    x = torch.cat(test)
    truth = r2_score(model(x).detach(), result.model(x).detach())
    assert result.report.metric.after.name == "r2" and 0.95 <= truth < 0.99
    assert result.report.metric.after.value == pytest.approx(truth, abs=1e-4)
    assert result.report.agreement.r2 == pytest.approx(truth, abs=0.04)


def test_what_all_samples_share_at_a_position_is_no_spread():
    torch.manual_seed(0)
    pose = 100 * torch.rand(21, 2)
    assert agreement(pose + noise(128, 21, 2)[0], lambda x: pose.expand_as(x)).r2 == pytest.approx(
        0, abs=0.03
    )


def test_one_dead_column_is_named():
    found = agreement(noise(128, 6)[0], lambda x: x * (torch.arange(6) != 4))
    assert found.r2 > 0.8 and found.worst_column[0] == 4 and found.kept < 0.1


def test_a_few_samples_do_not_hide_behind_an_offset():
    assert agreement(290 + noise(3, 1)[0], lambda x: x.mean(0).expand_as(x)).r2 == pytest.approx(0, abs=1e-3)


def test_a_rare_class_that_was_not_held_out_still_counts():
    model, x = mlp(8, 32, 2), torch.cat(noise(64, 8, batches=16))
    margin = model(x).diff().flatten().detach()
    model[2].bias.data[1] -= margin.quantile(0.99)
    blind = mlp(8, 32, 2)
    blind[2].bias.data[1] -= 100
    options = {"outputs": {"output": "logits"}, "steps": 1, "learning_rate": 1e-9}
    report = thinner.distill(model, blind, list(x.split(64)), **options).report
    assert report.agreement.top1 > 98 and report.quality == "mostly gone"
