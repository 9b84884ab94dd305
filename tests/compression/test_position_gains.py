"""Fewer positions are credited with the time that they really save."""

import pytest

import thinner
from tests.backends.clocks import by_flops
from tests.transforms.test_resolution import classifier, smooth
from thinner.compression import job
from thinner.compression.shrinker import Shrinker
from thinner.nn.resample import Resizing

pytestmark = pytest.mark.usefixtures("clock")


@pytest.mark.parametrize("real", [1, 0.5])
def test_a_resize_is_timed_once_and_credited_with_what_it_saved(real, monkeypatch):
    model, data = classifier(), smooth(3, 32, 32)
    found, discount = [], Shrinker.discount
    monkeypatch.setattr(
        Shrinker, "discount", lambda self, gains: (found.append(gains), discount(self, gains))
    )

    def timer(candidate, example):
        seconds, whole = by_flops(candidate, example), by_flops(model, example)
        return whole - real * (whole - seconds) if Resizing.acts_in(candidate) else seconds

    result = thinner.compress(model, data, speedup=1.3, runtime=timer)
    gains = [gain for each in found for gain in each.values()]
    assert len(gains) == len({kind for each in found for kind in each}) > 0
    assert gains[0] == pytest.approx(real, abs=0.2) and result.report.speedup.median >= 1.3


def test_a_budget_in_macs_times_nothing(monkeypatch):
    monkeypatch.setattr(job, "time_positions", None)
    assert Resizing.acts_in(thinner.compress(classifier(), smooth(3, 32, 32), macs=0.5).model)
