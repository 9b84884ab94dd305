"""What `compress` promises for every model."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import thinner
from tests.compression.models import (
    Net,
    digits,
    mlp,
    noise,
    same_state,
    sentences,
    trained,
    transformer,
    unlabelled,
)
from thinner.nn import Factorized


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def parameters(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("using", [None, "channels", "rank"])
@pytest.mark.parametrize("share", [0.8, 0.35])
def test_budgets_are_met_closely(share, using):
    model, data = trained(), unlabelled()
    small = thinner.compress(model, data, macs=share, using=using).model
    assert share - 0.02 <= flops(small, data[0]) / flops(model, data[0]) <= share
    assert parameters(small) < parameters(model)
    small = thinner.compress(model, data, params=share, using=using).model
    assert share - 0.02 <= parameters(small) / parameters(model) <= share
    assert using is None or any(isinstance(m, Factorized) for m in small.modules()) == (using == "rank")


def test_accuracy_survives_and_the_report_tells_the_truth():
    model, (_, test) = trained(), digits()
    result = thinner.compress(model, unlabelled(12), macs=0.4, eval_data=test)
    x, y = map(torch.cat, zip(*test, strict=True))
    before, after = (100 * float((m(x).argmax(1) == y).double().mean()) for m in (model, result.model))
    report = result.report
    assert before > 95 and after > before - 2
    assert (report.metric.before.value, report.metric.after.value) == pytest.approx((before, after))
    assert report.after.parameters == parameters(result.model)
    assert 2 * report.after.macs == flops(result.model, x[:1])
    assert report.agreement.samples == 96 and report.agreement.top1 > 95
    assert json.loads(report.to_json()) == report.to_dict()
    assert all(part.after < part.before and part.name in str(report) for part in report.parts)
    assert [group.name for group in report.frozen] == ["head"]


def test_fitting_beats_only_removing():
    model, data = trained(), unlabelled()
    plain, fitted = (
        thinner.compress(model, data, macs=0.5, method="l1-norm", refit=r) for r in (False, True)
    )
    assert fitted.report.agreement.damage < plain.report.agreement.damage / 3
    assert torch.isin(plain.model.blocks[0].conv2.weight, model.blocks[0].conv2.weight).all()


def test_the_caller_is_left_alone():
    model = trained().train()
    model.blocks[1].eval()
    model.stem.requires_grad_(False)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    result = thinner.compress(model, (x for x in unlabelled()), macs=0.5)
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all() and states[2] == random.getstate()
    assert same_state(model, trained()) and all(p.grad is None for p in model.parameters())
    for each in (model, result.model):
        assert each.training and not any(m.training for m in each.blocks[1].modules())
        assert not any(p.requires_grad for p in each.stem.parameters())
        assert all(p.requires_grad for p in each.blocks.parameters())
    assert same_state(result.model, thinner.compress(trained(), unlabelled(), macs=0.5).model)


def test_the_seed_decides():
    a, b, c = (thinner.compress(trained(), unlabelled(), macs=0.5, seed=seed).model for seed in (1, 1, 2))
    assert same_state(a, b) and not same_state(a, c)


@pytest.mark.parametrize("steps", [0, 3])
def test_ignored_modules_do_not_change(steps):
    model = trained()
    small = thinner.compress(model, unlabelled(), macs=0.7, ignore=["blocks.1", "he*"], steps=steps).model
    assert same_state(small.blocks[1], model.blocks[1]) and same_state(small.head, model.head)


def test_a_whole_budget_changes_nothing():
    assert same_state(thinner.compress(trained(), unlabelled(), macs=1).model, trained())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    result = thinner.compress(trained().to(dtype), [x.to(dtype) for x in unlabelled()], macs=0.6)
    assert {p.dtype for p in result.model.parameters()} == {dtype} and result.report.agreement.top1 > 90


def test_inference_mode_around_the_call():
    model = trained()
    with torch.inference_mode():
        result = thinner.compress(model, [x.clone() for x in unlabelled()], macs=0.6)
    assert result.report.agreement.top1 > 90


def test_round_to():
    parts = thinner.compress(trained(), unlabelled(), macs=0.5, round_to=8).report.parts
    assert parts and all(part.after % 8 == 0 for part in parts)


def test_duplicate_units_go_for_free():
    model = mlp(8, 32, 4)
    with torch.no_grad():
        model[0].weight[16:], model[0].bias[16:] = model[0].weight[:16], model[0].bias[:16]
    result = thinner.compress(model, noise(256, 8), params=0.52, using="channels")
    assert result.model[0].out_features == 16 and result.report.agreement.cosine > 0.995


def test_a_planted_rank_is_found():
    model = mlp(40, 40)
    with torch.no_grad():
        model[0].weight.copy_(torch.randn(40, 4) @ torch.randn(4, 40))
    result = thinner.compress(model, noise(128, 40), macs=0.2, method="svd", outputs={"output": "values"})
    assert result.model[0][0].out_features == 4 and result.report.agreement.damage < 1e-6


def test_compressing_again_and_reloading(tmp_path):
    once = thinner.compress(trained(), unlabelled(), macs=0.6).model
    twice = thinner.compress(once, unlabelled(), macs=0.6)
    twice.save(tmp_path / "out")
    x = unlabelled()[0]
    assert torch.equal(thinner.load(tmp_path / "out", Net())(x), twice.model(x))


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_transformers_on_padded_batches(name, tmp_path):
    config = {"intermediate_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model, data = transformer(name, **config), sentences()
    result = thinner.compress(model, data, macs=0.6)
    assert 0.58 <= result.report.after.macs / result.report.before.macs <= 0.6
    result.save(tmp_path / "out")
    loaded = thinner.load(tmp_path / "out", transformer(name, **config))
    assert torch.equal(loaded(**data[0]).logits, result.model(**data[0]).logits)
    if model.can_generate():
        prompt = torch.tensor([[5, 9, 7]])
        cached, plain = (loaded.generate(prompt, max_new_tokens=6, use_cache=on) for on in (True, False))
        assert torch.equal(cached, plain)


@pytest.mark.parametrize("name", ["BertModel", "GPT2Model", "T5EncoderModel"])
def test_transformer_layers_can_be_factorized(name):
    result = thinner.compress(transformer(name), sentences(), macs=0.8, using="rank")
    assert any(isinstance(module, Factorized) for module in result.model.modules())


def test_a_layer_that_a_fused_path_reads_is_not_replaced():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)).eval()
    result = thinner.compress(model, noise(16, 5, 8), macs=0.6)
    assert type(result.model[1].linear1) is nn.Linear and result.model[1].linear1.out_features < 128


def test_time_first_batches_are_kept_whole():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.LSTM(6, 32), nn.Linear(32, 3)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    torch.manual_seed(0)
    result = thinner.compress(Tagger(), noise(9, 4, 6, batches=8), macs=0.6)
    assert result.model.rnn.hidden_size < 32 and "[9, 4, 6]" in result.report.notes[0]
