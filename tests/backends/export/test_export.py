import json
import subprocess
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import thinner
from tests.backends.export.files import Calls, answers, both_formats, opened
from tests.compression.models import sentences, trained, transformer, unlabelled
from thinner.cli import main


@both_formats
def test_a_result_runs_at_other_shapes(tmp_path, suffix):
    result = thinner.compress(trained().train(), unlabelled(), macs=0.4)
    exported = result.export(path := tmp_path / f"model{suffix}")
    assert exported.inputs == {"x": [None, 1, None, None]} and list(tmp_path.iterdir()) == [path]
    assert exported.bytes == path.stat().st_size and result.model.training
    assert b"models.py" not in path.read_bytes()
    x = torch.rand(5, 1, 13, 10)
    assert torch.allclose(opened(path)(x), result.model.eval()(x), atol=1e-4)


def test_a_decoder_with_padding_and_names(tmp_path):
    model, data = transformer("GPT2LMHeadModel", bos_token_id=1, eos_token_id=2), sentences()
    result = thinner.compress(model, data, macs=0.6)
    exported = result.export(path := tmp_path / "model.onnx", input_names=["ids", "mask"], opset=18)
    assert exported.inputs == {"ids": [None, None], "mask": [None, None]} and exported.outputs == ["logits"]
    ids, mask = data[0].values()
    assert torch.allclose(opened(path)(ids, mask), result.model(**data[0]).logits, atol=1e-4)


def test_a_shimmed_model_with_a_fixed_size(tmp_path):
    class LeNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(1, 16, 4), nn.Linear(400, 3)

        def forward(self, x):
            return self.head(self.conv(x).view(-1, 400))

    small = thinner.prune(LeNet(), torch.rand(1, 1, 8, 8), 0.5)
    thinner.export(small, torch.rand(1, 1, 8, 8), path := tmp_path / "model.onnx")
    x = torch.rand(7, 1, 8, 8)
    assert torch.allclose(opened(path)(x), small(x), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.special.bessel_j0, "bessel_j0"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be exported.*data-dependent"),
        (lambda x: x + torch.rand_like(x), "differs from the model"),
    ],
)
def test_a_failed_export_leaves_nothing(tmp_path, function, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.export(Calls(function), torch.ones(2, 3), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_bad_destinations(tmp_path):
    (path := tmp_path / "model.pt2").write_text("mine")
    with pytest.raises(FileExistsError):
        thinner.export(nn.ReLU(), torch.ones(2, 3), path)
    with pytest.raises(thinner.ThinnerError, match=r"\.onnx or \.xml or \.pt2"):
        thinner.export(nn.ReLU(), torch.ones(2, 3), tmp_path / "model.tflite")
    assert path.read_text() == "mine"


def test_the_command(tmp_path, capsys):
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 2)\n")
    with pytest.raises(SystemExit) as stop:
        main(["export", f"{tmp_path}/net.py:make", "--shape", "4", "--out", f"{tmp_path}/m.pt2", "--json"])
    assert not stop.value.code and json.loads(capsys.readouterr().out)["inputs"] == {"input": [None, 4]}


def test_a_silenced_channel_leaves_no_subnormal_weights(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).eval()
    model[1].weight.data[0] = 1e-38
    thinner.export(model, torch.randn(1, 2, 5, 5), tmp_path / "model.onnx")
    arrays = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    assert not any(((array != 0) & (abs(array) < 1e-30)).any() for array in arrays if array.ndim > 1)


def test_the_command_states_axes_and_checks_on_its_data(tmp_path, capsys):
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.Conv1d(1, 2, 1)\n")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).random((7, 1, 6), np.float32))
    command = ["export", f"{tmp_path}/net.py:make", "--data", f"{tmp_path}/x.npz", "-o", f"{tmp_path}/m.pt2"]
    with pytest.raises(SystemExit) as stop:
        main([*command, "--fixed-axes", "input:2", "--free-axes", "0", "--json"])
    exported = json.loads(capsys.readouterr().out)
    assert not stop.value.code and exported["inputs"] == {"input": [None, 1, 6]}
    assert "[7, 1, 6]" in exported["checked"]
    with pytest.raises(SystemExit) as stop:
        main([*command, "--fixed-axes", "height"])
    assert stop.value.code and "not a list of axes" in capsys.readouterr().err


class Streaming(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("tail", torch.zeros(3))
        self.step, self.calls, self.past, self.grids = step, 0, deque([torch.zeros(3)] * 9), {}

    def forward(self, x):
        return self.step(self, x)


def reassigned(model, x):
    before, model.tail = model.tail, x.mean(0)
    return x + before


def slowly_averaged(model, x):
    return x - model.tail.lerp_(x.mean(0), 1e-7)


def counted(model, x):
    model.calls += 1
    return x * model.calls


def delayed(model, x):
    model.past.append(x.mean(0))
    return x + model.past.popleft()


@both_formats
@pytest.mark.parametrize(
    ("step", "name"), [(reassigned, "tail"), (slowly_averaged, "tail"), (counted, "calls"), (delayed, "past")]
)
def test_state_is_refused_by_name(tmp_path, suffix, step, name):
    with pytest.raises(thinner.ThinnerError, match=f"keeps state between calls in '{name}',"):
        thinner.export(Streaming(step), torch.zeros(1, 3), tmp_path / f"model{suffix}")


def test_a_cache_and_a_record_are_no_state(tmp_path):
    def step(model, x):
        model.calls += 1
        if model.grids.get("length") != x.shape[1]:
            model.grids.update(length=x.shape[1], grid=torch.arange(x.shape[1]))
        model.last = x
        return x + model.grids["grid"]

    thinner.export(model := Streaming(step), torch.zeros(1, 4), path := tmp_path / "model.onnx")
    assert not model.calls and answers(opened(path), model, torch.rand(3, 9))


def differs_when_exported(where):
    """Stands for an op that is translated wrongly for some values."""
    return Calls(lambda x: x + where(x) if torch.compiler.is_exporting() else x + 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.long])
def test_fresh_values_find_what_an_example_of_zeros_hides(tmp_path, dtype):
    with pytest.raises(thinner.ThinnerError, match="differs from the model"):
        thinner.export(differs_when_exported(abs), torch.zeros(2, 5, dtype=dtype), tmp_path / "model.pt2")


def test_real_samples_find_what_noise_does_not(tmp_path):
    model, example = differs_when_exported(lambda x: (x - 50).relu()), torch.rand(2, 5)
    thinner.export(model, example, tmp_path / "unseen.pt2")
    with pytest.raises(thinner.ThinnerError, match=r"differs from the model .* on \[2, 5\]"):
        thinner.export(model, example, tmp_path / "model.pt2", data=[example, example * 100])


def test_an_index_that_is_off_by_one_is_a_difference(tmp_path):
    with pytest.raises(thinner.ThinnerError, match="differs from the model"):
        model = differs_when_exported(torch.ones_like)
        thinner.export(model, torch.tensor([[70_000, 90_000]]), tmp_path / "model.pt2")


def test_an_example_of_the_largest_integers(tmp_path):
    white = torch.full((1, 4), 255, dtype=torch.uint8)
    thinner.export(model := Calls(lambda x: x / 255), white, path := tmp_path / "model.pt2")
    assert answers(opened(path), model, torch.arange(12, dtype=torch.uint8).view(2, 6))


def test_a_pt2_file_holds_none_of_the_example(tmp_path):
    thinner.export(nn.ReLU(), example := torch.rand(2, 4), path := tmp_path / "model.pt2")
    assert example.numpy().tobytes() not in path.read_bytes()


def test_suppressed_boxes(tmp_path):
    ops = pytest.importorskip("torchvision.ops")

    def select(x):
        x = x[x[:, 4] > 0.5]
        boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4] + 1], 1)
        return ops.batched_nms(boxes, x[:, 4], (x[:, 5] > 0.5).long(), 0.3)

    before, model = ops.batched_nms, Calls(select)
    thinner.export(model, torch.rand(20, 6), path := tmp_path / "model.onnx")
    assert ops.batched_nms is before
    assert all(answers(opened(path), model, x) for x in (torch.rand(90, 6), torch.zeros(4, 6)))


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4), (2, 3, 2, 5, 4)])
def test_attention_with_any_number_of_axes(tmp_path, shape):
    model = Calls(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, x[..., :1].mT, scale=0.3))
    thinner.export(model, torch.randn(shape), path := tmp_path / "model.onnx")
    assert answers(opened(path), model, torch.randn(7, *shape[1:]))


def test_a_mixture_of_experts(tmp_path):
    model = transformer("MixtralForCausalLM", num_local_experts=3, num_key_value_heads=2).eval()
    thinner.export(model, torch.tensor([[3, 4, 5, 6]]), path := tmp_path / "model.onnx")
    assert answers(opened(path), lambda ids: model(ids).logits, torch.randint(3, 20, (3, 7)))


FULL_DISK = """
import resource, signal, sys, torch, thinner
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
sys.dont_write_bytecode = True
for limit in (100, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    for name in ("model.pt2", "model.onnx"):
        try:
            thinner.export(torch.nn.Linear(300, 300), torch.ones(2, 300), f"{sys.argv[1]}/{name}")
        except thinner.ThinnerError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_fails_is_a_clear_error(tmp_path):
    done = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path], capture_output=True, text=True)
    assert not done.returncode and done.stdout.count("Free some space") == 4 and not list(tmp_path.iterdir())


def test_large_weights_go_beside_the_file_where_the_manual_says(tmp_path, monkeypatch):
    exporter = pytest.importorskip("torch.onnx._internal.exporter._onnx_program")
    manual = (Path(__file__).parents[3] / "docs" / "export.md").read_text(encoding="utf-8")
    assert f"past {exporter._LARGE_MODEL_THRESHOLD // 2**20} MiB" in manual
    monkeypatch.setattr(exporter, "_LARGE_MODEL_THRESHOLD", 1000)
    exported = thinner.export(model := nn.Linear(64, 64), torch.rand(1, 64), path := tmp_path / "model.onnx")
    assert exported.files == [str(path), f"{path}.data"] and answers(opened(path), model, torch.rand(3, 64))
