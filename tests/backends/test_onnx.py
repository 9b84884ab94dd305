"""ONNX Runtime and int8. These run the real runtime, and assert nothing about its speed."""

import copy
import shutil
import sys

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import Net, digits, mlp, noise, sentences, trained, transformer, unlabelled
from thinner.backends import load_artifact
from thinner.backends.onnxruntime import OnnxRuntime
from thinner.graph.costs import Kernel
from thinner.graph.layers import Window
from thinner.quantization.int8 import INT8

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def ops_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("precision", [None, INT8])
@pytest.mark.parametrize(
    "kernel",
    [
        Kernel(Window(), (4,)),
        Kernel(Window((3,), (2,), (1,), (1,)), (1, 9)),
        Kernel(Window((3, 1), (1, 1), (1, 0), (1, 1)), (2, 6, 6)),
        Kernel(Window((3, 3), (2, 2), (1, 1), (1, 1)), (1, 6, 6), depthwise=True),
    ],
)
def test_every_kind_of_kernel_can_be_timed(kernel, precision):
    seconds = OnnxRuntime().time_kernel(kernel, [(8, 8), (24, 24)], nn.Linear(1, 1), precision)
    assert len(seconds) == 2 and min(seconds) > 0


def test_the_int8_file_is_what_was_scored_saved_and_exported(clock, tmp_path):
    (_, test), file = digits(), tmp_path / "small.onnx"
    result = thinner.compress(trained(), unlabelled(), macs=0.6, precision="int8", eval_data=test)
    result.export(file)
    result.save(tmp_path / "small")
    assert file.read_bytes() == (tmp_path / "small" / "model.int8.onnx").read_bytes()
    assert "QuantizeLinear" in ops_of(file)
    session = onnxruntime.InferenceSession(file)
    hits = torch.cat(
        [torch.from_numpy(session.run(None, {"x": x.numpy()})[0]).argmax(1) == y for x, y in test]
    )
    report = result.report
    assert (
        report.metric.after.value == pytest.approx(100 * hits.double().mean()) and hits.double().mean() > 0.93
    )
    assert (report.precision, report.after.bytes) == ("int8", file.stat().st_size)
    assert torch.equal(thinner.load(tmp_path / "small", Net())(test[0][0]), result.model(test[0][0]))
    x = test[0][0]
    for artifact in (load_artifact(tmp_path / "small", result.model, x), copy.deepcopy(result).artifact):
        assert artifact.precision == INT8 and torch.equal(artifact.model(x), result.artifact.model(x))

    with pytest.raises(thinner.ThinnerError, match="no other format"):
        result.export(tmp_path / "small.pt2")
    thinner.save(trained(), tmp_path / "small", overwrite=True)
    assert not (tmp_path / "small" / "model.int8.onnx").exists()
    result.model.head.bias.data += 1
    with pytest.raises(thinner.ThinnerError, match="has changed"):
        result.export(tmp_path / "stale.onnx")


def test_a_transformer_is_quantized_and_your_metric_sees_its_own_output(clock, tmp_path):
    def spread(model, data):
        return float(model(**data[0]).logits.abs().mean())

    model, data = transformer("BertForSequenceClassification", intermediate_size=64), sentences()
    result = thinner.compress(model, data, macs=1, precision="int8", eval_data=data, metric=spread)
    result.export(tmp_path / "small.onnx")
    assert "QuantizeLinear" in ops_of(tmp_path / "small.onnx") and not result.report.unquantized
    assert result.report.metric.after.value == pytest.approx(result.report.metric.before.value, rel=0.2)


def test_the_layer_that_rounding_ruins_stays_in_float(clock):
    model = mlp(16, 32, 32, 32, 4)
    model[2].bias.data += 300  # all that the next layer reads rides on this, and it takes it off again
    model[4].bias.data -= 300 * model[4].weight.sum(1).detach()
    report = thinner.compress(model, noise(64, 16), macs=1, precision="int8", ignore="0").report
    assert {"0", "4"} <= {*report.unquantized} <= {"0", "2", "4"} and report.agreement.damage < 0.01


def test_a_model_that_the_runtime_cannot_run_fails_before_calibration(monkeypatch):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    monkeypatch.setattr(
        "thinner.transforms.calibrator.gather", lambda *a, **k: pytest.fail("calibration began")
    )
    with pytest.raises(thinner.ThinnerError, match="cannot be exported"):
        thinner.compress(Branching(*mlp(8, 16, 4)), noise(8, 8), speedup=2, runtime="onnxruntime")


def test_a_missing_runtime_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"\[export\]"):
        thinner.compress(mlp(8, 16, 4), noise(8, 8), speedup=2, runtime="onnxruntime")


@pytest.mark.parametrize(
    "runtime",
    [
        "CPUExecutionProvider",
        pytest.param("compile", marks=pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")),
    ],
)
def test_measure_names_its_runtime(runtime):
    latency = thinner.measure(mlp(8, 16, 4), torch.randn(2, 8), runtime=runtime, threads=1).latency
    assert (latency.runtime, latency.device, latency.threads) == (runtime, "cpu", 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_is_timed():
    model = mlp(64, 64, 4).cuda()
    assert thinner.measure(model, torch.randn(2, 64)).latency.device.startswith("cuda")


def test_int8_starts_from_float32():
    with pytest.raises(thinner.ThinnerError, match="float32"):
        thinner.compress(
            mlp(8, 16, 4).double(), [x.double() for x in noise(8, 8)], macs=0.8, precision="int8"
        )
