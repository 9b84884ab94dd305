"""Word error rate, for models that transcribe or translate."""

import inspect
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from thinner.calibration.metrics.score import Metric, torchmetrics
from thinner.core.batches import IGNORED, MASK, Batch
from thinner.core.errors import DataError
from thinner.core.nests import walk
from thinner.core.outputs import Outputs, OutputSpec


@dataclass(frozen=True)
class WordErrorRate(Metric):
    """The metric "wer": words substituted, dropped or added, in percent of the words due.

    Case and punctuation do not count. A model that can `generate` does so greedily, and any other returns CTC
    logits. Labels are texts or tokens.

    Args:
        tokenizer: The model's tokenizer or processor. Without one, the score is a token error rate.
        tokens: The most tokens to generate for a sample.

    >>> import thinner
    >>> logits, labels = torch.eye(5)[None, 1:], torch.tensor([[1, 2, 3, 1]])
    >>> thinner.evaluate(nn.Identity(), [(logits, labels)], WordErrorRate()).value
    25.0
    """

    tokenizer: Any = field(default=None, repr=False)
    tokens: int = 200

    higher_is_better = False
    chance, perfect = 100.0, 0.0

    @property
    def name(self) -> str:  # type: ignore[override]
        return "token error rate" if self.tokenizer is None else "wer"

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[str]:
        if hasattr(model, "generate"):
            return list(map(self._text, self._generated(model, batch)))
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            raise DataError("wer needs this decoder to generate, which it cannot. Use metric='perplexity'.")
        return list(map(self._text, _collapsed(model, batch)))

    def targets(self, batch: Batch) -> list[str]:
        labels = batch.labels
        if are_texts(labels):
            if self.tokenizer is None:
                raise DataError(
                    "The labels are text, so wer needs the model's tokenizer or processor. "
                    "Pass metric=thinner.WordErrorRate(tokenizer)."
                )
            return list(map(_plain, labels))
        if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
            raise DataError("wer needs labels that are a list of texts, or a row of tokens for each sample.")
        return [self._text(row[row != IGNORED]) for row in labels]

    def record(self, prediction: str, target: str) -> tuple[int, int]:
        if not (words := len(target.split())):
            return len(prediction.split()), 0
        rate = float(torchmetrics("functional.text").word_error_rate(prediction, target))
        return round(rate * words), words

    def value(self, records: list[tuple[int, int]]) -> float:
        errors, words = map(sum, zip(*records, strict=True))
        if not words:
            raise DataError("The transcripts hold no words or, without any, the original hears none.")
        return 100 * errors / words

    def _generated(self, model: Any, batch: Batch) -> list[Tensor]:
        """Return the new tokens of each sample, up to its end."""
        try:
            rows = batch.answer(model, self.tokens)
        except Exception as error:
            raise batch.rejected(model, error) from error
        config, settings = getattr(model, "config", None), getattr(model, "generation_config", None)
        if not getattr(config, "is_encoder_decoder", True):  # it repeats its prompt
            rows = rows[:, batch.kwargs.get("input_ids", batch.tensors[0]).shape[1] :]
        start, end = (
            torch.as_tensor([] if (ids := getattr(settings, name, None)) is None else ids, device=rows.device)
            for name in ("decoder_start_token_id", "eos_token_id")
        )
        if torch.isin(rows[:, :1], start).all():
            rows = rows[:, 1:]
        return [row[torch.isin(row, end).cumsum(0) == 0] for row in rows]

    def _text(self, tokens: Tensor) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, tokens.tolist()))
        # A CTC tokenizer would merge double letters once more.
        return _plain(self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True, group_tokens=False))


def are_texts(labels: Any) -> bool:
    """Return whether these are the transcripts of a batch."""
    return isinstance(labels, list | tuple) and all(isinstance(label, str) for label in labels)


def _collapsed(model: nn.Module, batch: Batch) -> list[Tensor]:
    """Decode CTC logits greedily: each frame's best token, without padding, repeats and blanks."""
    found = dict(walk(batch.attempt(model)))
    logits = found.get("logits", next(iter(found.values())))
    if logits.ndim != 3:
        raise DataError("wer needs a model that can generate, or that returns logits for each frame.")
    blank = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
    shares = batch.kwargs[MASK].float().mean(1) if MASK in batch.kwargs else torch.ones(len(logits))
    frames = (shares * logits.shape[1]).ceil().long().tolist()
    rows = (row[:count].unique_consecutive() for row, count in zip(logits.argmax(-1), frames, strict=True))
    return [row[row != blank] for row in rows]


def _plain(text: str) -> str:
    """Reduce a text to lower-case words without punctuation. An apostrophe divides no word."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split())
