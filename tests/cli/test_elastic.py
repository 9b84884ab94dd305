import pytest
import torch

from tests.sources.tiny import cnn
from thinner import run
from thinner.graph.saving.manifest import WEIGHTS, read_manifest


def write_recipe(folder, *steps, top='model = "net.py:cnn"\nweights = "w.pt"'):
    (folder / "r.toml").write_text("\n[[step]]\nverb = ".join([f'{top}\ndata = "train.npz"', *steps]))
    return folder / "r.toml"


@pytest.fixture(autouse=True)
def weights(files, tmp_path):
    torch.save(cnn().state_dict(), tmp_path / "w.pt")


def test_make_elastic_scores_each_width_and_a_recipe_extracts_one(thinner, tmp_path):
    line = "make-elastic net.py:cnn --weights w.pt --data train.npz --eval-data test.npz --steps 2 -o elastic"
    assert (
        "Write it as" in thinner(f"{line} --widths half").err
        and "(0, 1]" in thinner(f"{line} --widths 2").err
    )
    report = thinner(f"{line} --widths 0.5 1 --json").json
    assert thinner("eval elastic --model net.py:cnn --data test.npz --json").json == report["metric"]["after"]
    (again,) = run(tmp_path / "elastic", out=tmp_path / "again")
    assert (
        read_manifest(tmp_path / "elastic").digests[WEIGHTS] == read_manifest(again.paths[0]).digests[WEIGHTS]
    )
    top = 'model = "elastic"\narchitecture = "net.py:cnn"\neval_data = "test.npz"'
    _, scored = run(write_recipe(tmp_path, '"extract"\nwidth = 0.5', '"eval"', top=top))
    assert scored.report == report["curve"][-1]["metric"]


def test_a_recipe_morphs(tmp_path):
    kernels = '"morph"\nmethod = { id = "widen-kernel", margin = 2 }'
    steps = '"eval"\ndata = "test.npz"', '"widen"\nfactor = 2', kernels, '"eval"\ndata = "test.npz"'
    before, wide, wider, after = (outcome.report for outcome in run(write_recipe(tmp_path, *steps)))
    assert before == after
    assert sum(p.numel() for p in cnn().parameters()) < wide["parameters"] < wider["parameters"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (['"make_elastic"\nsteps = 2', '"export"'], "only eval or extract"),
        (['"widen"', '"extract"\nwidth = 0.5'], "makes no elastic model"),
        (['"widen"\nfactor = 9'], "factor=9"),
    ],
)
def test_a_recipe_is_checked_first(steps, message, thinner, tmp_path):
    write_recipe(tmp_path, *steps)
    assert message in thinner("run r.toml --check").err
