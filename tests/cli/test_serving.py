"""A saved folder's program gives what thinner measured, and needs no thinner."""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.compression.models import mlp, noise
from tests.sources.tiny import cnn, save_detector, save_transformer, write
from thinner import compress
from thinner.core.image_io import decode
from thinner.sources.data import open_data
from thinner.sources.images import image_batcher
from thinner.sources.loaded import LoadedModel
from thinner.sources.models import build, open_model
from thinner.sources.options import DataOptions
from thinner.sources.saved import as_served, open_saved, save_result

pytestmark = pytest.mark.usefixtures("clock")
pytest.importorskip("openvino")
WITHOUT_THINNER = (
    "import runpy, sys; sys.modules.update(thinner=None, torch=None); sys.argv.pop(0); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def photograph(path, size=(37, 53), seed=0, channels=3):
    random = np.random.default_rng(seed)
    pixels = random.integers(128, size=channels) + random.integers(128, size=(*size, channels))
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("PIL.Image").fromarray(pixels.astype(np.uint8)).save(path)
    return path


def served_outputs(folder, data, architecture=None):
    loaded = open_saved(Path(folder), DataOptions(), architecture)
    batches = open_data(Path(data), loaded, "inspection")
    return batches.collate_fn([0]).run(as_served(folder, loaded, batches))


def test_the_one_call_ends_with_a_command_that_works(thinner, files, tmp_path):
    for number in range(200):
        photograph(tmp_path / "images" / f"{number:03}.png", (12, 17), number)
    labels = ["cat", '"); import os #', "café"]
    write(tmp_path / "classes.txt", "\n".join(labels))
    write(tmp_path / "net.py", "from tests.cli.test_serving import confident")
    run = thinner(
        "compress net.py:confident --data images --size 8 --mean 0.5 --std 0.2 --classes classes.txt"
    )
    assert run.status == 0, run.err
    assert "left" in run.err and all(stage in run.err for stage in ("Exporting", "Timing", "Comparing"))
    command = shlex.split(run.out.splitlines()[-1])
    assert command == ["python", "thinner-out/run.py", "IMAGE"]

    wanted = served_outputs("thinner-out", "images", "net.py:confident")
    line = [sys.executable, "-X", "utf8", "-c", WITHOUT_THINNER, command[1], "images/000.png"]
    printed = subprocess.run(line, capture_output=True, encoding="utf-8", check=True).stdout
    assert printed.strip() == labels[wanted.argmax()]
    assert np.allclose(runpy.run_path(command[1])["predict"]("images/000.png")[0], wanted, atol=0.05)
    card, report = (
        Path("thinner-out/MODEL_CARD.md").read_text(),
        json.loads(Path("thinner-out/report.json").read_text()),
    )
    assert f"{report['speedup']['median']:.2f}x" in card and str(tmp_path) not in card

    for name, flag in (("own", ""), ("float", "--float")):
        line = f"export thinner-out --model net.py:confident --data images --out {name}.onnx {flag}"
        assert thinner(line).status == 0
        assert (b"QuantizeLinear" in Path(f"{name}.onnx").read_bytes()) == (name == "own")


def confident():
    torch.manual_seed(0)
    model = cnn()
    model[-1].weight.data *= 30
    return model


def test_a_text_model_is_served_with_its_tokenizer(thinner, tmp_path, capsys, monkeypatch):
    spec = save_transformer(tmp_path / "bert", "classifier")
    write(tmp_path / "texts.txt", "a very good film\nnot a fine plot\ndull\nbad bad film\n" * 8)
    line = f"compress {spec} --data texts.txt --macs 0.8 --runtime onnxruntime --prefix 'very ' --out small"
    assert thinner(line).out.endswith('small/run.py "TEXT"\n')
    wanted = served_outputs("small", "texts.txt").logits.detach()
    monkeypatch.setattr(sys, "argv", ["run.py", "a very good film"])
    program = runpy.run_path("small/run.py", run_name="__main__")
    assert capsys.readouterr().out.strip() == ["NEG", "POS"][wanted.argmax()]
    assert np.allclose(program["predict"]("a very good film")[0], wanted, atol=1e-4)


def test_a_result_from_python_is_served_on_arrays_even_in_pytorch(tmp_path):
    result, x = compress(mlp(16, 256, 4), noise(32, 16), runtime="eager"), torch.randn(5, 16)
    result.save(tmp_path / "small")
    np.savez(tmp_path / "x.npz", x=x.double())
    got = runpy.run_path(tmp_path / "small" / "run.py")["predict"](tmp_path / "x.npz")
    assert np.allclose(got[0], result.model(x).detach(), atol=1e-5)


@pytest.fixture(scope="module")
def small():
    class Named(torch.nn.Sequential):
        def forward(self, pixel_values):
            return super().forward(pixel_values)

    return compress(Named(*cnn()), noise(4, 3, 8, 8), macs=1, runtime="onnxruntime", precision="int8")


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("timm:test_resnet", {}),
        ("timm:test_resnet", {"size": "40"}),
        ("timm:resnet10t", {"size": "33", "mean": "0.1,0.2,0.3"}),
        ("torchvision:shufflenet_v2_x0_5", {}),
        ("plain", {"size": "20x30", "std": "0.5"}),
        ("plain", {}),
        ("detector", {"size": "24"}),
    ],
)
def test_the_program_prepares_an_image_as_the_model_saw_it(spec, options, small, tmp_path):
    options = DataOptions.parse(**options)
    if spec == "detector":
        loaded = open_model(save_detector(tmp_path / "detr"), options)
    elif spec == "plain":
        loaded = LoadedModel(cnn(), options)
    else:
        pytest.importorskip(spec.partition(":")[0])
        loaded = build(spec, options, {}, pretrained=False)
    image = photograph(tmp_path / "image.png", channels=4)
    wanted = image_batcher(loaded)([decode(image, "")]).tensors[0]
    save_result(small, loaded, tmp_path / "small")
    got = runpy.run_path(tmp_path / "small" / "run.py")["prepare"](image)[0]
    assert got.shape == wanted.shape and np.allclose(got, wanted, atol=1e-5)


def test_a_users_own_program_in_the_folder_is_kept_and_refused_before_the_work(thinner, files):
    line = "compress net.py:cnn --data train.npz --macs 0.7 --out small --overwrite"
    assert thinner(line).status == 0
    write(Path("small/run.py"), "mine")
    assert "run.py" not in thinner(line).out
    refused = thinner(f"{line} --runtime onnxruntime")
    assert (
        refused.status == 1
        and "run.py is no part of the result" in refused.err
        and "hello" not in refused.err
    )
    assert Path("small/run.py").read_text() == "mine"


def test_inspect_shows_where_the_time_goes_and_what_is_within_reach(thinner, files, monkeypatch):
    monkeypatch.setattr("thinner.compression.runtimes._FEWEST_MACS", 0)
    found = thinner("inspect net.py:cnn --shape 3,64,64 --json").json
    assert (
        found["time_by_module"].keys() == set("01234567") and 0 < sum(found["time_by_module"].values()) <= 1
    )
    times = {(each["runtime"], each["precision"]): each["milliseconds"] for each in found["reach"]}
    assert times["openvino", "int8"] == pytest.approx(times["eager", "float"] / 2, rel=0.05)
