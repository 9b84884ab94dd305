"""The metrics of a model that returns quantities or embeddings: R², rank correlation and cosine."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.calibration.metrics.score import Metric, counted_outputs
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.outputs import Outputs, OutputSpec, are_probabilities
from thinner.core.weights import check_finite_output, is_finite

_Rows = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ByColumn(Metric):
    """The mean of `of_column(got, want)` over the first output's columns, unless a target is constant."""

    name: str
    of_column: Callable[[np.ndarray, np.ndarray], float]

    chance, perfect = 0.0, 1.0

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Tensor]:
        values = next(iter(counted_outputs(model, batch, outputs).values()))
        check_finite_output(values)
        return _samples(values)

    def targets(self, batch: Batch) -> list[Tensor]:
        if not (isinstance(batch.labels, Tensor) and is_finite(batch.labels)):
            raise DataError(f"{self.name} needs labels that are a tensor of finite numbers.")
        return _samples(batch.labels)

    def record(self, prediction: Tensor, target: Tensor) -> _Rows:
        if prediction.squeeze().shape != target.squeeze().shape:
            raise DataError(
                f"{self.name} needs a target for each value, but the model returns {list(prediction.shape)} "
                f"for a sample whose label is {list(target.shape)}. For classes, pass their integer indices."
            )
        columns = prediction.shape[-1]
        return prediction.reshape(-1, columns).numpy(), target.reshape(-1, columns).numpy()

    def value(self, records: list[_Rows]) -> float:
        if len({got.shape[1] for got, _ in records}) > 1:  # the last axis holds positions
            records = [(got.reshape(-1, 1), want.reshape(-1, 1)) for got, want in records]
        got, want = (np.concatenate(side).T for side in zip(*records, strict=True))
        values = [self.of_column(a, b) for a, b in zip(got, want, strict=True) if np.ptp(b)]
        if not values:
            raise DataError(f"Every target is the same, so there is no {self.name}. Pass more samples.")
        return float(np.mean(values))


def r_squared(got: np.ndarray, want: np.ndarray) -> float:
    """Return one less the squared error as a share of the targets' variance. Their mean scores 0."""
    return float(1 - np.square(got - want).mean() / want.var())


def are_quantities(labels: Tensor) -> bool:
    """Return whether labels are floating-point targets, and not classes as floats or probabilities."""
    if not labels.is_floating_point():
        return False
    binary = labels.numel() > 1 and bool(((labels == 0) | (labels == 1)).all())
    return not binary and not (labels.ndim > 1 and labels.shape[-1] > 1 and are_probabilities(labels))


def _samples(values: Tensor) -> list[Tensor]:
    values = values.detach().cpu().double()
    return list(values.reshape(-1, 1) if values.ndim < 2 else values)


@dataclass(frozen=True)
class Cosine(Metric):
    """The mean cosine between a sample's output and its target. Of several outputs, the first counts.

    A sequence of vectors is pooled first: it stands for their mean, without padding.
    """

    name = "cosine"
    chance, perfect = 0.0, 1.0

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Tensor]:
        vectors, mask = next(iter(counted_outputs(model, batch, outputs).values())), batch.output_mask
        if vectors.ndim == 3 and mask is not None and mask.shape == vectors.shape[:2]:
            vectors = vectors * mask[..., None]
        vectors = vectors.sum(1) if vectors.ndim == 3 else vectors
        if vectors.ndim != 2 or vectors.shape[1] < 2:
            raise DataError(
                "cosine needs a model that returns a vector, or a sequence of them, for a sample."
            )
        return list(vectors.cpu())

    def targets(self, batch: Batch) -> list[Tensor]:
        if not (isinstance(batch.labels, Tensor) and batch.labels.ndim == 2):
            raise DataError(
                "cosine needs labels that are vectors or, for the agreement with the original, none."
            )
        return list(batch.labels.cpu())

    def record(self, prediction: Tensor, target: Tensor) -> float:
        if prediction.shape != target.shape:
            raise DataError(
                f"The model returns vectors of {len(prediction)}, but a target has {len(target)}."
            )
        return float(F.cosine_similarity(prediction, target.to(prediction), dim=0))

    def value(self, records: list[float]) -> float:
        return fmean(records)
