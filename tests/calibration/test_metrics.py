import math

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import sentences, transformer


def test_top1_and_its_standard_error():
    logits, labels = torch.eye(4).repeat(25, 1), torch.tensor([0, 1, 2, 0] * 25)
    score = thinner.evaluate(nn.Identity(), list(zip(logits.split(7), labels.split(7), strict=True)))
    assert (score.name, score.value, score.samples) == ("top-1", 75, 100)
    assert score.standard_error == pytest.approx(100 * math.sqrt(0.75 * 0.25 / 99))


def test_perplexity_is_the_models_own_loss_without_padding():
    model, (batch,) = transformer("GPT2LMHeadModel", bos_token_id=1, eos_token_id=2), sentences(1)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = math.exp(model(**batch, labels=labels).loss.item())
    assert thinner.evaluate(model, [batch], "perplexity").value == pytest.approx(expected, rel=1e-5)
    assert thinner.evaluate(model, [batch | {"labels": labels}]).value == pytest.approx(expected, rel=1e-5)


def test_measure_counts_what_the_flop_counter_misses():
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.attention = nn.LSTM(4, 8), nn.MultiheadAttention(8, 2)

        def forward(self, x):
            x = self.rnn(x)[0]
            return self.attention(x, x, x, need_weights=False)[0]

    model, threads = Attend(), torch.get_num_threads()
    measured = thinner.measure(model, torch.ones(5, 1, 4), threads=1)
    assert measured.macs == 5 * 4 * 8 * (4 + 8) + 5 * 4 * 8 * 8 + 2 * 5 * 5 * 8
    assert measured.bytes == 4 * measured.parameters == 4 * sum(p.numel() for p in model.parameters())
    assert measured.latency.threads == 1 and torch.get_num_threads() == threads and model.training
