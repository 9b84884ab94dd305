"""A large allocation is checked by measurement."""

import pytest

import thinner
from tests.transforms.test_resolution import classifier, smooth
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
