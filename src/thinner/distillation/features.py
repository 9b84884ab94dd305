"""Methods that compare the features of each sample."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.linalg import ridge_solve
from thinner.core.outputs import relative_error
from thinner.distillation import losses
from thinner.distillation.method import DefaultTaps, FeatureMethod, check_positions, perceptron
from thinner.distillation.paired import FeaturePair, PairedBatch
from thinner.registry import register
from thinner.training import Terms


class Recovery(FeatureMethod):
    """The method for a student that was cut from its teacher: match the last features, and the outputs."""

    soft_weight: float = Field(default=0.01, ge=0)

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
        return relative_error(pair.mapped(adapter, pair.student), pair.teacher)


@register("at", "distillation", paper="Paying More Attention to Attention (Zagoruyko and Komodakis, 2017)")
class AttentionTransfer(FeatureMethod):
    """Match where in the input each stage is active.

    The loss is the mean squared difference, as in the authors' code; the paper writes the norm.
    """

    weight: float = Field(default=1000.0, ge=0)

    def check(self, paired: PairedBatch) -> None:
        check_positions(self, paired)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.at(pair.student, pair.teacher)


@register(
    "nst",
    "distillation",
    paper="Like What You Like: Knowledge Distill via Neuron Selectivity Transfer (Huang and Wang, 2017)",
)
class NeuronSelectivity(FeatureMethod):
    """Match the distribution of the channels' activation patterns."""

    weight: float = Field(default=50.0, ge=0)

    def check(self, paired: PairedBatch) -> None:
        check_positions(self, paired)

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        return losses.nst(pair.student, pair.teacher)


class _GaussianPredictor(nn.Module):
    """Predicts the teacher's channels, with a variance for each that starts at 5."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.mean = perceptron(narrow, wide, wide, wide)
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
