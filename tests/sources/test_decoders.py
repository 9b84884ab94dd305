import pytest
import torch

import thinner
from tests.sources.tiny import save_transformer, write_photos
from thinner.calibration.decoder_targets import with_generated_targets
from thinner.core.batches import Batch
from thinner.sources.data import open_data
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("end", [0, [0]])
def test_what_follows_an_end_token_of_0_is_padding(tmp_path, monkeypatch, end):
    model = open_model(save_transformer(tmp_path, "translator"), DataOptions()).model
    model.generation_config.eos_token_id = end
    monkeypatch.setattr(model, "generate", lambda **_: torch.tensor([[9, 4, 0, 9, 9], [9, 4, 5, 6, 0]]))
    batch = with_generated_targets(model, Batch((), {"input_ids": torch.ones(2, 3, dtype=torch.long)}))
    assert batch.output_mask.tolist() == [[True, True, False, False], [True] * 4]


def test_a_reader_of_images_is_compressed(tmp_path):
    """As in the published TrOCR, there is no pooler, and only the decoder names its first token."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    encoder = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    decoder = transformers.TrOCRConfig(
        vocab_size=12,
        d_model=16,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=64,
        max_position_embeddings=8,
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.VisionEncoderDecoderModel(config)
    model.encoder.pooler = None
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    loaded = open_model(f"hf:{tmp_path}", DataOptions())
    data = open_data(write_photos(tmp_path / "photos", [(8, 8)] * 8), loaded, "fitting")
    small = thinner.compress(loaded.model, data, params=0.8).model
    assert small.num_parameters() <= 0.8 * loaded.model.num_parameters()
    assert small.generate(torch.ones(1, 3, 8, 8), max_length=4)[0, 0] == 2
