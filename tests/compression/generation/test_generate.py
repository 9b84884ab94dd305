"""Generation after compression, own targets, and workloads."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import thinner
from tests.compression.generation.models import generated, gpt2, llama, t5, whisper
from thinner.backends.pytorch import Eager
from thinner.calibration.sample import draw


@pytest.mark.parametrize("make", [llama, gpt2, t5, whisper])
def test_generate_agrees_with_and_without_its_cache_after_every_kind_of_edit(make):
    model, data = make()
    small = thinner.compress(model, data, macs=0.85, using="blocks").model
    result = thinner.compress(small, data, macs=0.6, using=["channels", "rank"], samples=32, steps=2)
    for beams in (1, 2):
        cached, plain = (generated(result.model, data, num_beams=beams, use_cache=on) for on in (True, False))
        assert torch.equal(cached, plain)


def test_an_encoder_decoder_is_calibrated_on_its_own_answers():
    model, data = t5()
    example = draw(model, data, 16).example
    source = {key: example.kwargs[key] for key in ("input_ids", "attention_mask")}
    tokens = example.kwargs["decoder_input_ids"]
    assert tokens.shape[1] > 1 and torch.equal(
        tokens, model.generate(**source, max_new_tokens=64)[:, : tokens.shape[1]]
    )


def test_a_text_longer_than_the_positions_is_named():
    with pytest.raises(thinner.ThinnerError, match="1,030 tokens, but the model takes at most 1,024"):
        thinner.compress(gpt2()[0], [{"input_ids": torch.ones(1, 1030).long()}], macs=0.8)


def flops_of(workload, model, example):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        workload(model, example)
    return 1e-9 * counter.get_total_flops()


@pytest.mark.slow
def test_a_budget_is_about_the_workload(clock, monkeypatch):
    monkeypatch.setattr(
        Eager, "_time", lambda self, model, example, _: flops_of(self.workload, model, example)
    )
    (model, data), workload = t5(), thinner.Generate(12)
    source = {key: value[:1, :2] for key, value in data[0].items()}
    result = thinner.compress(model, data, speedup=1.4, workload=workload, example=source, samples=32)
    before, after = (flops_of(workload, each, result.example) for each in (model, result.model))
    assert 1.4 <= before / after < 1.6
    latency = result.report.after.latency
    assert latency.first_token_ms == pytest.approx(
        1000 * flops_of(thinner.Generate(1), result.model, result.example)
    )
    assert latency.tokens_per_second > result.report.before.latency.tokens_per_second
    assert "tokens a second" in str(result.report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "generat"}, "Closest: 'generate'"),
        ({"workload": lambda model, example: 1 / 0}, "fails on the original"),
        ({"workload": lambda model, example: None}, "did not call the model"),
        ({"workload": "generate", "runtime": "onnxruntime"}, "eager PyTorch"),
    ],
)
def test_a_bad_workload_fails_before_calibration(options, message, monkeypatch):
    monkeypatch.setattr(
        "thinner.transforms.calibrator.gather", lambda *a, **k: pytest.fail("calibration began")
    )
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.compress(*llama(), speedup=1.5, **options)


def test_a_student_learns_from_an_encoder_decoders_own_answers():
    model, data = t5()
    assert thinner.distill(model, model, data, steps=1, samples=4).report.agreement.damage < 1
