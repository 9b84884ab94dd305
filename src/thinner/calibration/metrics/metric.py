"""The base class of the metrics that compare each sample's prediction with a target."""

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
