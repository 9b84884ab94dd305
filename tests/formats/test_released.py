"""A folder in each released format, which every later version must open. Never regenerate one."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch

import thinner
from tests.formats.nets import Net, Residual, Scaled, Stack, Words
from thinner.backends import load_artifact
from thinner.nn.shim import Rewrite, Shim

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("folder", "original", "edits", "output"),
    [
        ("1", Net, {"slice", "set", "shim", "factorize"}, [-0.041435, 0.129967, 0.23446]),
        ("2", Residual, {"fold", "drop", "factorize"}, [0.419556, -3.198504, 1.212634]),
        (
            "3/grown",
            Stack,
            {"branch", "enlarge", "insert", "repeat", "set"},
            [-0.023279, -0.258096, -1.345424],
        ),
        ("3/table", Words, {"table"}, [0.256112, 0.675583, 0.746935]),
        ("3/packed", Stack, set(), [-0.209717, 0.396105, -1.064161]),
        ("3/compiled", Stack, {"compile"}, [-0.209717, 0.396105, -1.064161]),
        ("3/elastic", Stack, {"elastic"}, [-0.485679, 0.502088, -0.805472]),
        ("3/routed", Stack, {"route"}, [-0.087685, -0.212076, -1.391237]),
        ("3/task", Stack, {"head"}, [0.161003, -0.564612, 1.001964]),
        ("4", Scaled, {"elastic"}, [-0.506365, -0.117766, -0.107473]),
    ],
)
def test_a_released_format_opens(folder, original, edits, output):
    if "compile" in edits:
        pytest.importorskip("numba")
    manifest = json.loads((HERE / folder / "plan.json").read_text())
    assert (
        manifest["format"] == int(folder[0]) and {edit["edit"] for edit in manifest["plan"]["edits"]} == edits
    )
    model = thinner.load(HERE / folder, original())
    assert torch.allclose(
        model(torch.linspace(-1, 1, 64).view(1, 4, 4, 4)), torch.tensor([output]), atol=1e-5
    )


def test_an_int8_result_still_loads_scores_and_exports(tmp_path):
    pytest.importorskip("onnxruntime")
    folder, x = HERE / "3" / "int8", torch.linspace(-1, 1, 64).view(1, 4, 4, 4)
    model = thinner.load(folder, Stack())
    artifact = load_artifact(folder, model, x)
    assert artifact.model(x)[0].tolist() == pytest.approx([-0.029642, 0.154579, -0.246916], abs=2e-3)
    assert thinner.evaluate(artifact.model, [(x, torch.tensor([1]))]).value == 100
    artifact.save(tmp_path / "old.onnx")
    assert (tmp_path / "old.onnx").read_bytes() == (folder / "model.int8.onnx").read_bytes()


def test_a_shim_as_it_was_pickled_runs():
    """A released pickle names the class by this path, and holds only these two attributes."""
    model, shim = Net(), object.__new__(Shim)
    model.conv, model.hidden = torch.nn.Conv2d(4, 4, 3), torch.nn.Linear(16, 12)
    vars(shim).update(module=model, rewrites=(Rewrite("view", 4, 2, 1, 32, 16),))
    model.forward = shim
    assert model(torch.ones(1, 4, 4, 4)).shape == (1, 3)


@pytest.mark.parametrize(
    "path",
    [
        "bypass.Bypass",
        "factorized.Factorized",
        "paths.Branches",
        "paths.Residual",
        "rescale.Rescale",
        "sparse.Compiled",
    ],
)
def test_a_class_stays_where_released_pickles_look_for_it(path):
    assert isinstance(pkgutil.resolve_name(f"thinner.nn.{path}"), type)
