"""A metric's value with its uncertainty, and the base class of the metrics that go sample by sample."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, require
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.uncertainty import Interval, Z, around, jackknife_error

TOP1, PERPLEXITY = "top-1", "perplexity"
AGREEMENT = "agreement"
"""Ends the name of a score that was taken against the original's predictions."""
_GROUPS = 10
_PSNR_POINT = 0.1


class Score(BaseModel):
    """The value of a metric on some data. Shares, such as top-1, are in percent."""

    name: str
    value: float
    standard_error: float | None = None
    higher_is_better: bool | None = None
    samples: int | None = None
    chance: float | None = None
    """What guessing scores on these labels, if the metric has such a value."""
    perfect: float | None = None
    replicates: list[float] = Field(default_factory=list, exclude=True, repr=False)
    """The value with each group of samples left out in turn, which pairs it with another model's."""
    confusion: dict[tuple[int, int], int] = Field(default_factory=dict, exclude=True, repr=False)
    """For top-1, how often each label met each answer."""

    def drop_from(self, before: "Score") -> float:
        """Return how much worse this score is than `before`."""
        return before.value - self.value if self.higher_is_better else self.value - before.value

    @property
    def point(self) -> float:
        """The drop from this score that counts as one point."""
        if self.name == "psnr":
            return _PSNR_POINT
        if self.name == "wer":
            return 1.0
        has_scale = self.perfect and self.name != PERPLEXITY
        return abs(self.perfect if has_scale and self.perfect else self.value) / 100

    def change_from(self, before: "Score") -> Interval | None:
        """Return the 95% interval of this value less that of `before`, on the same data."""
        change, groups = self.value - before.value, len(self.replicates)
        if groups > 1 and groups == len(before.replicates):
            error = jackknife_error(np.subtract(self.replicates, before.replicates))
            if not self.name.startswith(TOP1):
                return around(change, error, groups)
            # No change on n samples still leaves room for one in a few of them.
            reach = Z * math.hypot(error, 100 / groups)
            return max(change - reach, -before.value), min(change + reach, 100 - before.value)
        if self.standard_error is None or before.standard_error is None:
            return None
        reach = Z * math.hypot(self.standard_error, before.standard_error)
        return change - reach, change + reach

    def kept_of(self, before: "Score") -> float | None:
        """Return the share that is left of what `before` had over chance, where the metric has such a scale.

        Perplexity and PSNR measure an error, and the share is that of the earlier error in the new one.
        """
        if self.name == PERPLEXITY:
            return before.value / self.value
        if self.name == "psnr":
            return 10 ** ((self.value - before.value) / 20)
        if self.skill is None or not before.skill or before.is_at_chance:
            return None
        return self.skill / before.skill

    @property
    def skill(self) -> float | None:
        """How much of the way from chance to a perfect score the value has come."""
        if self.chance is None or self.perfect is None or self.chance == self.perfect:
            return None
        if self.name == PERPLEXITY:
            return 1 - math.log(self.value) / math.log(self.chance)
        return (self.value - self.chance) / (self.perfect - self.chance)

    @property
    def skill_error(self) -> float:
        """The standard error of `skill`."""
        if self.chance is None or self.perfect is None or self.skill is None:
            return 0.0
        scale = self.value * math.log(self.chance) if self.name == PERPLEXITY else self.perfect - self.chance
        return abs((self.standard_error or 0) / scale)

    @property
    def is_at_chance(self) -> bool:
        """Whether the value is within two standard errors of what guessing gives, or worse."""
        return self.skill is not None and self.skill <= 2 * self.skill_error + 1e-9

    @property
    def is_agreement(self) -> bool:
        """Whether the original's predictions stood in for labels."""
        return self.name.endswith(f" {AGREEMENT}")

    @property
    def digits(self) -> int:
        """The decimals that are worth showing."""
        return 2 if abs(self.value) >= 10 else 4

    @property
    def figure(self) -> str:
        """The value with its standard error."""
        digits = self.digits
        error = "" if self.standard_error is None else f" ± {self.standard_error:.{digits}f}"
        return f"{self.value:.{digits}f}{error}"

    def __str__(self) -> str:
        return f"{self.name} {self.figure}" + (f" on {self.samples:,} samples" if self.samples else "")


class Metric(ABC):
    """A metric in two steps: each prediction and its target give a record, and the records give the value."""

    name: str
    higher_is_better: ClassVar[bool] = True
    chance: ClassVar[float | None] = None
    """What a model scores that knows nothing."""
    perfect: ClassVar[float | None] = None
    bulky: ClassVar[bool] = False
    """Whether predictions are too large to keep for all the data."""

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Any]:
        """Return the model's answer to each sample."""

    @abstractmethod
    def targets(self, batch: Batch) -> list[Any]:
        """Return each sample's label."""

    def as_target(self, prediction: Any) -> Any:
        """Return the label that a prediction of the original stands for."""
        return prediction

    @abstractmethod
    def record(self, prediction: Any, target: Any) -> Any:
        """Reduce one sample to the little that `value` needs to know of it."""

    @abstractmethod
    def value(self, records: list[Any]) -> float:
        """Compute the metric on these samples, or raise a `DataError` if they hold nothing to score."""

    def score(self, records: list[Any]) -> Score:
        """Compute the value, and its standard error by a jackknife over groups of samples."""
        value, replicates, groups = self.value(records), [], min(_GROUPS, len(records))
        if groups > 1:
            with suppress(DataError):
                rests = ([r for i, r in enumerate(records) if i % groups != out] for out in range(groups))
                replicates = [self.value(rest) for rest in rests]
        return Score(
            name=self.name,
            value=value,
            standard_error=jackknife_error(replicates) if replicates else None,
            higher_is_better=self.higher_is_better,
            samples=len(records),
            chance=self.chance,
            perfect=self.perfect,
            replicates=replicates,
        )


def counted_outputs(model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> dict[str, Tensor]:
    """Run the model, and keep the tensors that count."""
    output = batch.attempt(model)
    outputs = outputs if isinstance(outputs, Outputs) else Outputs.infer(output, batch, outputs)
    return outputs.counted(output)


def torchmetrics(part: str) -> ModuleType:
    """Import a module of torchmetrics, which is an optional dependency."""
    return require(f"torchmetrics.{part}", "metrics")
