"""The metrics of a model that returns quantities or scores: R² and rank correlation."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from thinner.calibration.metrics.metric import Metric, counted_outputs
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.output_spec import OutputSpec, are_probabilities
from thinner.core.outputs import Outputs
from thinner.core.state import is_finite
from thinner.core.uncertainty import rank_correlation

Pair = tuple[np.ndarray, np.ndarray]


class _ByColumn(Metric):
    """The mean over the columns of the first output. Columns whose targets are constant do not count."""

    chance, perfect = 0.0, 1.0

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Tensor]:
        values = next(iter(counted_outputs(model, batch, outputs).values()))
        if not is_finite(values):
            raise DataError(
                "The model's output holds NaN or infinity on some samples. Remove or rescale them."
            )
        return _samples(values)

    def targets(self, batch: Batch) -> list[Tensor]:
        if not (isinstance(batch.labels, Tensor) and is_finite(batch.labels)):
            raise DataError(f"{self.name} needs labels that are a tensor of finite numbers.")
        return _samples(batch.labels)

    def record(self, prediction: Tensor, target: Tensor) -> Pair:
        if prediction.squeeze().shape != target.squeeze().shape:
            raise DataError(
                f"{self.name} needs a target for each value, but the model returns {list(prediction.shape)} "
                f"for a sample whose label is {list(target.shape)}. For classes, pass their integer indices."
            )
        columns = prediction.shape[-1]
        return prediction.reshape(-1, columns).numpy(), target.reshape(-1, columns).numpy()

    def value(self, records: list[Pair]) -> float:
        if len({got.shape[1] for got, _ in records}) > 1:  # the last axis holds positions
            records = [(got.reshape(-1, 1), want.reshape(-1, 1)) for got, want in records]
        got, want = (np.concatenate(side).T for side in zip(*records, strict=True))
        values = [self.of_column(a, b) for a, b in zip(got, want, strict=True) if np.ptp(b)]
        if not values:
            raise DataError(f"Every target is the same, so there is no {self.name}. Pass more samples.")
        return float(np.mean(values))

    def of_column(self, got: np.ndarray, want: np.ndarray) -> float:
        """The metric on one column."""
        raise NotImplementedError


@dataclass(frozen=True)
class RSquared(_ByColumn):
    """One less the squared error as a share of the targets' variance. Answering with their mean gives 0."""

    name = "r2"

    def of_column(self, got: np.ndarray, want: np.ndarray) -> float:
        return float(1 - np.square(got - want).mean() / want.var())


@dataclass(frozen=True)
class RankCorrelation(_ByColumn):
    """Spearman's correlation, for scores of which only the order matters."""

    name = "spearman"

    def of_column(self, got: np.ndarray, want: np.ndarray) -> float:
        return rank_correlation(got, want)


def are_quantities(labels: Tensor) -> bool:
    """Whether these are floating-point targets, and not classes written as floats or as probabilities."""
    if not labels.is_floating_point():
        return False
    binary = labels.numel() > 1 and bool(((labels == 0) | (labels == 1)).all())
    return not binary and not (labels.ndim > 1 and labels.shape[-1] > 1 and are_probabilities(labels))


def _samples(values: Tensor) -> list[Tensor]:
    values = values.detach().cpu().double()
    return list(values.reshape(-1, 1) if values.ndim < 2 else values)
