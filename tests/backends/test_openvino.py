"""The OpenVINO back end and its files. These run the real runtime, and assert nothing about its speed."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import thinner
from tests.backends.clocks import make_up_time
from tests.compression.models import digits, mlp, noise, trained, unlabelled
from thinner.backends.export.formats import compile_in_openvino, read_in_openvino
from thinner.backends.openvino import _Session
from thinner.backends.table import LatencyTable
from thinner.graph.costs import Kernel
from thinner.graph.layers import Window

pytest.importorskip("onnxruntime")

from tests.quantization.graphs import backend_of

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(scope="module")
def backend():
    return backend_of("openvino")


@pytest.fixture(scope="module")
def result(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        make_up_time(patch, tmp_path_factory.mktemp("clock"))
        options = {"runtime": "openvino", "precision": "int8", "eval_data": digits()[1]}
        return thinner.compress(trained(), unlabelled(16), speedup=1.5, **options)


def run(path, x):
    return torch.from_numpy(compile_in_openvino(read_in_openvino(path), "float32", 1)([x.numpy()])[0])


def test_the_report_lists_the_kernels_that_openvino_runs(result):
    report = result.report
    assert report.kernels["Convolution int8"] >= 4 and "in openvino with int8," in report.verdict
    assert 1 / 1.5 < report.simulated_damage / report.agreement.damage < 1.5
    assert report.metric.after.value > report.metric.before.value - 1.5 and "openvino" in report.versions


@pytest.mark.parametrize(("name", "files"), [("small.onnx", 1), ("small.xml", 2)])
def test_a_result_exports_what_was_scored_in_either_format(result, name, files, tmp_path):
    exported, x = result.export(tmp_path / name), digits()[1][0][0]
    assert len(exported.files) == len(list(tmp_path.iterdir())) == files and exported.inputs["x"][0] is None
    torch.testing.assert_close(run(tmp_path / name, x), result.artifact.model(x))


def test_a_file_that_is_wrong_only_when_reshaped_is_given_up(backend, clock, monkeypatch):
    monkeypatch.setattr(_Session, "work", lambda self, feed: lambda: [-y for y in self.run(feed)])
    report = thinner.compress(trained(), unlabelled(2), macs=1, runtime="openvino", precision="int8").report
    assert report.precision is None and "wrongly when reshaped" in report.instead_of_int8


def test_a_result_takes_no_other_format(result, tmp_path):
    with pytest.raises(thinner.ThinnerError, match=r"very \.onnx or \.xml file"):
        result.export(tmp_path / "small.pt2")


def test_a_model_in_float_exports_as_xml(tmp_path):
    model, (x, other) = mlp(8, 16, 4), noise(5, 8, batches=2)
    exported = thinner.export(model, x[:2], tmp_path / "model.xml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.bin", "model.xml"]
    assert exported.inputs == {"input": [None, 8]} and exported.checked
    torch.testing.assert_close(run(tmp_path / "model.xml", other), model(other))


@pytest.mark.parametrize("precision", [None, "int8", "bfloat16"])
@pytest.mark.parametrize(
    "kernel",
    [
        Kernel(Window(), (64,)),
        Kernel(Window((3,), (2,), (1,), (1,)), (1, 256)),
        Kernel(Window((3, 3), (2, 2), (1, 1), (1, 1)), (1, 64, 64), depthwise=True),
    ],
)
def test_the_profiler_finds_every_kind_of_kernel(kernel, precision, backend, monkeypatch):
    known = {None: None} | {each.name: each for each in backend.precisions}
    if precision not in known:
        pytest.skip("needs a processor with bfloat16")
    profile = _Session.profile
    monkeypatch.setattr(_Session, "profile", lambda *args: [r._replace(seconds=1) for r in profile(*args)])
    seconds = backend.time_kernel(kernel, [(16, 16), (48, 48)], nn.Linear(1, 1), known[precision])
    assert seconds == pytest.approx([1, 1], abs=1e-3)


def test_measure_times_it():
    latency = thinner.measure(mlp(8, 16, 4), torch.randn(2, 8), runtime="openvino", threads=1).latency
    assert (latency.runtime, latency.device, latency.threads) == ("openvino", "cpu", 1)


def test_a_table_carries_the_layers_in_float_to_another_machine(clock, tmp_path):
    model = nn.Sequential(nn.Conv1d(8, 32, 3), nn.ReLU(), nn.Flatten(), *mlp(64, 16, 4)).eval()
    data, file = noise(64, 8, 4), tmp_path / "board.json"
    clock["int8 Gemm"] = 1.5
    table = thinner.profile(model, data[0], file, runtime="openvino", precision="auto")
    assert (table.runtime, table.precision, table.floats) == ("openvino", "int8", ["3", "5"])
    assert LatencyTable.read(file) == table
    clock["int8 Gemm"] = 0.1
    report = thinner.compress(model, data, speedup=2, runtime=file, example=data[0], using="channels").report
    assert report.unquantized == ["3", "5"] and report.float_type == table.float_type
    assert report.predicted >= 2 and report.parts


def test_its_telemetry_is_off_before_it_is_imported(tmp_path):
    """A stand-in for the package notes what it finds, so that nothing could be sent."""
    (tmp_path / "openvino.py").write_text("import os\nprint(os.environ.get('OPENVINO_TELEMETRY_OPTOUT'))\n")
    code = "import thinner.backends.openvino as ours; ours.import_openvino()"
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENVINO")}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True) == "1\n"
    assert sys.modules["openvino_telemetry"].Telemetry().consent is False


def test_the_pooling_before_a_late_resize_stays_in_int8():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(10, mode="bilinear")
    model = nn.Sequential(*stem, nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"macs": 1, "runtime": "openvino", "precision": "int8"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("thinner.compression.precisions._SHORTEST", 1)  # so that the clock chooses nothing
        report = thinner.compress(model, list(torch.rand(4, 8, 3, 30, 30)), **options).report
    assert "Pooling int8" in report.kernels


def test_ctrl_c_is_no_crash_after_sessions_have_been_freed_in_any_order():
    program = [
        "import signal",
        "from thinner.backends.onnx.kernels import lone_layers",
        "from thinner.backends.openvino import OpenVino",
        "from thinner.graph.costs import Kernel",
        "from thinner.graph.layers import Window",
        "backend = OpenVino().replace(threads=1)",
        "content, feed = lone_layers(Kernel(Window(), (16,)), [(8, 8)], backend.dialect, None)",
        "first, second = (backend.load(content).work(feed) for _ in range(2))",
        "del first, second",
        "signal.signal(signal.SIGINT, lambda *_: print('handled'))",
        "signal.raise_signal(signal.SIGINT)",
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(program)], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "handled\n"), done.stderr
