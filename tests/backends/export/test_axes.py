"""A file is right at every size at which it answers."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.backends.export.files import Calls, answers, both_formats, opened
from thinner.backends.backend import BuildOptions
from thinner.backends.export import verb
from thinner.backends.onnxruntime import OnnxRuntime
from thinner.core.batches import Batch

STEPS = [
    lambda x, k: F.pad(x, (0, 1)) if x.shape[2] % k else x,
    lambda x, k: x[..., -4 * k :] if x.shape[2] > 4 * k else x,
    lambda x, k: x * 2 if x.shape[2] < 3 * k else x,
    lambda x, k: x + 1 if x.shape[2] == 5 * k else x,
    lambda x, k: x - 1 if x.shape[0] == 1 else x,
    lambda x, k: x.flip(2) if x.shape[1] > x.shape[2] else x,
    lambda x, k: x + 3 if x.shape[2] // (2 * k) == 1 else x,
    lambda x, k: x * 3 if (x.shape[1] - x.shape[2]) // k % 2 else x,
    lambda x, k: x - 2 if round(x.shape[2] * 0.7) > 3 * k else x,
    lambda x, k: (tail := x[..., -5 * k :]) / tail.shape[2],
    lambda x, k: F.pad(x, (0, -x.shape[2] % k)),
    lambda x, k: F.max_pool1d(x, k, 2, k // 2, ceil_mode=True),
    lambda x, k: F.adaptive_avg_pool1d(x, 2 * k),
    lambda x, k: F.interpolate(x, scale_factor=k / 2),
    lambda x, k: torch.cat(x.split(4 * k, 2)[::-1], 2),
    lambda x, k: x.cumsum(2),
]


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_no_size_gets_a_wrong_answer(tmp_path, seed):
    chance = random.Random(seed)
    steps = [(step, chance.choice([2, 3, 4])) for step in (STEPS[seed], chance.choice(STEPS))]

    def function(x):
        for step, k in steps:
            x = step(x, k)
        return x

    model, example = (
        Calls(function),
        torch.rand(chance.randint(1, 3), chance.randint(2, 9), chance.randint(6, 24)),
    )
    shapes = [(rows, height, width) for rows in (1, 4) for height in (1, 5, 14) for width in range(1, 42)]
    shapes += [(*example.shape[:2], width) for width in range(1, 42)]
    for suffix in (".onnx", ".pt2"):
        exported = thinner.export(model, example, path := tmp_path / f"model{suffix}")
        run = opened(path)
        assert answers(run, model, torch.rand_like(example))
        for x in map(torch.rand, shapes):
            fits = all(size in (None, n) for size, n in zip(exported.inputs["x"], x.shape, strict=True))
            promised = fits and all(
                eval(condition, {"x": x, "math": math, "torch": torch}) for condition in exported.conditions
            )
            assert answers(run, model, x) == promised, x.shape


@both_formats
@pytest.mark.parametrize(
    ("function", "widths"),
    [
        (lambda x: F.pad(x, (0, 1), value=1) if x.shape[1] % 2 else x + 0, range(2, 70, 2)),
        (lambda x: (x[:, -32:] if x.shape[1] > 32 else x).mean(1), range(1, 33)),
        (lambda x: x + 1 if x.shape[1] == 1 else x * 2, range(2, 70)),
    ],
)
def test_the_file_fails_exactly_outside_its_guards(tmp_path, suffix, function, widths):
    thinner.export(model := Calls(function), torch.rand(1, 16), path := tmp_path / f"model{suffix}")
    run = opened(path)
    assert [width for width in range(1, 70) if answers(run, model, torch.rand(3, width))] == list(widths)


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_guards_hold_for_an_output_of_a_fixed_shape(tmp_path, shape):
    model = Calls(lambda x: (x.sum() if x.shape[1] % 2 else x.mean()).reshape(shape))
    assert not thinner.export(model, torch.rand(2, 4), path := tmp_path / "model.onnx").notes
    assert [answers(opened(path), model, torch.rand(3, width)) for width in (6, 7)] == [True, False]


def test_the_failure_and_the_report_name_the_condition(tmp_path):
    model = Calls(lambda x: x + 1 if x.shape[1] % 2 else x * 2)
    exported = thinner.export(model, torch.rand(1, 4), path := tmp_path / "m.onnx", data=[torch.rand(2, 5)])
    assert exported.conditions == ["(x.shape[1] % 2) == 0"] and "fails unless" in str(exported)
    assert exported.notes == ["The file refuses some of the data, such as [2, 5]."]
    with pytest.raises(Exception, match=r"The input must have \(x.shape\[1\] % 2\) == 0"):
        opened(path)(torch.rand(1, 5))


@both_formats
@pytest.mark.parametrize("side", [4, 16])
def test_what_only_the_tracer_assumed_is_no_condition(tmp_path, suffix, side):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, 2, 1), nn.ReLU()
    ).eval()
    exported = thinner.export(model, torch.rand(1, 2, side, side), path := tmp_path / f"model{suffix}")
    assert exported.inputs == {"input": [None, 2, None, None]}
    assert answers(opened(path), model, torch.rand(1, 2, 3, 2))
    if suffix == ".onnx":
        assert not exported.conditions and answers(opened(path), model, torch.rand(3, 2, 21, 1))


def test_a_reshape_over_the_batch_takes_one_sample(tmp_path):
    model = Calls(lambda x: x.transpose(0, 1).contiguous().flatten(0, 1).view(x.shape[1], x.shape[0] * 2, 2))
    exported = thinner.export(model, torch.rand(1, 5, 4), path := tmp_path / "model.onnx")
    assert exported.inputs == {"x": [None, None, 4]} and not exported.conditions
    assert all(answers(opened(path), model, torch.rand(rows, 9, 4)) for rows in (1, 3))


@both_formats
def test_inputs_that_the_code_ties_must_agree(tmp_path, suffix):
    class Pair(nn.Module):
        def forward(self, a, b):
            return a.sum(1) + b.sum(1) if a.shape[1] == b.shape[1] else a.sum(1)

    thinner.export(model := Pair(), (torch.rand(1, 4), torch.rand(1, 4)), path := tmp_path / f"model{suffix}")
    assert answers(run := opened(path), model, torch.rand(2, 7), torch.rand(2, 7))
    assert not answers(run, model, torch.rand(2, 7), torch.rand(2, 6))


def test_it_falls_back_to_fewer_free_axes_once(tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(7)).eval(), torch.rand(1, 3, 14, 14)
    written = thinner.export(model, x, path := tmp_path / "model.onnx")
    assert written.inputs == {"input": [None, 3, 14, 14]}
    assert "input.shape[2], input.shape[3]" in written.notes[0]
    assert answers(opened(path), model, torch.rand(5, 3, 14, 14))
    backend, traces, capture = OnnxRuntime(), [], verb.capture
    backend.build(model, Batch((x,)), BuildOptions())
    monkeypatch.setattr(
        verb, "capture", lambda *args, **options: traces.append(1) or capture(*args, **options)
    )
    backend.build(model, Batch((x,)), BuildOptions(mock=True))
    assert len(traces) == 1


@both_formats
def test_a_loop_over_the_batch_fixes_only_the_batch(tmp_path, suffix):
    model = Calls(lambda x: torch.stack([row.cumsum(0) for row in x]))
    exported = thinner.export(model, torch.rand(1, 5), path := tmp_path / f"model{suffix}")
    assert exported.inputs == {"x": [1, None]} and answers(opened(path), model, torch.rand(1, 8))
    assert not answers(opened(path), model, torch.rand(2, 8))


@pytest.mark.slow
def test_padded_windows_are_not_traced_for_minutes(tmp_path):
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    model = swin.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=3).eval()
    exported = thinner.export(model, torch.rand(1, 3, 64, 64), path := tmp_path / "model.pt2")
    assert exported.inputs == {"x": [None, 3, 64, 64]} and "too long to trace" in exported.notes[0]
    assert answers(opened(path), model, torch.rand(3, 3, 64, 64))


@both_formats
def test_any_axis_can_be_freed_or_fixed(tmp_path, suffix):
    model, path = nn.Linear(4, 2), tmp_path / f"model{suffix}"
    exported = thinner.export(model, torch.rand(3, 1, 4), path, free_axes={"input": [-2]}, fixed_axes=[0])
    assert exported.inputs == {"input": [3, None, 4]} and not exported.notes
    assert answers(run := opened(path), model, torch.rand(3, 6, 4))
    assert not answers(run, model, torch.rand(2, 6, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free_axes": [1]}, r"takes only one length for input.shape\[1\]"),
        ({"free_axes": [0], "fixed_axes": {"input": [0]}}, "both free and fixed"),
        ({"fixed_axes": {"inptu": [0]}}, "Closest: 'input'"),
        ({"fixed_axes": [2]}, r"names axis 2, but input is \[2, 4\]"),
        ({"fixed_axes": 0}, "is a list of axes"),
        ({"free_axes": "0"}, "is a list of axes"),
    ],
)
def test_axes_that_cannot_be_had(tmp_path, options, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.export(nn.Linear(4, 2), torch.rand(2, 4), tmp_path / "model.onnx", **options)
