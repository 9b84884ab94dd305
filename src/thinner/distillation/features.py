"""Methods that compare the features of each sample."""

import math
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.outputs import relative_error
from thinner.distillation import losses
from thinner.distillation.lesson import Lesson, Pair
from thinner.distillation.method import FeatureMethod, need_positions, perceptron
from thinner.registry import register
from thinner.training import Terms


class Recovery(FeatureMethod):
    """For a student that was cut from its teacher: match the last features, and lightly the outputs."""

    soft_weight: float = Field(default=0.01, ge=0)

    taps: ClassVar[Literal["none", "last", "stages"]] = "last"
    needs_taps: ClassVar[bool] = False

    def adapter(self, pair: Pair) -> nn.Module:
        """Nothing where the student has kept the teacher's channels, else the least-squares map to them."""
        student, teacher = pair.rows()
        if student.shape == teacher.shape:
            return nn.Identity()
        layer, centred = nn.Linear(*pair.widths), student - student.mean(0)
        gram = centred.T @ centred
        gram.diagonal().add_(0.01 * student.square().sum(0).mean() + 1e-12)
        layer.weight.data = torch.linalg.solve(gram, centred.T @ teacher).T.contiguous()
        layer.bias.data = teacher.mean(0) - layer.weight @ student.mean(0)
        return layer

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        return super().terms(lesson, adapters, given) if lesson.pairs else self.output_terms(lesson, given)

    def compare(self, pair: Pair, adapter: nn.Module) -> Tensor:
        return relative_error(pair.mapped(adapter, pair.student), pair.teacher)


@register("at", "distillation", paper="Paying More Attention to Attention (Zagoruyko and Komodakis, 2017)")
class AttentionTransfer(FeatureMethod):
    """Match where in the input each stage is active.

    The loss is the mean squared difference, as in the authors' code; the paper writes the norm.
    """

    weight: float = Field(default=1000.0, ge=0)

    def check(self, lesson: Lesson) -> None:
        need_positions(self, lesson)

    def compare(self, pair: Pair, adapter: nn.Module) -> Tensor:
        return losses.at(pair.student, pair.teacher)


@register(
    "nst",
    "distillation",
    paper="Like What You Like: Knowledge Distill via Neuron Selectivity Transfer (Huang and Wang, 2017)",
)
class NeuronSelectivity(FeatureMethod):
    """Match the distribution of the channels' activation patterns."""

    weight: float = Field(default=50.0, ge=0)

    def check(self, lesson: Lesson) -> None:
        need_positions(self, lesson)

    def compare(self, pair: Pair, adapter: nn.Module) -> Tensor:
        return losses.nst(pair.student, pair.teacher)


class _Gaussian(nn.Module):
    """A guess at the teacher's channels, with a variance for each that starts at 5."""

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

    def adapter(self, pair: Pair) -> nn.Module:
        return _Gaussian(*pair.widths)

    def compare(self, pair: Pair, adapter: Any) -> Tensor:
        student, teacher = pair.rows()
        return losses.vid(adapter.mean(student), teacher, F.softplus(adapter.spread) + 1e-5)
