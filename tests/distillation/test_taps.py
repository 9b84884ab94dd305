import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.training.tiny import bert, cnn, images, sentences
from thinner import Tap, ThinnerError
from thinner.core.batches import as_example
from thinner.distillation.method import FeaturePair
from thinner.distillation.taps import FeatureTaps, choose_taps, named_taps
from thinner.graph import record

X = images(1)[0][0]


def traced(model, example=X):
    return record(model, as_example(model, example))


def names(pairs):
    return [(student.module, teacher.module) for student, teacher in pairs]


def reusing():
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(nn.Conv2d(3, 4, 1), relu, nn.Conv2d(4, 5, 1), relu, nn.Conv2d(5, 2, 1))


def test_a_cnn_is_tapped_at_the_end_of_each_resolution():
    traces = traced(cnn(2)), traced(cnn(6))
    assert names(choose_taps(*traces, only_last=False)) == [("early", "early"), ("late", "late")]
    assert names(choose_taps(*traces, only_last=True)) == [("late", "late")]


def test_a_transformer_is_tapped_along_its_residual_stream():
    traces = [traced(bert(layers=layers), sentences()[0]) for layers in (3, 6)]
    pairs = choose_taps(*traces, only_last=False)
    assert len(pairs) == 3 and all(tap.axis == 2 for pair in pairs for tap in pair)
    assert names(pairs)[1] == ("bert.encoder.layer.1", "bert.encoder.layer.3")
    assert names(choose_taps(*traces, only_last=True)) == [("bert.pooler", "bert.pooler")]


def test_names_are_checked_and_wrapper_prefixes_dropped():
    trace = traced(cnn())
    assert names(named_taps(trace, trace, {"module.early": "_orig_mod.module.late"})) == [("early", "late")]
    with pytest.raises(ThinnerError, match=r"'erly' matches no module of the student.*Closest: 'early'"):
        named_taps(trace, trace, "erly")


def test_a_reused_module_needs_its_call():
    trace = traced(reusing())
    with pytest.raises(ThinnerError, match="runs 2 times"):
        named_taps(trace, trace, "1")
    assert named_taps(trace, trace, [Tap("1", call=1)])[0][0] == Tap("1", 1, 1)


def test_taps_are_right_under_in_place_and_reused_relus():
    model = reusing()
    taps = FeatureTaps(model, [Tap("0"), Tap("1", 0), Tap("1", 1)])
    with taps.attach():
        model(X)
        raw, first, second = taps.take()
    assert_close([raw, first, second], [model[0](X), model[:2](X), model[:4](X)])
    assert raw.min() < 0


def test_a_tap_can_read_what_enters_the_last_relu():
    model = cnn()
    taps = FeatureTaps(model, [Tap("early")], before_relu=True)
    with taps.attach():
        model(X)
        (tapped,) = taps.take()
    stem = model.stem(X)
    assert_close(tapped, stem + model.early.norm(model.early.conv(stem)))


def test_a_validation_pass_does_not_replace_the_features():
    model = cnn()
    taps = FeatureTaps(model, [Tap("stem")])
    taps.listening = torch.is_grad_enabled
    with taps.attach():
        model(X)
        with torch.no_grad():
            model(X[:2] + 1)
        assert_close(taps.take(), [model.stem(X)])


def test_padding_is_left_out_and_tokens_meet_images():
    tokens, mask = (
        torch.arange(6.0).reshape(2, 1, 3),
        torch.tensor([[True, True, True], [True, False, False]]),
    )
    pair = FeaturePair.align(tokens, tokens, mask)
    assert pair.rows()[0].flatten().tolist() == [0, 1, 2, 3] and pair.means()[0].flatten().tolist() == [1, 3]
    pair = FeaturePair.align(torch.arange(5.0).reshape(1, 1, 5), torch.ones(1, 7, 4, 4), None)
    assert pair.student.tolist() == [[[[1, 2], [3, 4]]]] and pair.teacher.shape == (1, 7, 2, 2)
