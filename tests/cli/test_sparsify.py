import pytest
import torch

from tests.sources.tiny import cnn
from thinner import load, run
from thinner.graph.saving.manifest import WEIGHTS, read_manifest
from thinner.graph.zeros import share_of_zeros


def test_sparsify_saves_a_recipe_that_repeats_it(thinner, files, tmp_path):
    line = "sparsify net.py:cnn --weights w.pt --data train.npz --eval-data test.npz --out small"
    torch.save(cnn().state_dict(), tmp_path / "w.pt")
    assert "--sparsity 0.9" in thinner(line).err and "below 1" in thinner(f"{line} --sparsity 2").err
    report = thinner(f"{line} --sparsity 0.75 --json").json
    assert report["sparsity"] == pytest.approx(0.75, abs=0.01)
    assert report["command"].startswith("thinner sparsify")
    assert "already exists" in thinner(f"{line} --sparsity 0.75").err
    assert thinner("eval small --model net.py:cnn --data test.npz --json").json == report["metric"]["after"]
    (outcome,) = run(tmp_path / "small", out=tmp_path / "again")
    assert (
        read_manifest(tmp_path / "small").digests[WEIGHTS] == read_manifest(outcome.paths[0]).digests[WEIGHTS]
    )


def test_zeros_stay_through_a_recipe(thinner, files, tmp_path):
    steps = ['verb = "sparsify"\nsparsity = 0.6', 'verb = "compress"\nmacs = 0.7']
    (tmp_path / "r.toml").write_text(
        "\n[[step]]\n".join(['model = "net.py:cnn"\ndata = "train.npz"', *steps])
    )
    *_, outcome = run(tmp_path / "r.toml", out=tmp_path / "out")
    assert share_of_zeros(load(outcome.paths[0], cnn())) > 0.5
