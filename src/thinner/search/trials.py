"""The record of each model that a search tries, and the Pareto front among them."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from thinner.calibration.metrics import Score

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ChildProposal(NamedTuple):
    """A parent's number and a seed, from which any process can build the same child."""

    parent: int
    seed: int


class Size(NamedTuple):
    """What can be counted without training or timing a model."""

    parameters: int
    macs: int


class TrialTiming(BaseModel):
    """One call on the example, timed in turn with the original."""

    milliseconds: Positive
    speedup: Positive
    low: Positive
    high: Positive
    """The ends of the speed-up's 95% interval."""


class SearchTrial(BaseModel):
    """A model that was trained and scored, or an attempt that failed. The original has number 0."""

    number: int
    parent: int | None = None
    changes: list[str] = []
    """What was done to the parent."""
    error: str = ""
    score: Score = Score(name="", value=0)
    size: Size = Size(0, 0)
    architecture: str = ""
    """Its key in the table of times."""
    timing: TrialTiming | None = None
    seconds: float = 0
    """How long it took to make."""

    @property
    def loss(self) -> float:
        """The score, with the sign that makes lower better."""
        return -self.score.value if self.score.higher_is_better else self.score.value

    @property
    def objectives(self) -> tuple[float, float, float]:
        """Loss, parameters and time."""
        return self.loss, self.size.parameters, 1 / self.timing.speedup if self.timing else np.inf


def pareto_front(trials: Sequence[SearchTrial]) -> list[SearchTrial]:
    """Return the trials that no other dominates. Of equal ones, the first stays."""
    front: list[SearchTrial] = []
    for trial in sorted((trial for trial in trials if not trial.error), key=lambda trial: trial.objectives):
        if not any(np.less_equal(better.objectives, trial.objectives).all() for better in front):
            front.append(trial)
    return front
