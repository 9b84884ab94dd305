import pytest

import thinner
from tests.compression.models import digits, trained, unlabelled


def test_a_larger_drop_buys_a_smaller_model():
    sizes = []
    for drop in (0.5, 15):
        report = thinner.compress(trained(), unlabelled(), max_drop=drop, eval_data=iter(digits()[1])).report
        assert report.metric.before.value - report.metric.after.value <= drop
        assert report.metric.after.standard_error > 0 and "steered" in str(report)
        sizes.append(report.after.macs / report.before.macs)
    assert sizes[1] < sizes[0] < 0.8


def test_the_callers_metric_and_direction():
    def error_rate(model, data):
        return 100 - thinner.evaluate(model, data).value

    test = digits()[1]
    result = thinner.compress(
        trained(), unlabelled(), max_drop=2, eval_data=test, metric=error_rate, higher_is_better=False
    )
    after = result.report.metric.after
    assert after.name == "error_rate" and after.value == error_rate(result.model, test)
    assert after.value <= error_rate(trained(), test) + 2 and after.standard_error > 0


@pytest.mark.slow
def test_steps_buy_a_smaller_model():
    train, test = digits()
    plain, tuned = (thinner.compress(trained(), train, max_drop=3, eval_data=test, steps=n) for n in (0, 150))
    assert tuned.report.after.macs < plain.report.after.macs
    assert tuned.report.metric.before.value - tuned.report.metric.after.value <= 3


def test_no_model_is_good_enough():
    def size(model, data):
        return sum(p.numel() for p in model.parameters())

    with pytest.raises(thinner.ThinnerError, match="No smaller model stays within"):
        thinner.compress(
            trained(), unlabelled(2), max_drop=0, eval_data=[], metric=size, higher_is_better=True
        )
