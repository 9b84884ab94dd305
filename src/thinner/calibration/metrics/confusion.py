"""The confusion matrix of a classifier, and whether it shows that the labels are in another order."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

_MOST_CLASSES = 4096
"""Past so many labels or answers, no other order of the labels is looked for."""
_CLEAR_GAIN = 0.1
"""Another order of the labels must win at least this share of the predictions, or mend half the errors."""


@dataclass
class Confusion:
    """A sparse confusion matrix: the number of predictions for each (label, answer)."""

    counts: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, labels: Tensor, answers: Tensor) -> None:
        """Count some more predictions."""
        pairs, counts = (labels << 32 | answers).unique(return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            key = divmod(pair, 2**32)
            self.counts[key] = self.counts.get(key, 0) + count

    @property
    def total(self) -> int:
        """The number of predictions."""
        return sum(self.counts.values())

    @property
    def labels(self) -> list[int]:
        """The labels that occur, in order."""
        return sorted({label for label, _ in self.counts})

    @property
    def answers_are_labels(self) -> bool:
        """Whether no answer lies beyond the labels, as the largest entry of an embedding mostly does."""
        return max(answer for _, answer in self.counts) <= max(self.labels)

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

        labels, answers = self.labels, sorted({index for pair in self.counts for index in pair})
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
