"""Budgets in time."""

import itertools
import json
import signal
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import thinner
from tests.backends.clocks import by_flops, kernel_times
from tests.compression.models import (
    Net,
    digits,
    mlp,
    noise,
    same_state,
    sentences,
    trained,
    transformer,
    unlabelled,
)
from thinner.backends.contention import Contention
from thinner.backends.pytorch import Eager
from thinner.core.errors import BudgetError
from thinner.core.timing import ratio_of, time_in_turn
from thinner.nn import Factorized

pytestmark = pytest.mark.usefixtures("clock")


def gain(result, model):
    return by_flops(model, result.example) / by_flops(result.model, result.example)


@pytest.mark.parametrize("request_", [1.5, 3])
def test_the_request_is_met_closely_and_the_result_reloads(request_, tmp_path):
    model, data = trained(), unlabelled()
    result = thinner.compress(model, data, speedup=request_)
    assert request_ <= gain(result, model) < 1.15 * request_
    assert result.report.speedup.median == pytest.approx(gain(result, model))
    assert result.report.requested == request_ and result.report.agreement.top1 > 90
    assert not any(isinstance(module, nn.BatchNorm2d) for module in result.model.modules())
    assert same_state(model, trained())
    result.save(tmp_path / "small")
    assert torch.equal(thinner.load(tmp_path / "small", Net())(data[0]), result.model(data[0]))
    assert "speedup=" in (tmp_path / "small" / "report.html").read_text(encoding="utf-8")


def test_the_clock_corrects_a_table_that_promises_too_much():
    def slow_start(model, example):
        return by_flops(model, example) + 4e-4

    model = trained()
    result = thinner.compress(model, unlabelled(), speedup=1.6, runtime=slow_start)
    assert 1.6 <= slow_start(model, result.example) / slow_start(result.model, result.example) < 1.8
    assert "in slow_start" in result.report.verdict


def test_it_holds_on_a_noisy_machine():
    random, calls = np.random.default_rng(0), itertools.count()

    def noisy(model, example):
        drift, stall = 1 + 0.5 * np.sin(next(calls) / 40) ** 2, 4 if random.random() < 0.15 else 1
        return by_flops(model, example) * drift * stall * random.uniform(1, 1.05)

    model = trained()
    assert 0.95 * 2 <= gain(thinner.compress(model, unlabelled(), speedup=2, runtime=noisy), model) < 2.4


def test_a_disturbed_machine_is_waited_for_and_only_widens_the_interval(monkeypatch):
    monkeypatch.setattr("thinner.core.timing._WAIT", 60)
    first, second = (itertools.chain([slow] * 30, itertools.repeat(1)) for slow in (1.2, 1.5))
    timing = partial(time_in_turn, [lambda: 6 * next(first), lambda: next(second)], precise=True, usual=6)
    times, contention = Contention().watch(timing, threads=1)
    assert ratio_of(*times)[1] == 6 and contention.doubt == pytest.approx(1.5 / 1.2)


def test_a_stall_does_not_move_the_ratio():
    stalls = itertools.cycle([1, 1, 1, 1, 9])
    low, median, high = ratio_of(*time_in_turn([lambda: 2e-3, lambda: 1e-3 * next(stalls)], precise=True))
    assert low <= median == pytest.approx(2) == high


@pytest.mark.parametrize(
    ("budget", "call"), [({"speedup": 1.5}, 0.01), ({"macs": 0.6, "runtime": "eager"}, 1)]
)
def test_no_layer_is_factorized_where_a_call_costs_more_than_it_saves(budget, call, monkeypatch):
    def dear_calls(*args):
        return [seconds + call for seconds in kernel_times(*args)]

    def timer(model, example):
        return by_flops(model, example) + call * sum(isinstance(m, nn.Linear) for m in model.modules())

    monkeypatch.setattr(Eager, "time_kernel", dear_calls)
    monkeypatch.setattr(Eager, "_time", lambda self, model, example, device: timer(model, example))
    data = noise(64, 64)
    small = thinner.compress(mlp(64, 256, 256, 8), data, example=torch.randn(512, 64), **budget).model
    assert not any(isinstance(module, Factorized) for module in small.modules())


def test_widths_fall_on_the_steps_that_the_hardware_likes(monkeypatch):
    def in_blocks(self, kernel, sizes, *rest):
        return kernel_times(self, kernel, [(-(-n // 32) * 32, -(-m // 32) * 32) for n, m in sizes], *rest)

    monkeypatch.setattr(Eager, "time_kernel", in_blocks)
    model, data = mlp(64, 128, 128, 128, 32), noise(64, 64)
    report = thinner.compress(model, data, speedup=1.8, using="channels", example=torch.randn(256, 64)).report
    assert report.parts and all(part.after % 32 == 0 for part in report.parts)


def test_the_cache_spares_the_timing_and_is_rebuilt_when_damaged(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(Eager, "time_kernel", lambda *args: asked.append(args) or kernel_times(*args))

    def kernels_timed(**options):
        asked.clear()
        thinner.compress(mlp(64, 96, 8), noise(32, 64), speedup=1.3, example=torch.randn(64, 64), **options)
        return len(asked)

    first = kernels_timed()
    assert first and kernels_timed() == 0
    (file,) = (tmp_path / "cache").iterdir()
    file.write_text(file.read_text()[:100])
    assert kernels_timed() == first and json.loads(file.read_text())["kernels"]
    assert kernels_timed(threads=2) == first


def test_a_table_from_another_machine_decides(monkeypatch, tmp_path):
    model, data, file = trained(), unlabelled(), tmp_path / "board.json"
    thinner.profile(Net(), data[0][:1], file)
    with pytest.raises(FileExistsError):
        thinner.profile(Net(), data[0][:1], file)
    monkeypatch.setattr(Eager, "time_kernel", lambda *args: pytest.fail("a kernel was timed here"))
    monkeypatch.setattr(Eager, "_time", lambda *args: 1e-3)
    result = thinner.compress(model, data, speedup=2, runtime=file)
    assert 1.9 <= gain(result, model) < 2.4
    assert result.report.predicted >= 2 and result.report.verdict.startswith("The table predicts")
    with pytest.raises(thinner.ThinnerError, match="same shape"):
        thinner.compress(model, data, speedup=2, runtime=file, example=data[0][:3])


def test_several_budgets_give_a_curve():
    model = trained()
    results = thinner.compress(model, unlabelled(), speedup=[1.5, 3], eval_data=digits()[1])
    assert [gain(result, model) >= asked for result, asked in zip(results, (1.5, 3), strict=True)] == [
        True
    ] * 2
    curve = results[0].report.curve
    assert [point.budget for point in curve] == ["speedup=1.5", "speedup=3"]
    assert [point.metric for point in curve] == [result.report.metric.after for result in results]


def test_max_drop_with_a_runtime_finds_a_fast_model_within_the_drop():
    model = trained()
    result = thinner.compress(model, unlabelled(), max_drop=2, eval_data=digits()[1], runtime="eager")
    assert gain(result, model) > 2
    assert thinner.evaluate(result.model, digits()[1]).value >= result.report.metric.before.value - 2


def test_recovery_comes_before_folding():
    model = trained()
    result = thinner.compress(model, unlabelled(), speedup=4, steps=5)
    assert result.report.training.steps == 5 and gain(result, model) >= 4


def test_a_transformer_meets_its_request():
    model = transformer("BertForSequenceClassification", hidden_size=64, intermediate_size=256)
    assert 1.5 <= gain(thinner.compress(model, sentences(), speedup=1.5), model) < 1.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speedup": 1}, "above 1"),
        ({"speedup": float("nan")}, "above 1"),
        ({"speedup": [2, 0.5]}, "above 1"),
        ({"speedup": 2, "macs": 0.5}, "several budgets"),
        ({"speedup": 1000}, r"within reach gives \d"),
        ({"speedup": 2, "runtime": "onnx"}, "Closest: 'onnxruntime'"),
        ({"speedup": 2, "runtime": "NoSuchExecutionProvider"}, "CPUExecutionProvider"),
        ({"speedup": 2, "runtime": "missing.json"}, "thinner profile"),
        ({"speedup": 2, "runtime": lambda model, example: None}, "must return seconds"),
        ({"speedup": 2, "runtime": "eager", "precision": "int8"}, "needs runtime='onnxruntime'"),
        ({"speedup": 2, "precision": "int4"}, "precision is .*'int8'"),
        ({"speedup": 2, "threads": 0}, "threads"),
    ],
)
def test_bad_requests_fail_before_calibration(options, message, monkeypatch):
    monkeypatch.setattr(
        "thinner.transforms.calibrator.gather", lambda *a, **k: pytest.fail("calibration began")
    )
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.compress(trained(), unlabelled(2), **options)


def test_what_the_refusal_offers_can_be_had():
    model, data = trained(), unlabelled(2)
    with pytest.raises(BudgetError) as refusal:
        thinner.compress(model, data, speedup=1000)
    offer = float(str(refusal.value).partition("gives ")[2].partition("x")[0])
    assert gain(thinner.compress(model, data, speedup=0.9 * offer), model) >= 0.9 * offer


def test_an_interrupted_recovery_resumes_with_its_sizes_though_the_clock_has_changed(tmp_path, monkeypatch):
    class Interrupting(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            if self.passes == 3:
                signal.raise_signal(signal.SIGINT)
            return super().__iter__()

    options = {"speedup": 3, "steps": 8, "checkpoint": tmp_path / "run.pt"}
    with pytest.raises(KeyboardInterrupt):
        thinner.compress(trained(), Interrupting(unlabelled(3)), **options)
    assert len(list(tmp_path.glob("run.pt*"))) == 2
    monkeypatch.setattr(Eager, "_time", lambda self, model, example, _: by_flops(model, example) + 1e-4)
    assert thinner.compress(trained(), unlabelled(3), **options).report.training.steps == 8
    assert not list(tmp_path.glob("run.pt*"))


def test_a_model_with_nothing_to_time_is_refused():
    with pytest.raises(BudgetError, match="no faster"):
        thinner.compress(nn.Sequential(nn.Identity()), noise(8, 4), speedup=2)
