"""The metric of a model that returns embeddings."""

from dataclasses import dataclass
from statistics import fmean

import torch.nn.functional as F
from torch import Tensor, nn

from thinner.calibration.metrics.metric import Metric, counted_outputs
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs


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
