"""A tokenizer of transformers as the fields of a GGUF file, whole or with only some of its tokens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from thinner.core.errors import ThinnerError, require

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPLITS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,
    ): "tekken",
}
"""llama.cpp's name for each way to split a text before the merges."""
_HARMLESS = ("NFC", "Prepend", "Replace")
"""Normalizers that leave composed text as it is, or only spell its spaces as SentencePiece does."""
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}


class Vocabulary:
    """A byte-pair encoding, over bytes as GPT-2's is, or over characters as SentencePiece's is."""

    def __init__(self, tokenizer: Any, rows: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            _refuse(f"a {type(tokenizer).__name__} has no tokenizer.json")
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        model, self.tokenizer = described["model"], tokenizer
        if model["type"] != "BPE":
            _refuse(f"it is a {model['type']} model, and not byte-pair encoding")
        self.added = {token["id"]: token for token in described["added_tokens"]}
        self.ids: dict[str, int] = model["vocab"] | {t["content"]: id for id, t in self.added.items()}
        if max(self.ids.values()) >= rows:
            raise ThinnerError(
                f"The tokenizer has {max(self.ids.values()) + 1:,} tokens, and the model only {rows:,}. "
                "Pass the model's own tokenizer."
            )
        self.texts = {id: text for text, id in self.ids.items()}
        self.rows, self.merges = rows, [tuple(pair) for pair in model["merges"]]
        normalizers = _steps(described["normalizer"], "normalizers")
        splitters = _steps(described["pre_tokenizer"], "pretokenizers")
        if others := [step["type"] for step in normalizers if step["type"] not in _HARMLESS]:
            _refuse(f"it normalizes text by {others[0]}")
        self.split = None if model["byte_fallback"] else _split_name(splitters)
        self.adds_space = any(
            step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always")
            for step in (*normalizers, *splitters)
        )

    def needed_for(self, used: Iterable[int]) -> list[int]:
        """Return the tokens with which these are still made as before, and any other text can be spelled."""
        parts = defaultdict[str, list[str]](list)
        for pair in self.merges:
            parts["".join(pair)] += pair
        single = (
            text for text in self.ids if text in _BYTES or (len(text) == 1 and self.split) or text == "▁"
        )
        waiting = [*single, *(self.texts[id] for id in (*used, *self.added) if id in self.texts)]
        kept = set[str]()
        while waiting:
            if (text := waiting.pop()) not in kept:
                kept.add(text)
                waiting += parts[text]
        return sorted({*used, *(self.ids[text] for text in kept)})

    def add_to(self, writer: Any, kept: Sequence[int] | None = None) -> None:
        """Give a GGUF writer the tokenizer's fields. Rows that have no token get a name that no text has."""
        tokenizer, kept = self.tokenizer, range(self.rows) if kept is None else kept
        texts = [self.texts.get(id, f"[PAD{id}]") for id in kept]
        writer.add_tokenizer_model("gpt2" if self.split else "llama")
        writer.add_tokenizer_pre(self.split or "default")
        writer.add_token_list(texts)
        kinds = require("gguf", "gguf").TokenType
        writer.add_token_types([self._kind(id, kinds) for id in kept])
        known = set(texts)
        merges = [pair for pair in self.merges if known.issuperset((*pair, "".join(pair)))]
        if self.split:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:  # there, the pair that makes the token with the highest score is merged first
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
            writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in texts])
            writer.add_add_space_prefix(self.adds_space)
        for name in ("bos", "eos", "unk", "pad"):
            if (id := getattr(tokenizer, f"{name}_token_id")) is not None:
                getattr(writer, f"add_{name}_token_id")(kept.index(id))
        framed = tokenizer("a")["input_ids"]
        writer.add_add_bos_token(framed[0] == tokenizer.bos_token_id)
        writer.add_add_eos_token(framed[-1] == tokenizer.eos_token_id)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.get_chat_template())

    def _kind(self, id: int, kinds: Any) -> int:
        if id in self.added:
            return kinds.CONTROL if self.added[id]["special"] else kinds.USER_DEFINED
        if id not in self.texts:
            return kinds.UNUSED
        return kinds.BYTE if not self.split and self.texts[id] in _BYTES else kinds.NORMAL


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [each for inner in step[key] for each in _steps(inner, key)] if key in step else [step]


def _split_name(steps: list[dict[str, Any]]) -> str:
    rules = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            rules += ["words"] * step["use_regex"]
        elif step["type"] == "Digits" and step["individual_digits"]:
            rules.append("digits")
        else:
            rules.append(step.get("pattern", {}).get("Regex"))
    if tuple(rules) not in _SPLITS or steps[-1]["type"] != "ByteLevel":
        _refuse("it splits text by a rule of its own")
    return _SPLITS[tuple(rules)]


def _refuse(reason: str) -> NoReturn:
    raise ThinnerError(
        f"llama.cpp would not give this tokenizer's tokens, since {reason}. It takes the tokenizers of "
        "Llama, Mistral, Qwen, SmolLM and GPT-2. For another, use runtime='compressed-tensors'."
    )
