import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import thinner
from thinner import ThinnerError
from thinner.backends import Backend
from thinner.cli import main
from thinner.core.digests import digest_weights
from thinner.core.outputs import same_outputs
from thinner.graph.costs import count_macs
from thinner.kernels.layer import SparseLayer
from thinner.kernels.native import tuning
from thinner.nn.sparse import Choice, Compiled
from thinner.training.hooks import KeepZeros

SLOWER = 2
"""A non-zero costs so many times what a weight of a dense kernel does."""


@pytest.fixture(autouse=True)
def by_nonzeros(no_clock, monkeypatch):
    def places(layer, shape):
        return shape[0] * shape[2] * shape[3]

    def time(self, layer: SparseLayer, shape):
        each = 1e-9 * places(layer, shape)
        dense = Choice(kernel="dense") if layer.step.layer else None
        return tuning.StepTiming(
            Choice(), each * (SLOWER * layer.step.nonzeros + 1), dense, each * layer.step.size
        )

    def seconds(self, model, example, device):
        if not isinstance(model, Compiled):
            return 1e-9 * count_macs(model, example)
        return sum(1e-9 * example.size * min(SLOWER * s.nonzeros, s.size) for s in model.program.steps)

    monkeypatch.setattr(tuning.Tuner, "time", time)
    monkeypatch.setattr(tuning.Tuner, "_change", lambda *_: 0)
    monkeypatch.setattr(Backend, "_time", seconds)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))


@pytest.fixture
def data():
    return list(torch.randn(256, 16, generator=torch.Generator().manual_seed(1)).split(32))


def test_it_meets_each_speedup_with_zeros_and_reloads(data, tmp_path):
    model = mlp()
    before = digest_weights(model)
    results = thinner.compress(model, data, speedup=[1.5, 3], runtime="sparse")
    for result, request in zip(results, (1.5, 3), strict=True):
        report = result.report
        assert request <= report.speedup.median < 1.1 * request and len(report.curve) == 2
        assert report.after.macs == sum(step.nonzeros for step in result.model.program.steps)
        assert "sparse-conv" in str(report) and "sparse-conv" in report.to_html()
    assert (
        results[0].report.agreement.damage < results[1].report.agreement.damage
        and digest_weights(model) == before
    )
    uniform = thinner.sparsify(model, data, 1 - 1 / (SLOWER * 3), distribution="uniform")
    assert results[1].report.agreement.damage < uniform.report.agreement.damage
    results[1].save(tmp_path / "out")
    assert same_outputs(
        thinner.load(tmp_path / "out", mlp())(data[0]).detach(), results[1].model(data[0]).detach()
    )
    assert json.loads((tmp_path / "out" / "report.json").read_text())["compilation"]["layers"]


def test_recovery_keeps_the_zeros_and_resumes(data, tmp_path, monkeypatch):
    options = {"speedup": 4, "runtime": "sparse", "steps": 30, "checkpoint": tmp_path / "run"}
    once, whole = (thinner.compress(mlp(), data, **options | {"steps": steps}) for steps in (0, 30))
    assert whole.report.after.macs == once.report.after.macs and whole.report.training.steps == 30

    steps, keep_zeros = count(), KeepZeros.after_step

    def interrupt(self):
        keep_zeros(self)
        if next(steps) >= 20:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(KeepZeros, "after_step", interrupt)
        thinner.compress(mlp(), data, checkpoint_seconds=0, **options)
    assert (tmp_path / "run.sizes").exists()
    monkeypatch.setattr("thinner.compression.speedup.SpeedupSearch.search", None)
    assert thinner.compress(mlp(), data, **options).report.after.macs == whole.report.after.macs
    assert not list(tmp_path.glob("run*"))


def test_it_finds_the_fastest_model_within_a_drop(data):
    model, labelled = mlp(), [(x, mlp()(x).argmax(1)) for x in data]
    report = thinner.compress(model, data, max_drop=5, eval_data=labelled, runtime="sparse").report
    assert report.metric.after.value >= 95 and report.speedup.median > 1 and report.sparsity > 0.5


def test_ignored_layers_stay_as_they_are(data, monkeypatch):
    monkeypatch.setattr(
        Backend, "_time", lambda self, model, example, device: 1e-9 * count_macs(model, example)
    )
    result = thinner.compress(model := mlp(), data, speedup=2, runtime="sparse", ignore="4")
    assert type(result.model[4]) is nn.Linear and torch.equal(result.model[4].weight, model[4].weight)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"macs": 0.5}, "takes a speedup"),
        ({"speedup": 2, "using": "rank"}, "no using"),
        ({"speedup": 2, "precision": "int8"}, "needs runtime='onnxruntime'"),
        ({"speedup": 500}, "cannot be met"),
    ],
)
def test_what_it_cannot_do_is_refused(data, options, words):
    with pytest.raises(ThinnerError, match=words):
        thinner.compress(mlp(), data, runtime="sparse", **options)


def test_float64_and_onnx_are_refused_with_the_mend(data, tmp_path, thin):
    with pytest.raises(ThinnerError, match=r"model\.float\(\)"):
        thinner.compress(mlp().double(), [x.double() for x in data], speedup=2, runtime="sparse")
    with pytest.raises(ThinnerError, match="no sparse kernels"):
        thinner.export(thinner.compile_sparse(thin(mlp()), data[0]), data[0], tmp_path / "model.onnx")


def test_the_command_line_saves_a_result_that_loads(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(f"from {__name__} import mlp\n")
    torch.save(mlp().state_dict(), "weights.pt")
    np.savez("data.npz", x=torch.cat(data))
    words = "compress net.py:mlp --weights weights.pt --data data.npz --speedup 2 --runtime sparse -o out"
    with pytest.raises(SystemExit) as stop:
        main(words.split())
    assert not stop.value.code
    assert 'runtime = "sparse"' in Path("out/recipe.toml").read_text()
    assert isinstance(thinner.load("out", mlp()), Compiled)
