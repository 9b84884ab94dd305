"""Tiny language models of each family with random weights, and tokenizers that are trained on the spot."""

import json
from functools import cache

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXT = (
    "The harbour wakes at six. Boats come in, gulls follow them, and the market opens at 7:30.\n"
    "def total(prices):\n    return sum(prices) * 1.19\n"
    "She didn't know why the café was closed, so she walked home along the river in 2024.\n"
)
HARD = (
    "Hello,  world!\tTabs\n\n\n  and   spaces ",
    "naïve façade, Ελληνικά, 日本語のテキスト, 🙂👍🏽",
    "x=1234567.89; I'LL do it, they've said",
    "a\r\nb\x01c",
)
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TOKENS = 448
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")


@cache
def tokenizer_of(style="gpt-2", chat=False):
    """The styles "gpt-2" and "qwen2" merge bytes, and "pieces" merges characters, as SentencePiece does."""
    pre, specials = tokenizers.pre_tokenizers, ["<|end|>", "<|turn|>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=style == "pieces"))
    alphabet, decoders = pre.ByteLevel.alphabet(), tokenizers.decoders
    backend.pre_tokenizer, backend.decoder = pre.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if style == "qwen2":
        split = pre.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        backend.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    if style == "pieces":
        backend.pre_tokenizer, alphabet = pre.Metaspace(prepend_scheme="first"), []
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    options = {"special_tokens": specials, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=TOKENS - 8, **options))
    if style == "pieces":  # the bytes are ordinary tokens, and a text is not split into words
        described = json.loads(backend.to_str())
        described["added_tokens"], described["pre_tokenizer"]["split"] = described["added_tokens"][:2], False
        backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    made.chat_template = TEMPLATE if chat else None
    return made


def tiny(family="llama", width=64, layers=2, **settings):
    """The norms and biases are random too, so that a mistake with them shows."""
    common = {"vocab_size": TOKENS, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.08}
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 2 * width, "num_key_value_heads": 2, "head_dim": width // 4}
    options = common | sizes | {"max_position_embeddings": 128} | settings
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    for values in model.parameters():
        if values.ndim == 1:
            values.data += 0.3 * torch.randn_like(values) * (values.abs() + 0.2)
    return model.eval()


def windows(count=24, seed=0):
    return list(torch.randint(TOKENS, (count // 4, 4, 64), generator=torch.Generator().manual_seed(seed)))


@torch.no_grad()
def divergence(model, other):
    """On fresh text, by the models' own `forward`."""
    ids = windows(8, seed=1)[0]
    before, after = (each(ids).logits.float().log_softmax(-1) for each in (model, other))
    return float((before.exp() * (before - after)).sum(-1).mean())
