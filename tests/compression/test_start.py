"""Labels and data that the original was not made for are refused before any long work."""

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import digits, mlp, noise, trained, unlabelled

ORDER = torch.tensor([3, 0, 1, 2, 9, 4, 5, 6, 7, 8])


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(
        "thinner.transforms.calibrator.gather", lambda *a, **k: pytest.fail("calibration began")
    )


def relabelled(batches, change):
    return [(x, change(y)) for x, y in batches]


@pytest.mark.parametrize("budget", [{"max_drop": 1}, {"macs": 0.5}])
def test_labels_in_another_order_are_refused_with_the_order_that_fits(no_long_work, budget):
    wrong = relabelled(digits()[1], lambda y: ORDER[y])
    with pytest.raises(thinner.ThinnerError, match=r"another order.*\{0: 1, 1: 2, 2: 3, 3: 0, 4: 5, "):
        thinner.compress(trained(), unlabelled(), eval_data=wrong, **budget)


def test_two_swapped_classes_are_found_in_the_data_itself(no_long_work):
    swap = torch.tensor([1, 0, *range(2, 10)])
    with pytest.raises(thinner.ThinnerError, match=r"labels of data.*\{0: 1, 1: 0\}"):
        thinner.compress(trained(), relabelled(digits()[0], lambda y: swap[y]), macs=0.5)


@pytest.mark.parametrize("count", [6, 256])
def test_flipped_binary_labels_are_refused(no_long_work, count):
    model, x = mlp(8, 32, 2), noise(count, 8)[0]
    model[2].bias.data -= model(x).mean(0).detach()
    with pytest.raises(thinner.ThinnerError, match="chance"):
        thinner.compress(model, noise(64, 8), max_drop=1, eval_data=[(x, model(x).argmin(1))])


@pytest.mark.parametrize("verb", [thinner.compress, thinner.sparsify])
def test_unrelated_labels_are_refused(no_long_work, verb):
    wrong = relabelled(digits()[1], lambda y: y.roll(1))
    budget = {"macs": 0.5} if verb is thinner.compress else {"sparsity": 0.5}
    with pytest.raises(thinner.ThinnerError, match="at or under chance"):
        verb(trained(), unlabelled(), eval_data=wrong, **budget)


def test_targets_in_other_units_are_refused(no_long_work):
    model, data = mlp(8, 32, 1), noise(64, 8)
    with pytest.raises(thinner.ThinnerError, match=r"under chance.*r2"):
        thinner.compress(model, data, macs=0.5, eval_data=[(x, 290 + model(x).detach()) for x in data])


def test_one_label_for_all_is_a_placeholder():
    report = thinner.compress(trained(), relabelled(digits()[0][:6], torch.zeros_like), macs=0.7).report
    assert report.metric is None and report.agreement.top1 > 90


def normalising(scale, shift):
    """A model whose statistics are those of digits that were scaled and shifted so."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))
    torch.optim.swa_utils.update_bn([x * scale + shift for x in unlabelled(20)], model)
    model[1].momentum = None
    return model.eval()


@pytest.mark.parametrize(
    ("trained_on", "given"),
    [((4, -1.2), 255), ((1, 0), 255), ((4, -1.2), 1), ((255, 0), 1), ((1, 0), 1 / 255)],
)
def test_pixels_on_another_scale_are_refused(no_long_work, trained_on, given):
    with pytest.raises(thinner.ThinnerError, match="not on the scale"):
        thinner.compress(normalising(*trained_on), [x * given for x in unlabelled()], macs=0.7)


@pytest.mark.parametrize("contrast", [0.25, 1, 3])
def test_darker_or_brighter_images_pass(contrast):
    result = thinner.compress(normalising(1, 0), [x * contrast for x in unlabelled(2)], macs=0.9)
    assert result.report.agreement.r2 > 0.9


def test_rare_classes_in_another_order_are_refused_whatever_the_metric(no_long_work):
    torch.manual_seed(0)
    masks = torch.randint(1, 4, (16, 8, 8)) * (torch.rand(16, 8, 8) < 0.08)
    images, model = nn.functional.one_hot(masks, 4).movedim(-1, 1).float(), nn.Conv2d(4, 4, 1)
    model.weight.data = 9 * torch.eye(4)[..., None, None]
    wrong = [(images, torch.tensor([0, 2, 3, 1])[masks])]
    for metric in ("top-1", "miou"):
        with pytest.raises(thinner.ThinnerError, match=r"\{1: 3, 2: 1, 3: 2\}"):
            thinner.compress(model, [images], max_drop=1, eval_data=wrong, metric=metric)


def test_a_regressors_own_labels_are_checked_but_a_scorers_units_are_its_own(monkeypatch):
    monkeypatch.setattr("thinner.calibration.data_check.is_fresh", lambda model: False)
    model, data = mlp(8, 32, 1), noise(64, 8)
    with pytest.raises(thinner.ThinnerError, match="chance on the labels of data"):
        thinner.compress(model, [(x * 500, model(x).detach()) for x in data], macs=0.5)
    assert (
        thinner.compress(model, [(x, model(x).detach() / 9) for x in data], macs=0.9).report.quality == "kept"
    )


def test_outliers_and_single_rows_are_not_another_scale():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    torch.optim.swa_utils.update_bn(data := noise(64, 8), model)
    data[0][:3, 0] = 3000
    for some in (data, [data[1][:2]]):
        assert thinner.compress(model.eval(), some, macs=0.9).report.after.macs < 160


def test_an_untrained_model_may_try_out_a_script_but_not_pass_for_a_trained_one():
    model, data = mlp(32, 64, 3), [(x, torch.arange(60) % 3) for x in noise(60, 32)]
    assert "which is chance" in thinner.compress(model, data, macs=0.5, eval_data=data[:1]).report.verdict
    with pytest.raises(thinner.ThinnerError, match="at or under chance"):
        thinner.compress(model, data, macs=0.5, eval_data=data)
