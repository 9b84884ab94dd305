import torch

from tests.dynamic.nets import resnet
from thinner import run
from thinner.graph.saving.manifest import WEIGHTS, read_manifest


def test_make_adaptive_saves_a_recipe_that_repeats_it(thinner, files, tmp_path):
    (tmp_path / "res.py").write_text("from tests.dynamic.nets import resnet\n")
    torch.save(resnet().state_dict(), tmp_path / "w.pt")
    line = "make-adaptive res.py:resnet --weights w.pt --data train.npz --eval-data test.npz --out small"
    assert "one budget" in thinner(line).err
    report = thinner(f"{line} --macs 0.8 --steps 2 --json").json
    assert report["method"] == "cascade" and report["after"]["macs"] <= 0.8 * report["before"]["macs"]
    scored = thinner("eval small --model res.py:resnet --data test.npz --json").json
    assert scored == report["metric"]["after"]
    assert "chooses its path" in thinner("export small --model res.py:resnet --shape 3,8,8 --out a.pt2").err
    (outcome,) = run(tmp_path / "small", out=tmp_path / "again")
    assert (
        read_manifest(tmp_path / "small").digests[WEIGHTS] == read_manifest(outcome.paths[0]).digests[WEIGHTS]
    )


def test_a_recipe_cannot_export_a_model_that_branches(thinner, files, tmp_path):
    parts = [
        'model = "net.py:cnn"\ndata = "train.npz"',
        'verb = "make_adaptive"\nmacs = 0.8',
        'verb = "export"',
    ]
    (tmp_path / "r.toml").write_text("\n[[step]]\n".join(parts))
    assert "only eval may follow" in thinner("run r.toml --check").err
