"""How closely a packed model follows its original on held-out texts, and what both answer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinner.calibration.agreement import Agreement
from thinner.compression.language import prompts
from thinner.compression.language.decoder import Decoder
from thinner.compression.language.texts import continued, is_chat, requests
from thinner.core.uncertainty import ratio_error, wilson
from thinner.nn.packed import PackedLinear
from thinner.quantization.blocks import rounded_inputs
from thinner.report.findings import Answer, TextScores

_AT_ONCE = 128
_SHOWN, _SHOWN_TOKENS, _PROMPT_TOKENS = 3, 40, 12


class Passage(NamedTuple):
    """A text, the inputs of the head in either network, and the first of its tokens that is predicted."""

    ids: Tensor
    exact: Tensor
    rounded: Tensor
    start: int = 1


def scores_on(kind: str, passages: Sequence[Passage], decoder: Decoder, head: PackedLinear) -> TextScores:
    """Compare the two networks' predictions. Tokens that were cut from the vocabulary count for neither."""
    sums = np.array([torch.cat([*_by_token(p, decoder, head)]).sum(0).tolist() for p in passages])
    tokens, divergence, same, before, after = sums.sum(0)
    low, high = wilson(same / tokens, ratio_error(sums[:, 2], sums[:, 0]), tokens)
    return TextScores(
        kind=kind,
        texts=len(passages),
        tokens=int(tokens),
        divergence=divergence / tokens,
        same_top=100 * same / tokens,
        interval=(100 * low, 100 * high),
        perplexity=(np.exp(before / tokens), np.exp(after / tokens)),
    )


def agreement_of(scores: TextScores) -> Agreement:
    """Restate the scores on one kind of text in the terms of every report."""
    return Agreement(
        damage=scores.divergence,
        top1=scores.same_top,
        interval=scores.interval,
        kept=scores.same_top / 100,
        samples=scores.texts,
    )


def _by_token(passage: Passage, decoder: Decoder, head: PackedLinear) -> Iterator[Tensor]:
    """Yield for each prediction a one, the divergence, whether the top token is the same, and both losses."""
    ids, exact, rounded, start = passage
    parts = ids[start:], exact[start - 1 : -1], rounded[start - 1 : -1]
    for labels, theirs, ours in zip(*(part.split(_AT_ONCE) for part in parts), strict=True):
        before = decoder.logits(theirs).cpu()
        after = head(rounded_inputs(ours.cpu(), head.format.input_block)).log_softmax(1)
        before = before.masked_fill_(after.isneginf(), -torch.inf).log_softmax(1)
        losses = (-each.gather(1, labels[:, None])[:, 0] for each in (before, after))
        divergence = (before - after).nan_to_num_(0).mul_(before.exp()).sum(1)
        yield torch.stack(
            [torch.ones(len(labels)), divergence, before.argmax(1) == after.argmax(1), *losses], 1
        )


class Examples:
    """A few prompts, and the original's greedy answers: to requests, or else to the starts of texts."""

    def __init__(self, original: Any, tokenizer: Any, texts: Sequence[Tensor]) -> None:
        self.tokenizer = tokenizer
        if is_chat(tokenizer):
            self.prompts = list(prompts.HELD_OUT[:_SHOWN])
            self.starts = requests(tokenizer, self.prompts)
        else:
            self.starts = [text[:_PROMPT_TOKENS] for text in texts[:_SHOWN] if tokenizer is not None]
            self.prompts = [tokenizer.decode(start, skip_special_tokens=True) for start in self.starts]
        self.before = self._answers(original)

    def beside(self, model: Any) -> list[Answer]:
        """Return the original's answers beside another model's."""
        rows = zip(self.prompts, self.before, self._answers(model), strict=True)
        return [Answer(prompt=prompt, before=before, after=after) for prompt, before, after in rows]

    def _answers(self, model: Any) -> list[str]:
        texts = continued(model, self.starts, _SHOWN_TOKENS, do_sample=False) if self.starts else []
        pairs = zip(texts, self.starts, strict=True)
        return [self.tokenizer.decode(text[len(start) :], skip_special_tokens=True) for text, start in pairs]
