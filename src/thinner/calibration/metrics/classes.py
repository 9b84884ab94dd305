"""Top-1, perplexity and the confusion matrix, for a model that chooses among classes or tokens."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.calibration.metrics.score import PERPLEXITY, TOP1, Score
from thinner.core.batches import IGNORED, Batch
from thinner.core.errors import DataError
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.uncertainty import ratio_error
from thinner.core.weights import check_finite_output

_MOST_CLASSES = 4096
"""Past so many labels or answers, no other order of the labels is looked for."""
_CLEAR_GAIN = 0.1
"""Another order of the labels must win at least this share of the predictions, or mend half the errors."""


def is_meaningful(score: Score, outputs: Outputs) -> bool:
    """Return whether the labels are what the model predicts. The classes of an embedding are not."""
    if score.name == TOP1:
        return bool(outputs.logits) or score.value > 30
    return score.name != "r2" or not score.is_at_chance


def score_classes(
    model: nn.Module,
    batches: Iterable[Batch],
    name: str | None,
    outputs: Outputs | OutputSpec,
    original: nn.Module | None = None,
) -> Score:
    """Take top-1 or perplexity, by name or as the labels call for. An `original` supplies the labels."""
    sums, counts, confusion, classes = [], [], Confusion(), 0
    for batch in batches:
        output = batch.attempt(model)
        outputs = outputs if isinstance(outputs, Outputs) else Outputs.infer(output, batch, outputs)
        logits = _class_scores(output, outputs)
        if original is not None:
            theirs = logits if original is model else _class_scores(batch.attempt(original), outputs)
            logits, labels = _paired(logits, theirs.argmax(1 if theirs.ndim > 3 else -1))
            labels, suggested = labels.masked_fill(_padding(batch, labels), IGNORED), TOP1
        else:
            logits, labels, suggested = _aligned(logits, batch, name)
        name, classes = name or suggested, logits.shape[-1]
        flat, counted = logits.flatten(0, -2).float(), labels != IGNORED
        if name == TOP1:
            answers = flat.argmax(-1).view_as(labels)
            confusion.add(labels[counted], answers[counted])
            each = (answers == labels).double() * 100
        else:
            each = F.cross_entropy(flat, labels.flatten(), reduction="none", ignore_index=IGNORED).double()
        sums += (each.view_as(labels) * counted).reshape(len(labels), -1).sum(1).tolist()
        counts += counted.reshape(len(labels), -1).sum(1).tolist()
    if not sum(counts):
        raise DataError(f"Every label is {IGNORED} or padding, so there is nothing to score.")
    parts, sizes = np.array(sums), np.array(counts)
    mean, error = parts.sum() / sizes.sum(), ratio_error(parts, sizes)
    rests = (parts.sum() - parts) / (sizes.sum() - sizes) if np.count_nonzero(sizes) > 1 else np.empty(0)
    if name == PERPLEXITY:
        mean, rests = math.exp(min(mean, 700)), np.exp(rests.clip(max=700))
        error = error and error * mean
    return Score(
        name=name or TOP1,
        value=mean,
        standard_error=error,
        higher_is_better=name == TOP1,
        samples=len(sums),
        chance=100 * confusion.chance if name == TOP1 else classes,
        perfect=100 if name == TOP1 else 1,
        replicates=rests.tolist(),
        confusion=confusion.counts,
    )


def _class_scores(output: Any, outputs: Outputs) -> Tensor:
    found = outputs.counted(output)
    names = [outputs.logits] if outputs.logits else [name for name in found if not name.startswith("aux")]
    if len(names) != 1:
        raise DataError(
            f"It is unclear which output holds class scores, if any: {', '.join(found)}. "
            "Name it in outputs, choose another metric (r2, map, miou, psnr, wer, cosine), or pass your own."
        )
    return found[names[0]]


def _padding(batch: Batch, labels: Tensor) -> Tensor:
    mask = batch.output_mask
    return ~mask if mask is not None and mask.shape == labels.shape else torch.zeros_like(labels).bool()


def _aligned(logits: Tensor, batch: Batch, name: str | None) -> tuple[Tensor, Tensor, str]:
    """Return logits with classes last, a label for each row of them, and the metric that suits the labels."""
    tokens = batch.kwargs.get("input_ids", batch.tensors[0])
    logits, labels = _paired(logits, tokens if batch.labels is None and name == PERPLEXITY else batch.labels)
    if labels.ndim == 2 and "labels" in batch.kwargs:  # they feed a decoder, which shifts them itself
        return logits, labels, PERPLEXITY
    padding = _padding(batch, labels)
    labels = labels.masked_fill(padding, IGNORED)
    if labels.ndim == 2 and tokens.shape == labels.shape and not tokens.is_floating_point():
        counted = labels != IGNORED
        if (tokens == labels)[counted].all():  # each token predicts the next
            return logits[:, :-1], labels[:, 1:].masked_fill(padding[:, :-1], IGNORED), PERPLEXITY
        if (tokens[:, 1:] == labels[:, :-1])[counted[:, :-1]].all():
            return logits, labels, PERPLEXITY
    return logits, labels, TOP1


def _paired(logits: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
    are_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
    if logits.ndim < 2 or logits[0].numel() == 1 or not are_classes:
        raise DataError(
            "Top-1 and perplexity need class scores and integer labels. Pass batches of (inputs, labels), "
            "metric='perplexity' for a language model without labels, another metric (r2, spearman, map, "
            "miou, psnr, wer), or your own metric(model, data)."
        )
    check_finite_output(logits.clamp(min=0))
    labels = labels.long().squeeze(-1) if labels.shape == (*logits.shape[:-1], 1) else labels.long()
    if logits.ndim > 3 or labels.shape != logits.shape[:-1]:
        logits = logits.movedim(1, -1)  # a dense map
    if labels.shape != logits.shape[:-1]:
        raise DataError(
            f"Labels of shape {list(labels.shape)} do not match the model's scores. Pass one class index for "
            "each prediction, or your own metric(model, data)."
        )
    classes = logits.shape[-1]
    if (wrong := labels[(labels != IGNORED) & ((labels < 0) | (labels >= classes))]).numel():
        raise DataError(f"Label {int(wrong[0])} is not one of the model's classes, 0 to {classes - 1}.")
    return logits, labels


@dataclass
class Confusion:
    """A sparse confusion matrix: the number of predictions for each (label, answer)."""

    counts: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, labels: Tensor, answers: Tensor) -> None:
        pairs, counts = (labels << 32 | answers).unique(return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            key = divmod(pair, 2**32)
            self.counts[key] = self.counts.get(key, 0) + count

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def answers_are_labels(self) -> bool:
        """Whether no answer lies beyond the labels, as the largest entry of an embedding mostly does."""
        return max(answer for _, answer in self.counts) <= max(label for label, _ in self.counts)

    @property
    def chance(self) -> float:
        """The share of hits if the same answers were dealt to the labels at random."""
        labels, answers = Counter[int](), Counter[int]()
        for (label, answer), count in self.counts.items():
            labels[label] += count
            answers[answer] += count
        return sum(count * answers[label] for label, count in labels.items()) / self.total**2

    def share(self, order: dict[int, int]) -> float:
        """Return the share of hits if the labels in `order` stood for the classes that it gives."""
        hits = (n for (label, answer), n in self.counts.items() if order.get(label, label) == answer)
        return sum(hits) / self.total

    def better_order(self) -> dict[int, int]:
        """Map each misplaced label to the class that it seems to mean, if they plainly are out of order.

        A label is reassigned only if most of its samples get one and the same other answer, by a margin
        that chance does not explain.
        """
        from scipy.optimize import linear_sum_assignment

        labels = sorted({label for label, _ in self.counts})
        answers = sorted({index for pair in self.counts for index in pair})
        if len(answers) > _MOST_CLASSES:
            return {}
        table = np.zeros((len(labels), len(answers)))
        rows, columns = np.array(list(self.counts)).T
        table[np.searchsorted(labels, rows), np.searchsorted(answers, columns)] = list(self.counts.values())
        own = table[np.arange(len(labels)), np.searchsorted(answers, labels)]
        best = linear_sum_assignment(table, maximize=True)[1]
        theirs = table[np.arange(len(labels)), best]
        moved = (2 * theirs > table.sum(1)) & (theirs - own > 2 * np.sqrt(theirs + own))
        gain = (theirs - own).sum()
        if moved.sum() < 2 or gain < min(_CLEAR_GAIN * self.total, (self.total - own.sum()) / 2):
            return {}
        return {label: answers[to] for label, to in zip(labels, best, strict=True) if label != answers[to]}
