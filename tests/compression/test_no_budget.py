import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import (
    digits,
    mlp,
    noise,
    same_state,
    sentences,
    trained,
    transformer,
    unlabelled,
)
from thinner.backends.onnx.exports import Exports
from thinner.compression.judge import Judge
from thinner.core.errors import DataError

pytestmark = pytest.mark.usefixtures("clock")
EXAMPLE = torch.rand(16, 1, 8, 8)


def without(monkeypatch, *modules):
    from thinner.backends.export.formats import openvino_core

    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    if "openvino" in modules:
        monkeypatch.setattr("thinner.backends.openvino.openvino_core", openvino_core.__wrapped__)


def test_it_is_the_fastest_of_the_curve_within_a_point(monkeypatch):
    pytest.importorskip("openvino")
    written, write = [], Exports._write
    monkeypatch.setattr(Exports, "_write", lambda *given: written.append(1) or write(*given))
    result = thinner.compress(trained(), unlabelled(16), example=EXAMPLE)
    report = result.report
    chosen = report.curve[report.choice.index]
    assert chosen.lost == pytest.approx(report.agreement.drop.at_most) and chosen.lost <= 1
    assert all(p.speedup.median <= 1.04 * report.speedup.median for p in report.curve if p.lost <= 1)
    plain = next(point for point in report.curve if point.budget == "plain int8")
    assert plain.plain and report.speedup.median > 1.1 * plain.speedup.median and chosen.macs < 1
    assert report.choice.runtimes.keys() == {"openvino", "onnxruntime", "eager"}
    assert len(written) == 1 + sum(point.macs < 1 for point in report.curve), "the original is exported once"
    assert report.agreement.samples == 512 and len(report.agreement.worst) == 3
    before, after = (
        thinner.evaluate(model, digits()[1]).value for model in (trained(), result.artifact.model)
    )
    assert before - after < 2.5
    for text in (str(report), report.to_html()):
        assert "(chosen)" in text and "For another point" in text and "plain int8" in text


def test_a_cut_that_fails_only_once_it_is_rounded_is_followed_by_a_milder_one(monkeypatch):
    pytest.importorskip("onnxruntime")

    def judged(self, candidate, judged=Judge.judged):
        is_deep = candidate.artifact and candidate.share < 0.6
        return replace(judged(self, candidate), lost=5.0 if is_deep else 0.0)

    monkeypatch.setattr(Judge, "judged", judged)
    monkeypatch.setattr(Judge, "rate", 1e-3)
    model, example = mlp(64, 256, 48), torch.rand(64, 64)
    report = thinner.compress(model, noise(32, 64), runtime="onnxruntime", example=example).report
    assert any(point.lost == 5 for point in report.curve) and report.curve[report.choice.index].macs < 1


def test_a_faster_runtime_wins_though_it_is_tried_later(monkeypatch):
    pytest.importorskip("openvino")
    from thinner.backends.openvino import OpenVino

    def twice_as_slow(self, model, example):
        return lambda: 2 * model.stopwatch(example)()

    monkeypatch.setattr(OpenVino, "stopwatch", twice_as_slow)
    report = thinner.compress(mlp(64, 256, 48), noise(32, 64), example=torch.rand(64, 64)).report
    assert (report.after.latency.runtime, report.precision) == ("onnxruntime", "int8")
    assert report.choice.point == "a cosine of 0.99" and report.agreement.cosine > 0.99


def test_a_plain_alternative_that_is_as_good_is_the_result(clock):
    pytest.importorskip("openvino")
    if not thinner.backends.read_backend("openvino").default_precision:
        pytest.skip("this processor has no bfloat16")
    clock["int8"] = 0.9
    report = thinner.compress(
        nn.Linear(256, 256), noise(32, 256), runtime="openvino", example=torch.rand(64, 256)
    ).report
    assert report.curve[report.choice.index].budget == "openvino's default" and report.precision == "bfloat16"


def test_with_nothing_to_gain_the_result_is_the_original_and_says_so():
    model = nn.Linear(64, 8)
    result = thinner.compress(model, noise(32, 64), runtime="eager")
    assert result.report.choice.index is None and same_state(result.model, model)
    assert result.report.verdict.startswith("Nothing faster keeps the quality")


def test_without_a_runtime_it_works_in_pytorch_and_names_the_extra(monkeypatch):
    without(monkeypatch, "openvino", "onnxruntime")
    report = thinner.compress(trained(), unlabelled(16), example=EXAMPLE).report
    assert report.after.latency.runtime == "eager" and report.speedup.median > 1.1
    assert 'pip install ".[openvino]"' in report.notes[0]
    with pytest.raises(thinner.ThinnerError, match="pip install"):
        thinner.compress(trained(), unlabelled(16), precision="int8")


def test_a_model_that_cannot_be_exported_stays_in_pytorch():
    pytest.importorskip("onnxruntime")

    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.abs().sum() > 0 else -x)

    report = thinner.compress(Branching(*mlp(16, 64, 4)), noise(32, 16)).report
    assert report.after.latency.runtime == "eager" and "was left out" in report.notes[0]


@pytest.mark.parametrize("where", ["eval_data", "data"])
def test_with_labels_the_loss_is_measured(where):
    train, test = digits()
    given = {"data": unlabelled(16), "eval_data": test} if where == "eval_data" else {"data": train}
    report = thinner.compress(trained(), **given, runtime="eager", example=EXAMPLE).report
    assert report.choice.measured and report.speedup.median > 1.1
    assert (
        report.metric.before.value - report.metric.after.value <= report.curve[report.choice.index].lost <= 1
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": unlabelled(2)}, "128 samples are too few .* takes 200"),
        ({"data": unlabelled(4), "max_drop": 0.5}, "takes 400"),
        ({"data": unlabelled(4), "eval_data": digits()[1][:1]}, "eval_data has 64 samples.* takes 100"),
    ],
)
def test_too_few_samples_are_refused_before_any_export(given, message, monkeypatch):
    monkeypatch.setattr(Exports, "_write", None)
    with pytest.raises(DataError, match=message):
        thinner.compress(trained(), **given)


def test_max_drop_without_labels_goes_by_the_estimate():
    mild, bold = (thinner.compress(trained(), unlabelled(8), max_drop=drop).report for drop in (1, 10))
    assert mild.agreement.drop.at_most <= 1 < bold.agreement.drop.at_most <= 10
    assert bold.after.macs < mild.after.macs < mild.before.macs


def test_a_budget_in_time_is_taken_on_the_typical_length_and_reported_by_length():
    model, generator = transformer("BertModel", intermediate_size=128), torch.Generator().manual_seed(0)
    long = {"input_ids": torch.randint(3, 60, (32, 60), generator=generator)}
    data = [*sentences(), long | {"attention_mask": torch.ones(32, 60, dtype=torch.long)}]
    result = thinner.compress(model, data, speedup=1.3, using="channels")
    short, *_, longest = result.report.lengths
    assert result.example.tensors[0].shape[1] <= 12 and longest.shapes == "[1, 60]"
    assert longest.milliseconds > 3 * short.milliseconds
    assert sum(each.samples for each in result.report.lengths) == result.report.agreement.samples
    assert "[1, 60]" in str(result.report) and "[1, 60]" in result.report.to_html()
    assert thinner.compress(model, data, macs=0.8, using="channels").example.tensors[0].shape[1] == 60


def test_a_budget_in_macs_is_also_timed_in_a_runtime(monkeypatch):
    pytest.importorskip("openvino")
    monkeypatch.setattr("thinner.compression.runtimes._FEWEST_MACS", 0)
    report = thinner.compress(trained().train(), unlabelled(), macs=0.5, example=EXAMPLE).report
    assert report.elsewhere["openvino"].median == pytest.approx(2, rel=0.1)
    assert "In openvino, it runs at" in report.verdict
