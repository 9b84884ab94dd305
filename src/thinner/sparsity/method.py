"""The base classes of sparsity methods. A method's fields are its options; its state is in the masks."""

from collections.abc import Callable
from dataclasses import dataclass
from math import cos, pi
from typing import ClassVar, Literal, TypeAlias

from pydantic import Field
from torch import nn

from thinner.core.errors import DataError, ThinnerError
from thinner.core.state import clone
from thinner.pruning.evidence import PASS_DATA, PASS_LOSS
from thinner.registry import id_of
from thinner.sparsity.goal import Distribution, Goal, Score
from thinner.sparsity.masks import Masks
from thinner.training import Terms
from thinner.training.options import Options
from thinner.transforms.zeros.weights import Counts, Scores

Curve: TypeAlias = Literal["cubic", "cosine", "linear", "constant"]

_CURVES: dict[Curve, Callable[[float], float]] = {
    "cubic": lambda t: (1 - t) ** 3,
    "cosine": lambda t: (1 + cos(pi * t)) / 2,
    "linear": lambda t: 1 - t,
    "constant": lambda t: 1.0,
}


@dataclass(frozen=True)
class MaskSchedule:
    """Masks are updated at the step `start`, at intervals of `every`, and for the last time at `end`."""

    start: int
    end: int
    every: int
    curve: Curve

    def latest(self, step: int) -> int:
        """Return the step of the last update that is due by now, or -1."""
        if step >= self.end:
            return self.end
        return step - (step - self.start) % self.every if step >= self.start else -1

    def left(self, step: int) -> float:
        """Return a share that falls along the curve, from 1 at the start to 0 at the end."""
        if step >= self.end:
            return 0.0
        if step <= self.start:
            return 1.0
        return _CURVES[self.curve]((step - self.start) / (self.end - self.start))


class SparsityMethod(Options):
    """A way to choose the zeros. In training, the defaults below hold the masks as they are."""

    distribution: Distribution = "erk"
    """How the layers share the weights that stay."""

    def check_steps(self, steps: int) -> None:
        """Refuse a run of the wrong length."""

    def check(self, goal: Goal) -> None:
        """Refuse a goal, or evidence, that the method cannot work with."""
        score, evidence = getattr(self, "score", None), goal.evidence
        if not evidence.has_data and (self.distribution == "damage" or score in ("snip", "obd", "obs")):
            raise DataError(f"With these options, {id_of(self)} needs data. {PASS_DATA}")
        if score == "snip" and not (evidence.has_labels or evidence.loss):
            raise DataError(f"score='snip' needs a loss. {PASS_LOSS}")

    def begin(self, masks: Masks, goal: Goal) -> None:
        """Make the first masks, by default as after any update."""
        self.after_update(masks, goal)

    def penalty(self, masks: Masks) -> Terms:
        """Return the terms to add to the loss."""
        return {}

    def before_update(self, masks: Masks, goal: Goal) -> None:
        """Act on the dense gradients, before the optimizer steps."""
        masks.mask_gradients()

    def after_update(self, masks: Masks, goal: Goal) -> None:
        """Act when the optimizer has stepped."""
        masks.mask_weights()


class OneShot(SparsityMethod):
    """A method that prunes without training. Any training that follows keeps its zeros."""

    def apply(self, goal: Goal) -> tuple[nn.Module, Counts]:
        """Return a sparse copy of the goal's model, and the number of weights that each layer keeps."""
        raise NotImplementedError

    def begin(self, masks: Masks, goal: Goal) -> None:
        sparse, counts = self.apply(goal)
        masks.run.model.load_state_dict(sparse.state_dict())
        masks.select(goal.scores("magnitude"), counts)


class ScheduledMethod(SparsityMethod):
    """A method that changes the masks on a schedule as the model trains."""

    score: Score = "magnitude"
    start: int | None = Field(default=None, ge=0)
    """The step of the first update of the masks."""
    end: int | None = Field(default=None, ge=0)
    """The step of the last update."""
    every: int | None = Field(default=None, ge=1)
    """The steps from one update to the next."""
    curve: Curve = "cubic"

    span: ClassVar[tuple[float, float]] = (0.0, 0.6)
    """The default start and end, as shares of the run."""
    updates: ClassVar[int] = 24
    """The default number of updates."""

    def prepare(self, goal: Goal) -> tuple[nn.Module, SparsityMethod]:
        """Return the model to train, and the method to train it under."""
        return clone(goal.evidence.model), self

    def check_steps(self, steps: int) -> None:
        if not steps:
            raise ThinnerError(
                f"method={id_of(self)!r} trains. Pass steps=, such as 400, or leave method out."
            )
        longest = max(self.start or 0, self.end or 0, self.every or 0)
        if longest > steps:
            raise ThinnerError(
                f"The schedule takes {longest} steps, and the run has {steps}. Lower its start, end or "
                "every, or raise steps."
            )
        if self.end is not None and (self.start or 0) > self.end:
            raise ThinnerError(
                f"The schedule's start, {self.start}, is after its end, {self.end}. Swap them."
            )

    def schedule(self, steps: int) -> MaskSchedule:
        """Build the schedule from the options, with defaults that suit a run of this length."""
        first, last = (int(share * steps) for share in self.span)
        if self.end is not None:
            first = min(first, self.end)
        start = self.start if self.start is not None else first
        end = self.end if self.end is not None else max(last, start)
        return MaskSchedule(start, end, self.every or max((end - start) // self.updates, 1), self.curve)

    def due(self, masks: Masks) -> float | None:
        """Return the share of the schedule that is left if an update is due, and None otherwise."""
        schedule = self.schedule(masks.run.steps)
        latest = schedule.latest(masks.run.step)  # a loss scaler may have skipped the very step
        if latest <= masks.memory.get("updated", -1):
            return None
        masks.memory["updated"] = latest
        return schedule.left(latest)

    def scores(self, masks: Masks, goal: Goal) -> Scores:
        """Score the weights. The lowest are dropped."""
        return goal.scores(self.score)

    def prune(self, masks: Masks, goal: Goal, done: float = 1.0) -> None:
        """Drop the lowest of the live weights, until this share of the goal's zeros is made."""
        scores = {layer: found * masks.live(layer) for layer, found in self.scores(masks, goal).items()}
        counts = goal.counts(self.distribution, scores, done)
        masks.select(scores, {layer: min(n, masks.counts[layer]) for layer, n in counts.items()})
