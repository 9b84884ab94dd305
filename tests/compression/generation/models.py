"""Tiny decoders and encoder-decoders."""

import torch

from tests.compression.models import noise, sentences, transformer

_SEQ2SEQ = {"decoder_start_token_id": 1, "pad_token_id": 0, "eos_token_id": 2}


def llama():
    sizes = {"num_hidden_layers": 4, "num_key_value_heads": 2, "intermediate_size": 96}
    return transformer("LlamaForCausalLM", **sizes, pad_token_id=0, tie_word_embeddings=True), sentences()


def gpt2():
    return transformer(
        "GPT2LMHeadModel", num_hidden_layers=3, pad_token_id=0, bos_token_id=1, eos_token_id=2
    ), sentences()


def bert():
    return transformer(
        "BertForSequenceClassification", num_hidden_layers=3, intermediate_size=96
    ), sentences()


def t5():
    return transformer(
        "T5ForConditionalGeneration", d_ff=96, d_kv=8, num_decoder_layers=2, **_SEQ2SEQ
    ), sentences()


def whisper():
    sizes = {"encoder_ffn_dim": 96, "decoder_ffn_dim": 64, "decoder_layers": 3, "decoder_attention_heads": 4}
    sizes |= {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16, "bos_token_id": 1}
    model = transformer("WhisperForConditionalGeneration", **sizes, **_SEQ2SEQ, begin_suppress_tokens=None)
    return model, [{"input_features": features} for features in noise(8, 8, 20)]


def prompts(model, data):
    """Three rows, padded on the side that the model generates from."""
    flip = not model.config.is_encoder_decoder
    return {key: value[:3].flip(1) if flip else value[:3] for key, value in data[0].items()}


def generated(model, data, **options):
    with torch.no_grad():
        return model.generate(**prompts(model, data), max_new_tokens=5, **options)
