"""The texts on which a language model is calibrated and scored: the user's, and its own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from thinner.calibration.sample import draw_rows
from thinner.compression.language import prompts
from thinner.core.batches import Batch, read_batches
from thinner.core.errors import DataError
from thinner.core.state import without_logged_warnings
from thinner.core.weights import device_of

PROSE, CHAT, EVAL_DATA = "prose", "chat", "eval_data"
_FEWEST_TOKENS, _MOST_TOKENS, _TOKENS_PER_COLUMN = 2048, 16384, 8
_DRAWN = 1024
_HELD_OUT = 0.2
_SHORT, _LONG = 256, 1024
"""Shorter texts are joined, and longer ones divided."""
_OWN_TOKENS, _OWN_TEXTS = 128, 48
"""The length of what the model writes itself, and the most texts that it writes at once."""


@dataclass
class Texts:
    """Rows of token ids. Each text is run alone, without padding."""

    fitting: list[Tensor] = field(default_factory=list)
    held_out: dict[str, list[Tensor]] = field(default_factory=dict)
    """By their kind."""
    used: set[int] = field(default_factory=set)
    """Every token in them, and in the data that they were drawn from."""
    notes: list[str] = field(default_factory=list)
    lacking: int = 0
    """How many more tokens the model should write itself."""

    @classmethod
    def read(
        cls, model: Any, data: Any, eval_data: Any, tokenizer: Any, samples: int | None, seed: int
    ) -> Self:
        """Draw so many `samples` from the user's data or, by default, as many as the model calls for."""
        texts, wanted = cls(), wanted_tokens(model)
        draw = partial(texts._drawn, model, tokenizer, samples or _DRAWN, seed)
        if data is not None:
            drawn = draw(data, math.inf if samples else wanted * (1 + _HELD_OUT))
            count = max(1, round(len(drawn) * _HELD_OUT / (1 + _HELD_OUT)))
            texts.held_out[PROSE], texts.fitting = drawn[:count], drawn[count:]
        if eval_data is not None:
            texts.held_out[EVAL_DATA] = draw(eval_data, wanted)
        if not (samples and texts.fitting):
            texts.lacking = wanted // 2 - sum(map(len, texts.fitting))
        return texts

    def add_own(self, model: Any, tokenizer: Any) -> None:
        """Add a chat model's own answers and, where the data is too short, text that the model writes."""
        if self.lacking > 0:
            known = (model.config.bos_token_id, model.generation_config.eos_token_id, 0)
            start = torch.tensor(next(id for id in known if id is not None)).flatten()[:1]
            count = math.ceil(self.lacking / _OWN_TOKENS)
            held_out = 0 if PROSE in self.held_out else 1 + int(_HELD_OUT * count)
            own = self._written(model, [start % model.config.vocab_size] * (count + held_out), whole=True)
            self.held_out.setdefault(PROSE, own[count:])
            self.fitting += own[:count]
            self.notes.append(f"For lack of data, the model wrote {len(own)} short texts itself.")
        if is_chat(tokenizer):
            own = self._written(model, requests(tokenizer, [*prompts.FITTED, *prompts.HELD_OUT]))
            self.fitting += own[: len(prompts.FITTED)]
            self.held_out[CHAT] = own[len(prompts.FITTED) :]
            self.notes.append(f"It was also calibrated on its own answers to {len(prompts.FITTED)} requests.")

    def _written(self, model: Any, starts: list[Tensor], *, whole: bool = False) -> list[Tensor]:
        options = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 1.0}
        batches = (starts[at : at + _OWN_TEXTS] for at in range(0, len(starts), _OWN_TEXTS))
        own = [text for batch in batches for text in continued(model, batch, _OWN_TOKENS, whole, **options)]
        self.used.update(torch.cat(own).tolist())
        return own

    def _drawn(
        self, model: Any, tokenizer: Any, samples: int, seed: int, data: Any, most: float
    ) -> list[Tensor]:
        longest = min(_LONG, model.config.max_position_embeddings)

        def pieces() -> Iterator[Batch]:
            for row in _rows(model, data, tokenizer):
                self.used.update(row.tolist())
                yield from (Batch((piece[None],)) for piece in row.split(longest))

        rows, texts = (batch.args[0][0] for batch in draw_rows(pieces(), samples, seed)), list[Tensor]()
        for row in rows:
            joins = texts and len(texts[-1]) < _SHORT and len(texts[-1]) + len(row) <= longest
            texts.append(torch.cat([texts.pop(), row]) if joins else row)
            if (most := most - len(row)) <= 0:
                break
        if not (texts := [text for text in texts if len(text) > 1]):
            raise DataError("The data holds no text to predict. Pass more, or data=None for the model's own.")
        if not 0 <= min(self.used) <= max(self.used) < model.config.vocab_size:
            raise DataError(
                f"The data has token ids from {min(self.used)} to {max(self.used):,}, but the model has "
                f"{model.config.vocab_size:,} tokens. Tokenize it with the model's own tokenizer."
            )
        return texts


def is_chat(tokenizer: Any) -> bool:
    """Return whether a tokenizer has a chat template."""
    return bool(getattr(tokenizer, "chat_template", None))


def requests(tokenizer: Any, texts: Sequence[str]) -> list[Tensor]:
    """Return the tokens of each text as a user's turn, with the start of the answer."""
    turns = [[{"role": "user", "content": text}] for text in texts]
    written = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return [torch.tensor(ids) for ids in tokenizer(written, add_special_tokens=False)["input_ids"]]


@without_logged_warnings()
def continued(
    model: Any, starts: list[Tensor], count: int, whole: bool = False, **options: Any
) -> list[Tensor]:
    """Return each start with up to so many more tokens or, if the texts are to be `whole`, with that many."""
    positions = model.config.max_position_embeddings
    starts = [start[-(positions // 2) :] for start in starts]
    ids, mask = (
        nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(device_of(model))
        for rows in (starts, list(map(torch.ones_like, starts)))
    )
    count = min(count, positions - ids.shape[1])
    lengths = {"max_new_tokens": count, "min_new_tokens": count if whole else 1}
    written = model.generate(ids, attention_mask=mask, num_beams=1, use_cache=True, **lengths, **options)
    ends, texts = model.generation_config.eos_token_id, []
    for start, new in zip(starts, written[:, ids.shape[1] :].cpu(), strict=True):
        is_end = torch.isin(new, torch.tensor(-1 if ends is None else ends))
        texts.append(torch.cat([start, new[is_end.cumsum(0) <= is_end.int()]]))
    return texts


def wanted_tokens(model: Any) -> int:
    """Return how many tokens pin down the widest layer's covariance, within a limit on the job's time."""
    widest = max(max(p.shape) for p in model.parameters() if len(p) != model.config.vocab_size)
    return min(max(_TOKENS_PER_COLUMN * widest, _FEWEST_TOKENS), _MOST_TOKENS)


def _rows(model: nn.Module, data: Any, tokenizer: Any) -> Iterator[Tensor]:
    """Yield the tokens of each text, from strings or from batches, without padding."""
    if isinstance(data, str) or (isinstance(data, Sequence) and data and isinstance(data[0], str)):
        if tokenizer is None:
            raise DataError("The data is text, and the model has no tokenizer. Pass one as tokenizer=.")
        texts: Iterable[str] = [data] if isinstance(data, str) else data
        return filter(len, (torch.tensor(tokenizer(text, verbose=False)["input_ids"]) for text in texts))
    return filter(len, chain.from_iterable(map(_unpadded, read_batches(model, data))))


def _unpadded(batch: Batch) -> Iterator[Tensor]:
    ids = batch.kwargs.get("input_ids", next(iter(batch.args), None))
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
        raise DataError(
            f"A batch holds {batch.shapes}, and no input_ids of the shape (texts, tokens). Pass what the "
            "tokenizer returns, or a list of strings."
        )
    masks = torch.ones_like(ids, dtype=torch.bool) if batch.mask is None else batch.mask
    return (row[mask].long().cpu() for row, mask in zip(ids, masks, strict=True))
