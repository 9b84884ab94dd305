"""The shape of a metric that sets each sample's prediction against a target."""

from abc import ABC, abstractmethod
from contextlib import suppress
from types import ModuleType
from typing import Any, ClassVar

from torch import Tensor, nn

from thinner.calibration.metrics.score import Score
from thinner.core.batches import Batch
from thinner.core.errors import DataError, require
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs
from thinner.core.uncertainty import jackknife_error

_GROUPS = 10


class Metric(ABC):
    """Predictions and targets give a record for each sample, and the records give the value."""

    higher_is_better: ClassVar[bool] = True
    chance: ClassVar[float | None] = None
    """What a model scores that knows nothing."""
    perfect: ClassVar[float | None] = None
    bulky: ClassVar[bool] = False
    """Whether predictions are too large to keep for all the data."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What its score is called."""

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Any]:
        """The model's answer to each sample."""

    @abstractmethod
    def targets(self, batch: Batch) -> list[Any]:
        """Each sample's label."""

    def as_target(self, prediction: Any) -> Any:
        """The label that a prediction of the original stands for."""
        return prediction

    @abstractmethod
    def record(self, prediction: Any, target: Any) -> Any:
        """The little that `value` needs to know of one sample."""

    @abstractmethod
    def value(self, records: list[Any]) -> float:
        """The metric on these samples. It raises a `DataError` if they hold nothing to score."""

    def score(self, records: list[Any]) -> Score:
        """The value, and its standard error by a jackknife that leaves out a group of samples at a time."""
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
    return (outputs if isinstance(outputs, Outputs) else Outputs.infer(output, batch, outputs)).counted(
        output
    )


def torchmetrics(part: str) -> ModuleType:
    """A module of the library that does the counting."""
    return require(f"torchmetrics.{part}", "metrics")
