"""Tiny models and files, for the tests of sources and of the command line."""

import io
import json

import numpy as np
import pytest
import torch
from torch import nn

from thinner.sources.data import open_data
from thinner.sources.loaded import LoadedModel
from thinner.sources.options import DataOptions

WORDS = ["[PAD]", "[UNK]", "[EOS]", "good", "bad", "film", "very", "a", "not", "plot", "fine", "dull"]


def cnn(channels=3, classes=3):
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    ).eval()


def loaded_cnn(names=(), channels=3, **options):
    return LoadedModel(cnn(channels), DataOptions.parse(**options), classes=names)


def batches(path, loaded, purpose="inspection"):
    return list(open_data(path, loaded, purpose))


def labels_of(path, loaded, purpose="evaluation"):
    found = [batch.labels for batch in batches(path, loaded, purpose)]
    return None if found[0] is None else torch.cat(found).tolist()


def png(grey, size=8):
    """An image of one grey level, or of the given pixels."""
    pixels = np.broadcast_to(np.asarray(grey, np.uint8), (size, size, 3))
    stream = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(pixels.copy()).save(stream, "PNG")
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_parquet(path, images, labels, metadata=None, group=4):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.table({"image": [{"bytes": image, "path": "x"} for image in images], "label": labels})
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table.replace_schema_metadata(metadata), path, row_group_size=group)
    return path


def save_transformer(folder, kind, **settings):
    """A classifier, a translator or a language model, with a tokenizer of whole words."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]"} if kind != "language model" else {"eos_token": "[EOS]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **settings).save_pretrained(
        folder
    )
    size = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    size |= {"max_position_embeddings": 32, "initializer_range": 0.2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "classifier":
            config = transformers.BertConfig(intermediate_size=64, id2label={0: "NEG", 1: "POS"}, **size)
            model = transformers.BertForSequenceClassification(config)
        elif kind == "translator":
            ends = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 2}
            model = transformers.T5ForConditionalGeneration(
                transformers.T5Config(d_ff=64, d_kv=8, num_decoder_layers=1, **ends, **size)
            )
        else:
            model = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(bos_token_id=2, eos_token_id=2, **size)
            )
    model.save_pretrained(folder)
    return f"hf:{folder}"


def tone(path, seconds=0.5, rate=16000, channels=1, pitch=440):
    """A recording of one note."""
    wave = np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate) / 2
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("soundfile").write(path, np.tile(wave[:, None], channels), rate)
    return path


def save_listener(folder, kind):
    """A model of speech that "spells" by CTC, or that "writes" with a decoder and hears one second."""
    transformers = pytest.importorskip("transformers")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "spells":
            letters = {letter: index for index, letter in enumerate(["<pad>", "<unk>", "|", *"ABDGO"])}
            vocabulary = write(folder / "vocab.json", json.dumps(letters))
            transformers.Wav2Vec2CTCTokenizer(vocabulary).save_pretrained(folder)
            processor = transformers.Wav2Vec2FeatureExtractor()
            sizes = {
                "conv_dim": (8,),
                "conv_stride": (200,),
                "conv_kernel": (200,),
                "vocab_size": len(letters),
            }
            sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            sizes |= {
                "intermediate_size": 64,
                "num_conv_pos_embeddings": 4,
                "num_conv_pos_embedding_groups": 2,
            }
            model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes))
            del model.wav2vec2.masked_spec_embed  # as in the published checkpoints
        else:
            save_transformer(folder, "translator", tokenizer_class="PreTrainedTokenizerFast")
            processor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
            sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 12}
            for side in ("encoder", "decoder"):
                sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
            ends = {"decoder_start_token_id": 1, "bos_token_id": 1, "pad_token_id": 0, "eos_token_id": 2}
            config = transformers.WhisperConfig(
                vocab_size=len(WORDS), begin_suppress_tokens=None, **sizes, **ends
            )
            model = transformers.WhisperForConditionalGeneration(config)
            model.generation_config = transformers.GenerationConfig(suppress_tokens=[0, 1, 2], **ends)
    processor.save_pretrained(folder)
    model.save_pretrained(folder)
    return f"hf:{folder}"


def save_detector(folder):
    """A detector with queries, whose processor keeps each image's proportions."""
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"d_model": 16, "num_queries": 4, "num_labels": 2, "init_std": 0.5}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.DetrForObjectDetection(
            transformers.DetrConfig(backbone_config=backbone, **sizes)
        )
    model.class_labels_classifier.bias.data[0] = 20
    model.save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 32}).save_pretrained(folder)
    return f"hf:{folder}"


def denoiser():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1))


def write_photos(folder, sizes):
    """Noise of each (height, width)."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        pixels = np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)
        pytest.importorskip("PIL.Image").fromarray(pixels).save(folder / f"{number}.png")
    return folder


def state_length(flac, frames):
    """Rewrite the length in a FLAC's header. An encoder that writes to a pipe leaves it at 0."""
    content = flac.read_bytes()
    field = int.from_bytes(content[21:26]) >> 36 << 36 | frames
    return write(flac, content[:21] + field.to_bytes(5) + content[26:])
