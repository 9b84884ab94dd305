"""Methods that compare features: sample by sample, between the samples of a batch, or in two stages."""

import math
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.errors import DataError, ThinnerError
from thinner.core.linalg import ridge_solve
from thinner.core.outputs import relative_error
from thinner.distillation import losses
from thinner.distillation.method import DefaultTaps, FeatureMethod, FeaturePair, PairedBatch, pool_alike
from thinner.registry import register
from thinner.training import Terms


class Recovery(FeatureMethod):
    """The method for a student that was cut from its teacher: match the last features, and the outputs."""

    soft_weight: float = Field(default=0.01, ge=0)
    pooled: bool = False
    """Whether to match only the features' means, as for a student whose positions are not the teacher's."""

    taps: ClassVar[DefaultTaps] = "last"
    needs_taps: ClassVar[bool] = False

    def adapter(self, pair: FeaturePair) -> nn.Module:
        """Fit a least-squares map to the teacher's channels, unless the student has kept them all."""
        student, teacher = pair.rows()
        if student.shape == teacher.shape:
            return nn.Identity()
        layer, centred = nn.Linear(*pair.widths), student - student.mean(0)
        ridge = 0.01 * student.square().sum(0).mean() + 1e-12
        layer.weight.data = ridge_solve(centred.T @ centred, centred.T @ teacher, ridge).T.contiguous()
        layer.bias.data = teacher.mean(0) - layer.weight @ student.mean(0)
        return layer

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        return super().terms(paired, adapters, given) if paired.pairs else self.output_terms(paired, given)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        if self.pooled:
            pair = FeaturePair(*(mean[:, :, None] for mean in pair.means()))
        return relative_error(pair.mapped(adapter, pair.student), pair.teacher)


class _Positional(FeatureMethod):
    def check(self, paired: PairedBatch) -> None:
        if any(pair.student[0, 0].numel() == 1 for pair in paired.pairs):
            raise ThinnerError(
                f"{self.name} compares positions, such as pixels or tokens, and a tap has none. "
                "Name earlier taps, or choose a method such as 'fitnet' or 'rkd'."
            )


@register("at", "distillation", paper="Paying More Attention to Attention (Zagoruyko and Komodakis, 2017)")
class AttentionTransfer(_Positional):
    """Match where in the input each stage is active.

    The loss is the mean squared difference, as in the authors' code; the paper writes the norm.
    """

    weight: float = Field(default=1000.0, ge=0)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.at(pair.student, pair.teacher)


@register(
    "nst",
    "distillation",
    paper="Like What You Like: Knowledge Distill via Neuron Selectivity Transfer (Huang and Wang, 2017)",
)
class NeuronSelectivity(_Positional):
    """Match the distribution of the channels' activation patterns."""

    weight: float = Field(default=50.0, ge=0)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.nst(pair.student, pair.teacher)


class _GaussianPredictor(nn.Module):
    """Predicts the teacher's channels, with a variance for each that starts at 5."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.mean = _perceptron(narrow, wide, wide, wide)
        self.spread = nn.Parameter(torch.full((wide,), math.log(math.expm1(5.0))))


@register(
    "vid",
    "distillation",
    paper="Variational Information Distillation for Knowledge Transfer (Ahn et al., 2019)",
)
class VariationalInformation(FeatureMethod):
    """Keep enough information in the student's features to predict the teacher's."""

    def adapter(self, pair: FeaturePair) -> nn.Module:
        return _GaussianPredictor(*pair.widths)

    def compare(self, pair: FeaturePair, adapter: Any) -> Tensor:
        student, teacher = pair.rows()
        return losses.vid(adapter.mean(student), teacher, F.softplus(adapter.spread) + 1e-5)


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


class _Staged(FeatureMethod):
    """A method whose first stage trains on the features alone, and whose second on the outputs alone."""

    first_stage: float = Field(default=0.25, gt=0, lt=1)
    """The share of the steps that the first stage takes."""

    def adapter(self, pair: FeaturePair) -> nn.Module:
        """Build a linear map to the teacher's width where the student's differs."""
        narrow, wide = pair.widths
        return nn.Identity() if narrow == wide else nn.Linear(narrow, wide)

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        if paired.progress >= self.first_stage:
            return self.output_terms(paired, given)
        # DistributedDataParallel wants a gradient for every parameter, if only zero.
        idle = torch.stack([output.mean() for output in paired.student.values()]).sum() * 0
        return {self.name: self.weight * self.feature_loss(paired, adapters) + idle}


@register("fitnet", "distillation", paper="FitNets: Hints for Thin Deep Nets (Romero et al., 2015)")
class FitNet(_Staged):
    """First regress the teacher's features from the student's, then train with `kd`.

    The regressor is a 1x1 convolution, and every stage gives a hint, where the paper has one middle layer.
    """

    soft_weight: float = Field(default=1.0, ge=0)

    def adapter(self, pair: FeaturePair) -> nn.Module:
        return nn.Linear(*pair.widths)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        student, teacher = pair.rows()
        return losses.fitnet(adapter(student), teacher)


@register(
    "ab",
    "distillation",
    paper="Knowledge Transfer via Distillation of Activation Boundaries Formed by Hidden Neurons "
    "(Heo et al., 2019)",
)
class ActivationBoundaries(_Staged):
    """First teach the student which of the teacher's units are active, then train with `kd`.

    A tap on a module that ends in a ReLU reads what enters that ReLU. The loss is averaged over positions.
    """

    weight: float = Field(default=0.1, ge=0)
    soft_weight: float = Field(default=1.0, ge=0)
    margin: float = Field(default=1.0, gt=0)

    before_relu: ClassVar[bool] = True

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        student, teacher = pair.rows()
        return losses.ab(adapter(student), teacher, self.margin)


@register("fsp", "distillation", paper="A Gift from Knowledge Distillation (Yim et al., 2017)")
class FlowOfSolution(_Staged):
    """First match how features flow from each tap to the next, then train on the labels.

    The paper needs equal widths and pools by the maximum; here a 1x1 convolution widens the student, and
    pooling averages.
    """

    def check(self, paired: PairedBatch) -> None:
        if len(paired.pairs) < 2:
            raise ThinnerError(f"{self.name} follows features from tap to tap. Name two or more with taps=.")

    def feature_loss(self, paired: PairedBatch, adapters: nn.ModuleList) -> Tensor:
        pairs = paired.pairs
        student = [pair.mapped(adapter, pair.student) for pair, adapter in zip(pairs, adapters, strict=True)]
        teacher = [pair.teacher for pair in pairs]
        flows = zip(pairwise(student), pairwise(teacher), strict=True)
        return torch.stack([losses.fsp(pool_alike(*s), pool_alike(*t)) for s, t in flows]).sum()


@register(
    "ft",
    "distillation",
    paper="Paraphrasing Complex Network: Network Compression via Factor Transfer (Kim et al., 2018)",
)
class FactorTransfer(_Staged):
    """First fit an autoencoder to the teacher's last features, then teach the student its frozen code.

    The paraphraser and the translator are 1x1 convolutions, where the paper has 3x3, so that they suit tokens
    too. The student already learns from the labels during the first stage.
    """

    weight: float = Field(default=200.0, ge=0)
    rate: float = Field(default=0.5, gt=0)
    """The number of factors over the teacher's width."""

    taps: ClassVar[DefaultTaps] = "last"

    def adapter(self, pair: FeaturePair) -> nn.Module:
        narrow, wide = pair.widths
        factors = max(round(self.rate * wide), 1)
        parts = {
            "encoder": _perceptron(wide, wide, factors),
            "decoder": _perceptron(factors, wide, wide),
            "translator": _perceptron(narrow, wide, factors),
        }
        return nn.ModuleDict(parts)

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        if paired.progress >= self.first_stage:
            return FeatureMethod.terms(self, paired, adapters, given)
        errors = list(map(self._reconstruction_error, paired.pairs, adapters))
        return self.output_terms(paired, given) | {"paraphraser": torch.stack(errors).sum()}

    def compare(self, pair: FeaturePair, adapter: Any) -> Tensor:
        student = pair.mapped(adapter.translator, pair.student)
        return losses.ft(student, pair.mapped(adapter.encoder, pair.teacher))

    def _reconstruction_error(self, pair: FeaturePair, adapter: Any) -> Tensor:
        _, teacher = pair.rows()
        return F.mse_loss(adapter.decoder(adapter.encoder(teacher)), teacher)


def _perceptron(*widths: int) -> nn.Sequential:
    """Stack linear layers with leaky ReLUs between them. At each position, they are 1x1 convolutions."""
    layers = [part for step in pairwise(widths) for part in (nn.Linear(*step), nn.LeakyReLU(0.1))]
    return nn.Sequential(*layers[:-1])
