"""The shapes that distillation methods come in."""

from dataclasses import replace
from itertools import pairwise
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.core.output_spec import Kind
from thinner.distillation import losses
from thinner.distillation.lesson import Lesson, Pair
from thinner.training import Terms
from thinner.training.options import Options


class Method(Options):
    """A way to learn from a teacher. Its fields are its options."""

    weight: float = Field(default=1.0, ge=0)
    """The factor on the method's own loss."""
    temperature: float = Field(default=4.0, gt=0)

    taps: ClassVar[Literal["none", "last", "stages"]] = "none"
    """The features that it reads unless the caller names others."""
    before_relu: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False
    needs_taps: ClassVar[bool] = True
    on_classes: ClassVar[bool] = False
    """Whether it takes the first output for logits where none is known to hold any."""

    def check(self, lesson: Lesson) -> None:
        """Refuse a pair of models that the method cannot work on."""

    def adapter(self, pair: Pair) -> nn.Module:
        """What is trained beside the student for one pair of features, and then thrown away."""
        return nn.Identity()

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        """The whole loss. `given` holds the loss on the labels, if there are any."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """The name of the method's term in the loss."""
        return type(self).__name__

    def soft_targets(self, lesson: Lesson) -> Tensor:
        """`kd` on logits and 1 - R² on other outputs, averaged.

        A model that finds objects has its damage instead, in which they outweigh the background.
        """
        if lesson.outputs.finds_objects:
            return lesson.outputs.damage(lesson.student, lesson.teacher)
        values: dict[str, Kind] = {
            name: kind for name, kind in lesson.outputs.kinds.items() if kind != "logits"
        }
        errors = replace(lesson.outputs, kinds=values).errors(lesson.student, lesson.teacher)
        parts = [
            losses.kd(lesson.student[name], lesson.teacher[name], self.temperature)
            if kind == "logits"
            else errors[name].mean()
            for name, kind in lesson.outputs.kinds.items()
        ]
        return torch.stack(parts).mean()


class FeatureMethod(Method):
    """Adds a loss on features to the loss on the labels. Without labels, the teacher's outputs stand in."""

    soft_weight: float = Field(default=0.0, ge=0)
    """The factor on `kd`. Without labels, 0 counts as 1."""

    taps: ClassVar[Literal["none", "last", "stages"]] = "stages"

    def compare(self, pair: Pair, adapter: nn.Module) -> Tensor:
        """The loss on one pair of features."""
        raise NotImplementedError

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        return self.output_terms(lesson, given) | {
            self.name: self.weight * self.feature_loss(lesson, adapters)
        }

    def feature_loss(self, lesson: Lesson, adapters: nn.ModuleList) -> Tensor:
        """The sum over the pairs."""
        return torch.stack(list(map(self.compare, lesson.pairs, adapters))).sum()

    def output_terms(self, lesson: Lesson, given: Terms) -> Terms:
        """What trains the layers after the last tap."""
        weight = self.soft_weight or float(not given)
        return given | {"outputs": weight * self.soft_targets(lesson)} if weight else given


def need_positions(method: Method, lesson: Lesson) -> None:
    """Refuse plain vectors for a method that compares where in the input the activity is."""
    if any(pair.student[0, 0].numel() == 1 for pair in lesson.pairs):
        raise ThinnerError(
            f"{method.name} compares positions, such as pixels or tokens, and a tap has none. "
            "Name earlier taps, or choose a method such as 'fitnet' or 'rkd'."
        )


def regressor(pair: Pair) -> nn.Module:
    """A linear map to the teacher's width where the student's differs."""
    narrow, wide = pair.widths
    return nn.Identity() if narrow == wide else nn.Linear(narrow, wide)


def perceptron(*widths: int) -> nn.Sequential:
    """Linear layers with leaky ReLUs between them. At each position, they are 1x1 convolutions."""
    layers = [part for step in pairwise(widths) for part in (nn.Linear(*step), nn.LeakyReLU(0.1))]
    return nn.Sequential(*layers[:-1])
