"""A large allocation is checked by measurement."""

import pytest

import thinner
from tests.transforms.test_resolution import classifier, smooth
from thinner.compression import cross_check
from thinner.compression.shrinker import Shrinker
from thinner.transforms.channels import Channels
from thinner.transforms.positions import Resolution


class Misjudged(Resolution):
    """It claims to do no harm."""

    def damage(self, part, options, calibrator):
        return [1e-9] * len(options)


@pytest.mark.parametrize("other", ["channels", "rank"])
def test_a_way_that_is_misjudged_does_not_leave_the_mix_worse_than_another_alone(other):
    model, data = classifier(), smooth(3, 32, 32, count=16, detail=32)
    mixed, alone, misjudged = (
        thinner.compress(model, data, macs=0.4, using=using).report.agreement.damage
        for using in ([other, Misjudged()], [other], [Misjudged()])
    )
    assert mixed <= 1.01 * alone < misjudged


def test_a_prediction_that_is_only_on_another_scale_builds_no_second_mix_of_weights(monkeypatch):
    """A factor on all the weights' damage leaves their allocation as it is."""
    built, refit = [], Shrinker.refit_if_better
    monkeypatch.setattr(cross_check, "_LARGE", 0)
    monkeypatch.setattr(Resolution, "damage", lambda self, part, options, calibrator: [1e9] * len(options))
    monkeypatch.setattr(Shrinker, "refit_if_better", lambda *given: built.append(given[1]) or refit(*given))
    thinner.compress(classifier(), smooth(3, 32, 32), macs=0.4, using=["channels", "resolution"])
    assert len(built) == 1


def test_weights_that_do_more_than_was_predicted_give_way_to_positions_in_later_budgets_too(monkeypatch):
    built, refit, predict = [], Shrinker.refit_if_better, Channels.damage
    monkeypatch.setattr(cross_check, "_LARGE", 0)
    monkeypatch.setattr(Channels, "damage", lambda *given: predict(*given) / 30)
    monkeypatch.setattr(Shrinker, "refit_if_better", lambda *given: built.append(given[1]) or refit(*given))
    options = {"macs": [0.3, 0.3], "using": ["channels", "resolution"]}
    data = smooth(3, 32, 32, count=16, detail=8)
    first, second = thinner.compress(classifier(), data, **options)
    resized = [bool(each.config["resolution"]) for each in built]
    assert not resized[0] and all(resized[1:]) and len(built) <= 4
    assert all(any("resolution" in part.way for part in each.report.parts) for each in (first, second))
