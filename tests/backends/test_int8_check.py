"""An int8 file is held to its float model, and the report lists what the file holds."""

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import mlp, noise

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.fixture
def quantized(clock, tmp_path):
    """The report on a model in int8 with nothing cut, and its file as a function."""

    def make(model, data, **options):
        result = thinner.compress(model.eval(), data, macs=1, precision="int8", **options)
        result.export(tmp_path / "model.onnx")
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level, settings.optimized_model_filepath = 4, str(tmp_path / "run.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx", settings)
        name = session.get_inputs()[0].name
        return result.report, lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])

    torch.manual_seed(0)
    return make


def error(got, want):
    return float(((got - want).norm() / (want - want.mean()).norm()).detach())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.boxes, self.scores = nn.Conv2d(4, 16, 3), nn.Conv2d(16, 4, 1), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        x = self.body(x).relu()
        return torch.cat([self.boxes(x) * 640, self.scores(x).sigmoid()], 1)


def test_scores_survive_beside_boxes(quantized):
    report, run = quantized(model := Detector(), noise(16, 4, 8, 8))
    x = torch.randn(5, 4, 8, 8)
    assert error(run(x)[:, 4:], model(x)[:, 4:]) < 0.1 and "body" not in report.unquantized


class Written(nn.Module):
    """A product in `forward`, whose input has one channel that is far larger than the rest."""

    def __init__(self):
        super().__init__()
        self.first, self.weight, self.last = nn.Linear(16, 32), nn.Parameter(torch.randn(32, 32)), mlp(32, 4)
        self.first.weight.data[0] *= 3000
        self.weight.data[0] /= 3000

    def forward(self, x):
        return self.last((self.first(x) @ self.weight).relu())


def test_a_product_in_forward_is_equalized_and_quantized(quantized):
    report, run = quantized(model := Written(), noise(64, 16))
    x = torch.randn(9, 16)
    assert error(run(x), model(x)) < 0.1 and not report.unquantized


def test_a_model_that_int8_cannot_serve_stays_in_float(quantized, monkeypatch):
    monkeypatch.setattr("thinner.backends.onnx.builder._excess", lambda found, damage: 2)
    report, run = quantized(model := mlp(16, 4), noise(64, 16))
    x = torch.randn(9, 16)
    assert error(run(x), model(x)) < 1e-4 and report.precision is None
    assert "It is in float, since int8 does not keep this model's answers" in report.verdict


def test_a_layer_that_is_said_to_be_in_float_runs_in_float(quantized, tmp_path):
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())))
    report, _ = quantized(model, noise(16, 8, 6, 6), ignore="2")
    ops = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node if "Conv" in node.op_type]
    assert report.unquantized == ["2"] and [op == "QLinearConv" for op in ops] == [True, False, True]


def test_a_small_sample_is_not_lost_beside_a_large_one(quantized):
    model = nn.Sequential(nn.Linear(32, 64, False), nn.ReLU(), nn.Linear(64, 8, False))
    _, run = quantized(model, [x * 10 ** (3 * torch.rand(64, 1)) for x in noise(64, 32)])
    x = torch.randn(2, 32) * torch.tensor([[1.0], [1000]])
    assert error(run(x)[0], model(x)[0]) < 0.05


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn, self.out = nn.Embedding(50, 16), nn.GRU(16, 16, batch_first=True), mlp(16, 4)
        self.up = nn.ConvTranspose1d(16, 16, 2, 2)

    def forward(self, x):
        return self.out(self.up(self.rnn(self.table(x))[0].mT).mT)


def test_tables_and_layers_that_run_in_float_are_stored_in_int8(quantized, tmp_path):
    report, run = quantized(model := Tagger(), [x := torch.randint(50, (32, 6))])
    tensors = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    assert {str(tensor.dtype) for tensor in tensors if tensor.size >= 256} == {"int8"}
    assert report.unquantized == ["rnn", "up"] and error(run(x), model(x)) < 0.05


def test_a_layer_applied_twice(quantized):
    layer = nn.Linear(16, 16)
    _, run = quantized(model := nn.Sequential(layer, nn.ReLU(), layer), noise(64, 16))
    x = torch.randn(9, 16)
    assert error(run(x), model(x)) < 0.1


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(500, 32), nn.Linear(32, 500, False)
        self.table.weight.data = torch.randn(500, 8) @ torch.randn(8, 32) / 8
        self.head.weight, self.mix = self.table.weight, nn.Linear(32, 32)

    def forward(self, x):
        return {"logits": self.head(self.mix(self.table(x)))}


def test_a_table_with_shorter_rows_is_quantized(clock):
    torch.manual_seed(0)
    report = thinner.compress(Tied(), [torch.randint(500, (64, 8))], macs=0.5, precision="int8").report
    assert "table rank" in [part.way for part in report.parts] and report.agreement.damage < 0.01
    assert not report.unquantized


def test_zeros_survive_the_rounding(quantized, tmp_path):
    quantized(thinner.sparsify(mlp(32, 32, 4), noise(64, 32), 0.8).model, noise(64, 32))
    tensors = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    weights = [tensor for tensor in tensors if tensor.ndim == 2]
    assert sum((w == 0).sum() for w in weights) >= 0.79 * sum(w.size for w in weights)


def test_rare_peaks_are_not_clipped(quantized):
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 1, 1))
    data = noise(64, 4, 16, 16, batches=16)
    for x in data[::4]:
        x[0, :, 3, 3] = 200
    _, run = quantized(model, data)
    assert float(run(data[0][:1])[0, 0, 3, 3]) == pytest.approx(model(data[0])[0, 0, 3, 3].item(), rel=0.1)
