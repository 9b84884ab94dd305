import pytest
import torch
from torch import nn

import thinner
from thinner.calibration.refit import closest_on
from thinner.graph.zeros import sparse_weights

DATA = list(torch.randn(256, 16, generator=torch.Generator().manual_seed(0)).split(32))


def dense():
    return nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 8)).eval()


@pytest.fixture
def sparse():
    """A new instance, so that only its values say that it is sparse."""
    torch.manual_seed(0)
    made = thinner.sparsify(dense(), DATA, 0.7, method="magnitude", distribution="uniform").model
    (model := dense()).load_state_dict(made.state_dict())
    return model


def zeros_left(original, small):
    """The original's masks, cut as the plan says."""
    masks = {name: p == 0 for name, p in original.named_parameters()}
    for edit in thinner.graph.edits.plan_of(small).edits:
        for name, axis in getattr(edit, "axes", ()):
            masks[name] = masks[name].index_select(axis, torch.tensor(edit.keep))
    return masks


def assert_zeros_stay(original, small):
    masks = zeros_left(original, small)
    assert all(not small.get_parameter(name)[mask].any() for name, mask in masks.items())
    assert sum(int(mask.sum()) for mask in masks.values()) > 500


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 6},
        {"method": "l1-norm"},
        {"method": "slimming", "steps": 10},
        {"method": "ecc", "steps": 8},
    ],
    ids=str,
)
def test_zeros_stay_through_compress(sparse, options):
    result = thinner.compress(sparse, DATA, macs=0.5, **options)
    assert_zeros_stay(sparse, result.model)
    (note,) = (note for note in result.report.notes if note.startswith("The model is sparse"))
    assert ("sparse layers were not factorized" in note) == ("method" not in options)


def test_the_weights_that_are_left_still_make_up_for_the_cut(sparse):
    fitted, bare = (thinner.compress(sparse, DATA, macs=0.4, refit=refit).model for refit in (True, False))
    x = torch.randn(512, 16)
    assert torch.dist(fitted(x), sparse(x)) < 0.8 * torch.dist(bare(x), sparse(x))


def test_factorizing_alone_is_refused(sparse):
    with pytest.raises(thinner.ThinnerError, match="would fill in their zeros"):
        thinner.compress(sparse, DATA, macs=0.5, using="rank")


def test_zeros_stay_through_other_verbs(sparse):
    student = thinner.distill(dense(), sparse, DATA, steps=6).model
    assert not torch.equal(student[0].weight, sparse[0].weight)
    assert_zeros_stay(sparse, student)
    assert_zeros_stay(sparse, thinner.sparsify(sparse, DATA, 0.5, steps=4).model)
    assert_zeros_stay(sparse, thinner.sparsify(sparse, DATA, 0.8).model)
    child = thinner.morph(sparse, DATA[0], "approx-morph", how="prune", at="0", data=DATA, steps=4)
    assert_zeros_stay(sparse, child)
    again = thinner.sparsify(sparse, DATA, {"0": 0.9}, method="gradual", steps=8).model
    assert not again[2].weight[sparse[2].weight == 0].any()


def test_zeros_that_are_meant_to_be_learned_make_no_model_sparse():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    x = torch.randn(2, 3, 9, 9)
    with torch.no_grad():
        model[0].weight[:3] = 0
        model[2].weight[:, :3] = 0
    grown = [thinner.morph(model, x, method) for method in ("net2deeper", "widen-kernel", "insert-skip")]
    assert not any(map(sparse_weights, (model, *grown, thinner.widen(grown[0], x))))


def test_masked_least_squares_matches_a_solution_row_by_row():
    x, target, live = torch.randn(40, 9).double(), torch.randn(5, 9).double(), torch.rand(5, 9) < 0.5
    live[0] = False
    found = closest_on(live, target, x.T @ x)
    assert not found[~live].any()
    for row, wanted, kept in zip(found[1:], target[1:], live[1:], strict=True):
        assert torch.allclose(row[kept], torch.linalg.lstsq(x[:, kept], x @ wanted).solution, atol=1e-6)
