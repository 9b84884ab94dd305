"""A back end that is written outside the package, with its own precision and its own file format."""

import io
import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import mlp, noise
from thinner.backends import BACKENDS, Artifact, Backend, load_artifact
from thinner.core.errors import PrecisionError
from thinner.quantization import Precision

INT5 = Precision("int5", weight_bits=5, group_size=16)

pytestmark = pytest.mark.usefixtures("clock")


class Packed(Backend):
    """Keeps the linear layers' weights as small integers and scales, in an .npz file."""

    name, suffix, precisions = "packed", ".npz", (INT5,)

    def __init__(self, compressed=False):
        self.write = np.savez_compressed if compressed else np.savez

    def quantize(self, model, example, options):
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        arrays, file = {}, io.BytesIO()
        for name in layers.keys() - options.floats:
            scales = INT5.scales(layers[name].weight)
            arrays[name] = INT5.nearest(layers[name].weight / scales).to(torch.int8)
            arrays[f"{name}/scales"] = scales[:, :: INT5.group_size]
        self.write(file, **arrays)
        return Artifact(self, model, example, file.getvalue(), INT5, sorted(layers.keys() - arrays.keys()))

    def open(self, content, model, example):
        model, arrays = deepcopy(model), np.load(io.BytesIO(content))
        for name, layer in model.named_modules():
            if name in arrays:
                scales = arrays[f"{name}/scales"].repeat(INT5.group_size, 1)[:, : layer.in_features]
                layer.weight.data = torch.from_numpy(arrays[name] * scales)
        return model


def original():
    return mlp(64, 128, 128, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"speedup": 2, "runtime": Packed(compressed=True), "precision": INT5, "example": torch.ones(64, 64)},
        {"macs": 0.5, "runtime": Packed, "precision": "int5"},
    ],
)
def test_its_file_is_what_was_scored_exported_and_saved(options, tmp_path):
    model, data, folder, file = original(), noise(64, 64), tmp_path / "small", tmp_path / "small.npz"
    result = thinner.compress(model, data, ignore="4", **options)
    report, x = result.report, data[0]
    assert (report.precision, report.unquantized, report.after.latency.runtime) == ("int5", ["4"], "packed")
    assert (
        report.speedup.median >= options.get("speedup", 1) and report.after.macs <= 0.5 * report.before.macs
    )
    served = result.artifact.model
    assert torch.allclose(served[0].weight, INT5.round_weights(result.model[0].weight))
    assert not torch.equal(served(x), result.model(x))

    assert result.export(file).bytes == report.after.bytes
    result.save(folder)
    assert (folder / "model.int5.npz").read_bytes() == file.read_bytes()
    small = thinner.load(folder, original())
    reloaded = load_artifact(folder, small, x, runtime=Packed)
    assert (reloaded.precision, reloaded.unquantized) == (INT5, ["4"]) and reloaded.stopwatch() > 0
    for artifact in (reloaded, Artifact.load(file, Packed(), small, result.example)):
        assert torch.equal(artifact.model(x), served(x))

    with pytest.raises(thinner.ThinnerError, match="'packed', which is not registered"):
        load_artifact(folder, small, x)
    with pytest.raises(thinner.ThinnerError, match=r"very \.npz file"):
        result.export(tmp_path / "small.onnx")


def test_the_metric_is_taken_on_the_file():
    def first_weights(model, data):
        return float(len(model[0].weight[0, : INT5.group_size].unique()))

    model, data = original(), noise(64, 64)
    scoring = {"eval_data": data, "metric": first_weights}
    result = thinner.compress(model, data, macs=1, runtime=Packed, precision=INT5, **scoring)
    assert result.report.metric.after.value == first_weights(result.artifact.model, data) < INT5.group_size


def test_a_file_in_float_is_shipped_too(tmp_path):
    class Pickled(Backend):
        suffix = ".pt"

        def build(self, model, example, options):
            torch.save(model.state_dict(), file := io.BytesIO())
            return Artifact(self, model, example, file.getvalue())

        def open(self, content, model, example):
            (copy := deepcopy(model)).load_state_dict(torch.load(io.BytesIO(content)))
            return copy

    result = thinner.compress(original(), noise(64, 64), macs=0.5, runtime=Pickled)
    result.export(tmp_path / "small.pt")
    assert result.report.precision is None
    assert torch.load(tmp_path / "small.pt").keys() == result.model.state_dict().keys()


def test_a_precision_that_ruins_the_model_gives_way_to_float():
    class Picky(Packed):
        def quantize(self, model, example, options):
            if options.mock:
                return super().quantize(model, example, options)
            raise PrecisionError("int5 loses its answers.")

    result = thinner.compress(original(), noise(64, 64), macs=0.5, runtime=Picky, precision=INT5)
    assert (result.artifact, result.report.precision) == (None, None)
    assert result.report.instead_of_int8 == "int5 loses its answers."


def test_a_layer_that_its_precision_ruins_stays_in_float():
    model = original()
    model[0].weight.data[0] /= 1000
    model[0].bias.data[0] /= 1000
    model[2].weight.data[:, :: INT5.group_size] *= 1000
    model[0].weight.data[INT5.group_size :: INT5.group_size] = 0
    model[0].bias.data[INT5.group_size :: INT5.group_size] = 0
    report = thinner.compress(model, noise(64, 64), macs=1, runtime=Packed, precision=INT5).report
    assert "2" in report.unquantized and "0" not in report.unquantized and report.agreement.damage < 0.01


def test_once_registered_it_is_found_by_its_name_its_precision_and_its_table(monkeypatch, tmp_path):
    monkeypatch.setattr(BACKENDS, "_all", dict(BACKENDS) | {"packed": Packed})
    model, data, table = original(), noise(64, 64), tmp_path / "board.json"
    thinner.profile(model, data[0], table, precision=INT5)
    assert all(key.startswith("int5 ") for key in json.loads(table.read_text())["kernels"])
    result = thinner.compress(model, data, speedup=1.5, runtime=table, example=data[0])
    result.save(tmp_path / "small")
    assert load_artifact(tmp_path / "small", result.model, data[0]).precision == INT5
    assert thinner.measure(model, data[0], runtime="packed").latency.runtime == "packed"


def test_a_verb_leaves_the_callers_back_end_as_it_was():
    backend = Packed()
    latency = thinner.measure(original(), torch.ones(2, 64), runtime=backend, threads=2).latency
    assert (latency.runtime, latency.threads) == ("packed", 2) and vars(backend) == vars(Packed())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"runtime": Packed, "precision": "int8"},
            "needs runtime='onnxruntime' or runtime='openvino', not 'packed', which has int5",
        ),
        ({"runtime": "eager", "precision": INT5}, "needs a back end that declares it"),
        ({"runtime": Packed, "precision": "int3"}, "precision is .*'int8'.* or 'int5' or 'auto'"),
        ({"runtime": Packed, "workload": "generate"}, "timed in eager PyTorch"),
    ],
)
def test_what_it_does_not_declare_is_refused(options, words):
    with pytest.raises(thinner.ThinnerError, match=words):
        thinner.compress(original(), noise(64, 64), macs=0.5, **options)
