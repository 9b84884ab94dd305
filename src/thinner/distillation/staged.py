"""Methods with two stages. The stages share the steps and one learning-rate schedule."""

from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.distillation import losses
from thinner.distillation.method import DefaultTaps, FeatureMethod, perceptron, regressor
from thinner.distillation.paired import FeaturePair, PairedBatch, pool_alike
from thinner.registry import register
from thinner.training import Terms


class _Staged(FeatureMethod):
    """A method whose first stage trains on the features alone, and whose second on the outputs alone."""

    first_stage: float = Field(default=0.25, gt=0, lt=1)
    """The share of the steps that the first stage takes."""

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

    def adapter(self, pair: FeaturePair) -> nn.Module:
        return regressor(pair)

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

    def adapter(self, pair: FeaturePair) -> nn.Module:
        return regressor(pair)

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
            "encoder": perceptron(wide, wide, factors),
            "decoder": perceptron(factors, wide, wide),
            "translator": perceptron(narrow, wide, factors),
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
