"""Methods that compare how the samples of a batch relate to each other."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from thinner.core.errors import DataError
from thinner.distillation import losses
from thinner.distillation.method import DefaultTaps, FeatureMethod
from thinner.distillation.paired import FeaturePair, PairedBatch
from thinner.registry import register


class _Relational(FeatureMethod):
    taps: ClassVar[DefaultTaps] = "last"

    def check(self, paired: PairedBatch) -> None:
        if len(paired.pairs[0].student) < 2:
            raise DataError(f"{self.name} compares the samples of a batch. Pass batches of two or more.")


@register("sp", "distillation", paper="Similarity-Preserving Knowledge Distillation (Tung and Mori, 2019)")
class SimilarityPreserving(_Relational):
    """Make samples that look alike to the teacher look alike to the student."""

    weight: float = Field(default=3000.0, ge=0)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.sp(pair.student, pair.teacher)


@register("cc", "distillation", paper="Correlation Congruence for Knowledge Distillation (Peng et al., 2019)")
class CorrelationCongruence(_Relational):
    """Match a Gaussian kernel between the samples' embeddings.

    The embeddings are the pooled features, with no learned layer after them, and batches are the caller's
    rather than the paper's class-uniform ones. The default weight is our own.
    """

    weight: float = Field(default=100.0, ge=0)
    gamma: float = Field(default=0.4, gt=0)
    order: int = Field(default=2, ge=1)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.cc(*pair.means(), self.gamma, self.order)


@register("rkd", "distillation", paper="Relational Knowledge Distillation (Park et al., 2019)")
class RelationalKnowledge(_Relational):
    """Match the distances and angles between the samples' embeddings."""

    distance_weight: float = Field(default=25.0, ge=0)
    angle_weight: float = Field(default=50.0, ge=0)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.rkd(*pair.means(), self.distance_weight, self.angle_weight)


@register(
    "pkt",
    "distillation",
    paper="Learning Deep Representations with Probabilistic Knowledge Transfer (Passalis and Tefas, 2018)",
)
class ProbabilisticTransfer(_Relational):
    """Match the probabilities with which each sample would pick another as its neighbour.

    Self-pairs are dropped, as in the paper; the sum is divided by the squared batch size, as in common code.
    """

    weight: float = Field(default=30000.0, ge=0)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.pkt(*pair.means())
