"""Tables of tokens, large models and half precision."""

from functools import partial

import pytest
import torch
from torch import nn

import thinner
from tests.compression.generation.models import generated, llama, t5, whisper
from tests.compression.models import same_state, sentences, transformer
from thinner.calibration import statistics
from thinner.calibration.sample import draw
from thinner.compression.parts import PrunableParts
from thinner.core.outputs import Outputs
from thinner.graph import Graph
from thinner.graph.layers import find_layers


def wordy(name="LlamaForCausalLM", **config):
    """A model that is mostly a table of rank 8."""
    model = transformer(name, vocab_size=2000, pad_token_id=0, tie_word_embeddings=True, **config)
    model.get_input_embeddings().weight.data = torch.randn(2000, 8) @ torch.randn(8, 32) / 30
    return model


@pytest.mark.parametrize(
    "config",
    [
        {"intermediate_size": 32},
        {
            "name": "T5ForConditionalGeneration",
            "d_ff": 32,
            "d_kv": 8,
            "num_decoder_layers": 2,
            "decoder_start_token_id": 1,
        },
    ],
)
def test_all_uses_of_a_tied_table_share_its_shorter_rows(config, tmp_path):
    model, data = wordy(**config), sentences(2)
    result = thinner.compress(model, data, params=0.6)
    assert [part.way for part in result.report.parts].count("table rank") == 1
    assert 0.55 < result.report.after.parameters / result.report.before.parameters <= 0.6
    assert result.report.agreement.damage < 1e-4
    result.save(tmp_path / "small")
    again = thinner.load(tmp_path / "small", wordy(**config))
    assert same_state(again, result.model) and sum(len(p) == 2000 for p in again.parameters()) == 1
    assert torch.equal(generated(again, data, num_beams=2), generated(model, data, num_beams=2))


def test_a_table_whose_module_does_more_than_look_up_is_left_whole():
    class Shifted(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + torch.arange(self.embedding_dim)

    class Squashed(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).tanh()

    capped = partial(nn.Embedding, max_norm=50.0)
    for kind, count in ((nn.Embedding, 2), (Shifted, 1), (Squashed, 1), (capped, 1)):
        model, example = nn.Sequential(kind(100, 32), nn.Linear(32, 8)), torch.ones(2, 3).long()
        assert len(PrunableParts.of(Graph(model, thinner.Batch((example,))))["rank"]) == count


def parts_of(model, data):
    return PrunableParts.of(Graph(model, draw(model, data[:1], 4).example))


def test_a_layer_that_hands_on_its_position_bias_can_go_unless_it_makes_it():
    names = {block.name for block in parts_of(*t5())["blocks"]}
    assert {"encoder.block.1", "decoder.block.1"} <= names and "encoder.block.0" not in names


def test_a_layer_that_only_generate_reads_is_not_replaced():
    names = {layer.name for layer in parts_of(*whisper())["rank"]}
    assert "model.encoder.layers.0.fc1" in names and "model.encoder.conv1" not in names


def test_a_large_model_is_calibrated_in_parts_to_the_same_effect(monkeypatch):
    (model, data), passes = llama(), []
    whole = thinner.compress(model, data, macs=0.7, samples=48).report.agreement.damage
    sums = statistics._LayerSums
    monkeypatch.setattr(statistics, "_ROOM", 160_000)
    monkeypatch.setattr(statistics, "_LayerSums", lambda *args: passes.append(len(args[1])) or sums(*args))
    parted = thinner.compress(model, data, macs=0.7, samples=48).report.agreement.damage
    assert len(passes) == 4 and sum(passes) == 28
    assert parted == pytest.approx(whole, rel=0.3)


def test_a_full_disk_is_foreseen(monkeypatch):
    model, data = llama()
    sample = draw(model, data, 8)
    outputs = Outputs.infer(sample.example.run(model), sample.example)
    monkeypatch.setattr(statistics, "_ROOM", 0)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: type("Usage", (), {"free": 10}))
    with pytest.raises(thinner.ThinnerError, match="Set TMPDIR"):
        statistics.gather(model, find_layers(parts_of(model, data).graph), sample.fitting, outputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_comes_back_as_it_came(dtype):
    model = wordy(intermediate_size=96).to(dtype)
    result = thinner.compress(model, sentences(1), params=0.4, steps=1)
    assert {p.dtype for p in result.model.parameters()} == {dtype} and result.report.agreement.damage < 0.05
