"""Methods with two stages. The stages share the steps and one learning-rate schedule."""

from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.distillation import losses
from thinner.distillation.lesson import Lesson, Pair, pool_alike
from thinner.distillation.method import FeatureMethod, perceptron, regressor
from thinner.registry import register
from thinner.training import Terms


class _Staged(FeatureMethod):
    """By default the features alone initialise the student, which then learns from the outputs alone."""

    first_stage: float = Field(default=0.25, gt=0, lt=1)
    """The share of the steps that the first stage takes."""

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        if lesson.progress >= self.first_stage:
            return self.output_terms(lesson, given)
        # DistributedDataParallel wants a gradient for every parameter, if only zero.
        idle = torch.stack([output.mean() for output in lesson.student.values()]).sum() * 0
        return {self.name: self.weight * self.feature_loss(lesson, adapters) + idle}


@register("fitnet", "distillation", paper="FitNets: Hints for Thin Deep Nets (Romero et al., 2015)")
class FitNet(_Staged):
    """First regress the teacher's features from the student's, then train with `kd`.

    The regressor is a 1x1 convolution, and every stage gives a hint, where the paper has one middle layer.
    """

    soft_weight: float = Field(default=1.0, ge=0)

    def adapter(self, pair: Pair) -> nn.Module:
        return nn.Linear(*pair.widths)

    def compare(self, pair: Pair, adapter: nn.Module) -> Tensor:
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

    def adapter(self, pair: Pair) -> nn.Module:
        return regressor(pair)

    def compare(self, pair: Pair, adapter: nn.Module) -> Tensor:
        student, teacher = pair.rows()
        return losses.ab(adapter(student), teacher, self.margin)


@register("fsp", "distillation", paper="A Gift from Knowledge Distillation (Yim et al., 2017)")
class FlowOfSolution(_Staged):
    """First match how features flow from each tap to the next, then train on the labels.

    The paper needs equal widths and pools by the maximum; here a 1x1 convolution widens the student, and
    pooling averages.
    """

    def check(self, lesson: Lesson) -> None:
        if len(lesson.pairs) < 2:
            raise ThinnerError(f"{self.name} follows features from tap to tap. Name two or more with taps=.")

    def adapter(self, pair: Pair) -> nn.Module:
        return regressor(pair)

    def feature_loss(self, lesson: Lesson, adapters: nn.ModuleList) -> Tensor:
        student = [
            pair.mapped(adapter, pair.student) for pair, adapter in zip(lesson.pairs, adapters, strict=True)
        ]
        teacher = [pair.teacher for pair in lesson.pairs]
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

    taps: ClassVar[Literal["none", "last", "stages"]] = "last"

    def adapter(self, pair: Pair) -> nn.Module:
        narrow, wide = pair.widths
        factors = max(round(self.rate * wide), 1)
        parts = {
            "encoder": perceptron(wide, wide, factors),
            "decoder": perceptron(factors, wide, wide),
            "translator": perceptron(narrow, wide, factors),
        }
        return nn.ModuleDict(parts)

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        if lesson.progress >= self.first_stage:
            return FeatureMethod.terms(self, lesson, adapters, given)
        errors = list(map(self._reconstruction_error, lesson.pairs, adapters))
        return self.output_terms(lesson, given) | {"paraphraser": torch.stack(errors).sum()}

    def compare(self, pair: Pair, adapter: Any) -> Tensor:
        return losses.ft(
            pair.mapped(adapter.translator, pair.student), pair.mapped(adapter.encoder, pair.teacher)
        )

    def _reconstruction_error(self, pair: Pair, adapter: Any) -> Tensor:
        _, teacher = pair.rows()
        return F.mse_loss(adapter.decoder(adapter.encoder(teacher)), teacher)
