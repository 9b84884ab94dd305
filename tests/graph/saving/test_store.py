import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import Net, mlp, trained, unlabelled


@pytest.fixture(scope="module")
def result():
    return thinner.compress(trained(), unlabelled(), macs=0.4)


@pytest.fixture
def folder(result, tmp_path):
    result.save(tmp_path / "out")
    return tmp_path / "out"


def test_a_new_process_gets_the_same_outputs(result, folder, request):
    script = (
        "import sys, thinner; from tests.compression.models import *; "
        "print(thinner.load(sys.argv[1], Net())(unlabelled()[0][:4]).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, folder], cwd=request.config.rootpath)
    assert torch.allclose(torch.tensor(json.loads(printed)), result.model(unlabelled()[0][:4]), atol=1e-5)
    assert json.loads((folder / "report.json").read_text()) == result.report.to_dict()


def test_the_fresh_model_is_left_alone(folder):
    fresh = Net()
    assert thinner.load(folder, fresh) is not fresh and str(fresh) == str(Net())


@pytest.mark.parametrize("wrong", [Net(32), mlp(4, 4)])
def test_the_wrong_architecture(folder, wrong):
    with pytest.raises(
        thinner.ThinnerError, match=r"another architecture: 'stem\.weight' was \[24, 1, 3, 3\]"
    ):
        thinner.load(folder, wrong)


def test_nothing_is_overwritten_unasked(result, folder, tmp_path):
    with pytest.raises(FileExistsError, match="already exists"):
        result.save(folder)
    (folder / "notes.txt").write_text("mine")
    thinner.save(trained(), folder, overwrite=True)
    assert sorted(p.name for p in folder.iterdir()) == ["notes.txt", "plan.json", "weights.safetensors"]
    with pytest.raises(FileExistsError, match="not a saved result"):
        result.save(tmp_path, overwrite=True)


def test_a_failed_save_leaves_the_old_result(folder, monkeypatch):
    def full_disk(*args):
        raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("thinner.graph.saving.store.save_file", full_disk)
    with pytest.raises(thinner.ThinnerError, match="No space"):
        thinner.save(trained(), folder, overwrite=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["plan.json", "weights.safetensors"])
def test_a_truncated_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(thinner.ThinnerError, match=f"{name} is damaged"):
        thinner.load(folder, Net())


def test_a_newer_format(folder):
    (folder / "plan.json").write_text(
        json.dumps(json.loads((folder / "plan.json").read_text()) | {"format": 9})
    )
    with pytest.raises(thinner.ThinnerError, match="Upgrade thinner"):
        thinner.load(folder, Net())


def test_ties_and_dtypes_come_back(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
        model[1].weight = model[0].weight
        return model

    ids = torch.arange(6)[None]
    small = thinner.prune(tied().double(), ids, 0.5)
    thinner.save(small, tmp_path / "out")
    loaded = thinner.load(tmp_path / "out", tied())
    assert loaded[0].weight is loaded[1].weight and torch.equal(loaded(ids), small(ids))


def test_weights_of_the_same_shapes_from_another_result(tmp_path):
    for name in "ab":
        thinner.save(Net(), tmp_path / name)
    shutil.copy(tmp_path / "b" / "weights.safetensors", tmp_path / "a")
    with pytest.raises(thinner.ThinnerError, match="from another result"):
        thinner.load(tmp_path / "a", Net())


@pytest.mark.parametrize("name", ["plan.json", "weights.safetensors"])
def test_a_link_out_of_the_folder_is_not_followed(folder, tmp_path, name):
    Path(folder, name).symlink_to((folder / name).rename(tmp_path / name))
    with pytest.raises(thinner.ThinnerError, match="outside its folder"):
        thinner.load(folder, Net())


def test_what_could_not_be_loaded_is_not_saved(result, tmp_path, monkeypatch):
    monkeypatch.setattr("thinner.graph.edits.limits.MOST_EDITS", 1)
    with pytest.raises(thinner.ThinnerError, match="past the limits"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())
