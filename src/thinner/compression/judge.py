"""What a finished model loses, where that is the budget: by the labels, or else as estimated."""

from dataclasses import replace
from functools import cached_property
from math import ceil

from torch import Tensor

from thinner.calibration.agreement import Answers
from thinner.calibration.context import ModelContext
from thinner.calibration.drop import CLASSES, points_per_damage
from thinner.calibration.metrics.score import TOP1
from thinner.compression.budget import Budget
from thinner.compression.finish import Candidate
from thinner.core.distributed import broadcast
from thinner.core.errors import DataError
from thinner.core.products import fast_products
from thinner.core.weights import device_of
from thinner.report import Scores
from thinner.report.result import held_out_evaluator, held_out_scores

_RATED_VALUES = 2**22


class Judge:
    """Gives candidates their loss, in points or, for a `max_drop` on `eval_data`, in the metric's units."""

    def __init__(self, context: ModelContext, budget: Budget) -> None:
        sample, original = context.sample.with_reserved, context.original
        self.evaluator, self.is_default = context.evaluator, budget.is_default
        self.answers = Answers(original, sample.held_out, context.outputs)
        self.before = self.evaluator.score(original) if self.evaluator else None
        # Without labels, every changed answer would count as lost.
        self.by_eval_data = self.before is not None and not (self.is_default and self.before.is_agreement)
        self._held_out = None if self.evaluator else held_out_evaluator(original, sample, context.outputs)
        self._sample_size = sum(sample.sizes)

    def check(self, limit: float) -> None:
        """Refuse data that is too little to tell a loss at the limit from none."""
        if self.before and self.by_eval_data:
            if self.is_default and self.before.name == TOP1 and (self.before.samples or 0) < self._fewest:
                raise DataError(
                    f"eval_data has {self.before.samples} samples, too few to tell a loss of one point from "
                    f"none. That takes {self._fewest}. Pass more, or leave out eval_data."
                )
            return
        needed = 2 * ceil(self._fewest / min(limit, CLASSES.fewest / 8))
        if self._sample_size < needed:
            raise DataError(
                f"{self._sample_size:,} samples are too few to tell a loss of {limit:g} in 100 from none. "
                f"That takes {needed:,}. Pass more data, or a budget such as speedup=2."
            )

    def judged(self, candidate: Candidate) -> Candidate:
        """Return a candidate with its loss, and with the figures that this rests on."""
        scores, agreement = self._scores(candidate), candidate.agreement
        if self.is_default or not self.by_eval_data:
            with fast_products(device_of(candidate.model)):
                agreement = broadcast(self.answers.agreements([candidate.served])[0])
        losses = [] if self.by_eval_data or not (agreement and agreement.drop) else [agreement.drop.at_most]
        if scores and (self.by_eval_data or not self.evaluator):
            unit = 1 if self.by_eval_data and not self.is_default else scores.before.point or 1
            losses.append(scores.after.drop_from(scores.before) / unit)
        return replace(candidate, scores=scores, agreement=agreement, lost=max(losses))

    @cached_property
    def rate(self) -> float:
        """About how many points each unit of softened damage loses."""
        some = [self.answers[0]]
        while len(some) < len(self.answers.batches) and _values_in(some) < _RATED_VALUES:
            some.append(self.answers[len(some)])
        rates = (
            points_per_damage(rule, [each[name] for each in some])
            for name, rule in self.answers.rules.items()
        )
        return broadcast(max(*rates, 1e-3))

    @property
    def point(self) -> str:
        """What one point is."""
        if self.before and self.by_eval_data:
            return f"{self.before.point:.3g} of {self.before.name}"
        return next(iter(self.answers.rules.values())).point

    @property
    def _fewest(self) -> int:
        return max(rule.fewest for rule in self.answers.rules.values())

    def _scores(self, candidate: Candidate) -> Scores | None:
        if self.evaluator and self.before:
            after = broadcast(self.evaluator.score(candidate.served))
            return Scores(before=self.before, after=after, on="eval_data")
        return broadcast(held_out_scores(self._held_out, candidate.served))


def _values_in(outputs: list[dict[str, Tensor]]) -> int:
    return sum(tensor.numel() for tensors in outputs for tensor in tensors.values())
