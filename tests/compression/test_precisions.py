"""Precision as a choice of the allocator, on made-up time. These run the real runtimes."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import mlp, noise
from thinner.backends import load_artifact
from thinner.backends.harness import LatencyHarness
from thinner.backends.onnx.backend import OnnxBackend
from thinner.backends.onnxruntime import OnnxRuntime
from thinner.backends.resolve import read_target
from thinner.compression.job import Job
from thinner.compression.precisions import Rounding, _start_among
from thinner.core.errors import BudgetError
from thinner.quantization.bfloat16 import BFLOAT16
from thinner.quantization.int8 import INT8

pytest.importorskip("onnxruntime")

import onnx

from tests.quantization.graphs import backend_of

pytestmark = pytest.mark.usefixtures("clock")

DATA = noise(64, 8, 4, 4)
QUICK = {"using": "channels", "example": DATA[0][:16]}


def net():
    """The convolution and the linear layers take about as long as each other."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), *mlp(256, 64, 8)).eval()


def constants(result):
    file = onnx.load_from_string(result.artifact.content)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in file.graph.initializer}


def tops(result):
    return {int(abs(x).max()) for x in constants(result).values() if x.dtype == "int8" and x.ndim > 1}


def test_nothing_is_cut_while_rounding_gives_the_speed():
    rounded, cut = thinner.compress(net(), DATA, speedup=[1.8, 2.5], precision="int8", **QUICK)
    report = rounded.report
    assert report.after.macs == report.before.macs and not report.parts and report.speedup.median >= 1.8
    assert not report.unquantized and tops(rounded) == {64} and report.kernels["QLinearConv int8"] == 1
    assert 1 / 1.5 < report.simulated_damage / report.agreement.damage < 1.5
    assert cut.report.parts and cut.report.precision == "int8" and cut.report.speedup.median >= 2.5


def test_a_rounding_is_returned_to_if_the_cuts_in_its_place_do_more_damage(monkeypatch):
    monkeypatch.setattr("thinner.compression.precisions._SLIGHT", 0)
    monkeypatch.setattr(Job, "_rounding_with_cuts", lambda self, request: self.roundings[0])
    report = thinner.compress(net(), DATA, speedup=1.8, precision="int8", **QUICK).report
    assert not report.parts and not report.unquantized and report.speedup.median >= 1.8


def test_a_rounding_that_gives_the_speed_within_the_clocks_doubt_is_not_cut():
    speedup = thinner.compress(net(), DATA, macs=1, precision="int8", **QUICK).report.speedup.median
    assert not thinner.compress(net(), DATA, speedup=1.01 * speedup, precision="int8", **QUICK).report.parts


def test_layers_that_are_slower_in_int8_run_in_float_and_are_stored_in_it(clock):
    clock["int8 Gemm"] = 1.5
    result = thinner.compress(net(), DATA, macs=1, precision="int8", **QUICK)
    assert result.report.unquantized == result.artifact.stored == ["3", "5"]
    assert result.report.speedup.median > 1.25 and result.report.after.bytes < result.report.before.bytes / 2


@pytest.mark.parametrize(("safer", "floats"), [(1.2, ["3", "5"]), (1e9, [])])
def test_layers_that_are_as_fast_in_float_run_so_only_if_that_is_safer(safer, floats, clock, monkeypatch):
    monkeypatch.setattr("thinner.compression.precisions._SAFER", safer)
    monkeypatch.setattr("thinner.compression.precisions._GOALS", ())
    monkeypatch.setattr("thinner.compression.precisions._NEGLIGIBLE", 0)
    clock["int8 Gemm"] = 1.01
    assert thinner.compress(net(), DATA, macs=1, precision="int8", **QUICK).report.unquantized == floats


def test_a_model_that_is_slower_in_int8_is_only_stored_in_it(clock):
    clock["int8"] = 1.5
    report = thinner.compress(net(), DATA, macs=1, precision="int8", **QUICK).report
    assert report.unquantized == ["0", "3", "5"] and report.speedup.median == pytest.approx(1)
    assert not any("int8" in kernel for kernel in report.kernels) and report.agreement.damage < 1e-3


def test_a_refusal_offers_more_than_rounding_gives_and_less_than_was_asked():
    with pytest.raises(BudgetError) as refusal:
        thinner.compress(net(), DATA, speedup=500, precision="int8", **QUICK)
    asked, offer = map(float, re.search(r"speedup=(\d+) .* gives ([\d.]+)x", str(refusal.value)).groups())
    assert 2 < offer < asked and "or int8" not in str(refusal.value)


def test_a_largest_drop_is_kept_by_the_file():
    model = net()
    scoring = {"eval_data": [(x, model(x).argmax(1)) for x in noise(64, 8, 4, 4, seed=2)], "metric": "top-1"}
    result = thinner.compress(model, DATA, max_drop=5, precision="int8", round_to=16, **scoring, **QUICK)
    score = thinner.evaluate(result.artifact.model, scoring["eval_data"], "top-1").value
    assert result.report.metric.after.value == score >= 95 and result.report.speedup.median > 1


def test_steps_train_through_the_rounding_and_learn_its_scales(tmp_path):
    """With five bits, the fit leaves something to win."""
    coarse = replace(INT8, grid=range(-15, 16))
    options = QUICK | {"macs": 1, "runtime": OnnxRuntime().replace(precisions=[coarse]), "precision": coarse}
    model, data = net(), [x.mean(1, keepdim=True) + x / 20 for x in DATA]
    before = thinner.compress(model, data, **options)
    after = thinner.compress(model, data, steps=40, checkpoint=tmp_path / "run.pt", **options)
    training, old, new = after.report.training, constants(before), constants(after)
    assert training.steps == 40 and training.held_out_after < training.held_out_before
    assert after.report.agreement.damage < before.report.agreement.damage and tops(after) == {15}
    assert 1 / 1.5 < after.report.simulated_damage / after.report.agreement.damage < 1.5
    scales = [name for name in old if name.endswith(".s") and old[name].ndim == 0]
    assert scales and all(old[name] != new[name] for name in scales) and not list(tmp_path.glob("run*"))


def test_a_portable_model_that_is_cut_trains_in_float_and_then_rounded():
    options = {"macs": 0.7, "precision": "int8", "steps": 8, "portable": True, "processor": "this"}
    result = thinner.compress(net(), DATA, **options, **QUICK)
    assert result.report.training.steps == 8 and result.report.portable and not result.report.unquantized
    assert tops(result) == {64 if OnnxRuntime().saturates() else 127}


@pytest.mark.parametrize(
    ("saturates", "processor", "top"),
    [(False, None, 64), (False, "this", 127), (False, "vnni", 127), (True, "this", 64)],
)
def test_weights_take_eight_bits_only_for_a_processor_that_is_named_and_able(
    saturates, processor, top, monkeypatch
):
    monkeypatch.setattr(OnnxBackend, "saturates", lambda self: saturates)
    assert read_target(None, "int8", processor=processor).precision.grid[-1] == top


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "bfloat16", "runtime": "onnxruntime"}, "needs runtime='openvino'.* which has int8"),
        ({"precision": "int8", "processor": "arm"}, "'this' or 'vnni'"),
        ({"processor": "this"}, "goes with a precision"),
        ({"precision": "int8", "processor": "vnni"}, "no int8 dot products"),
    ],
)
def test_what_the_runtime_or_the_processor_lacks_is_refused_before_the_data_is_read(
    options, words, monkeypatch
):
    monkeypatch.setattr(OnnxBackend, "saturates", lambda self: True)
    with pytest.raises(thinner.ThinnerError, match=words):
        thinner.compress(net(), map(pytest.fail, ["the data was read"]), speedup=2, **options)


def test_a_processor_without_bfloat16_says_what_it_has():
    runtime = backend_of("openvino").replace(precisions=(INT8,))
    with pytest.raises(thinner.ThinnerError, match=r"lacks bfloat16\. On it, 'openvino' has int8"):
        thinner.compress(net(), DATA, speedup=2, runtime=runtime, precision="bfloat16")


@pytest.mark.parametrize(("precision", "words"), [("auto", "int8 and bfloat16"), ("bfloat16", "bfloat16,")])
def test_what_is_not_in_int8_may_run_in_bfloat16(precision, words, clock, tmp_path):
    if len(backend_of("openvino").precisions) < 2:
        pytest.skip("needs a processor with bfloat16")
    clock["int8 Gemm"] = 1.5
    result = thinner.compress(net(), DATA, macs=1, runtime="openvino", precision=precision, **QUICK)
    report = result.report
    assert f"in openvino with {words}" in report.verdict and "INFERENCE_PRECISION_HINT=bf16" in str(report)
    assert report.kernels["FullyConnected bfloat16"] == 2 and report.agreement.damage < 1e-3
    result.save(tmp_path / "small")
    loaded = load_artifact(tmp_path / "small", result.model, DATA[0])
    assert torch.equal(loaded.model(DATA[0]), result.artifact.model(DATA[0]))
    assert loaded.precision == result.artifact.precision


def test_more_is_rounded_before_anything_is_cut_for_a_size(monkeypatch):
    monkeypatch.setattr("thinner.compression.precisions.best_of", lambda roundings: roundings[0])
    monkeypatch.setattr("thinner.quantization.qdq.quantizer._STORAGE", 0)
    safest = thinner.compress(net(), DATA, macs=1, precision="int8", **QUICK).report
    report = thinner.compress(
        net(), DATA, max_bytes=safest.after.bytes // 2, precision="int8", **QUICK
    ).report
    assert safest.unquantized and not report.unquantized and not report.parts


@pytest.mark.parametrize(("slowness", "is_cut"), [([1.1, 1.1, 1], False), ([1.1] * 4, True)])
def test_a_file_that_was_slow_by_chance_is_timed_again_before_it_is_cut(slowness, is_cut, monkeypatch):
    request = thinner.compress(net(), DATA, macs=1, precision="int8", **QUICK).report.speedup.median
    time_pair, factors = LatencyHarness.time_pair, iter(slowness)

    def disturbed(self, artifact, **options):
        is_finished = bool(artifact.kernels)
        return time_pair(self, artifact, **options) * [[1], [next(factors, 1) if is_finished else 1]]

    monkeypatch.setattr(LatencyHarness, "time_pair", disturbed)
    report = thinner.compress(net(), DATA, speedup=request, precision="int8", **QUICK).report
    assert bool(report.parts) == is_cut and report.speedup.median > 0.99 * request


@pytest.mark.parametrize(("damage", "rest"), [(0.01, "float32"), (3.0, "bfloat16")])
def test_where_many_layers_must_leave_int8_they_go_to_the_faster_float(damage, rest):
    timed = [(INT8, damage, 2.8), (BFLOAT16, 0.001, 1.8), (replace(INT8, float_type="bfloat16"), damage, 2.8)]
    found = [Rounding(precision, frozenset(), *figures) for precision, *figures in timed]
    assert _start_among(found).precision.float_type == rest
