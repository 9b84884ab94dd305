"""Meeting `max_drop`: a bisection for the cheapest model that loses no more."""

from dataclasses import dataclass

from thinner.compression.finish import Candidate
from thinner.compression.job import Job
from thinner.compression.judge import Judge
from thinner.core.errors import BudgetError

_RESOLUTION = 0.04
"""A bisection ends when the sizes that pass and fail are within this share of each other."""
_TRAINED_TRIALS, _TRAINED_REACH = 3, 0.4
"""With steps, so many more sizes are tried, down to this share of the size that passed without."""


@dataclass
class DropSearch:
    """Tries shares of the cost between one that fails and one that passes."""

    job: Job
    judge: Judge
    limit: float
    steps: int
    budget_number: int = 0
    low: float = 0.0
    high: float = 1.0
    best: Candidate | None = None

    def run(self) -> Candidate:
        """Return the cheapest model that passes."""
        job = self.job
        job.time_positions(job.shrinker, (job.shrinker.floor + 1) / 2)
        self.low = job.shrinker.floor
        while self.high - self.low > max(_RESOLUTION * self.high, 0.002):
            self.attempt((self.low + self.high) / 2)
        self.try_training()
        if not self.best and job.harness.ships_artifact:
            self.try_uncut()
        if not self.best:
            of_what = f"the original's {self.judge.before}" if self.judge.before else "the original"
            raise BudgetError(
                f"No smaller model stays within max_drop={self.limit:g} of {of_what}. "
                f"Allow a larger drop, or give it {'more steps' if self.steps else 'steps='} to recover in."
            )
        if not job.aims_at_time or job.harness.remote_table:
            return self.best
        best, speedup = job.time(self.best)
        if speedup <= 1:
            raise BudgetError(
                f"No faster model stays within max_drop={self.limit:g}: the best runs at {speedup:.2f}x in "
                f"{job.harness.backend.name}. Allow a larger drop, or try a larger example or another "
                "runtime."
            )
        return best

    def attempt(self, share: float, steps: int = 0, trial: int = 0) -> Candidate | None:
        """Make and judge a model for a share of the cost, and narrow the range by it."""
        try:
            candidate = self.judge.judged(self.job.within(share, steps, trial, check=False))
        except BudgetError:
            self.low = share
            return None
        if self.passes(candidate):
            self.high = share
        elif share < 1:
            self.low = share
        self.consider(candidate)
        return candidate

    def passes(self, candidate: Candidate) -> bool:
        """Return whether a judged model stays within the limit."""
        return candidate.lost <= self.limit + 1e-9

    def consider(self, candidate: Candidate) -> None:
        """Keep a judged model if it is the best so far."""
        if self.passes(candidate):
            self.best = candidate

    def try_uncut(self) -> Candidate | None:
        """Only round the model, and then ever less of it until that passes. Return the one that does."""
        for _ in self.job.safer_roundings():
            if (candidate := self.attempt(1)) and self.passes(candidate):
                return candidate
        return None

    def try_training(self) -> None:
        """Try some smaller sizes, which share the steps."""
        if trials := min(_TRAINED_TRIALS, self.steps):
            self.low = max(self.job.shrinker.floor, _TRAINED_REACH * self.high)
        for trial in range(trials):
            steps = len(range(trial, self.steps, trials))
            self.attempt((self.low + self.high) / 2, steps, self.budget_number * trials + trial)
