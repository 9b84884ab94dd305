"""Methods that read only the teacher's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import IGNORED
from thinner.core.errors import DataError, ThinnerError
from thinner.distillation import losses
from thinner.distillation.lesson import Lesson
from thinner.distillation.method import Method
from thinner.registry import register
from thinner.training import Terms
from thinner.training.labels import class_rows, classes_last


@register("kd", "distillation", paper="Distilling the Knowledge in a Neural Network (Hinton et al., 2015)")
class SoftTargets(Method):
    """Match the teacher's softened class probabilities.

    Outputs that are not logits are matched by their squared error as a share of their variance.
    """

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        return given | {self.name: self.weight * self.soft_targets(lesson)}


class _OnClasses(Method):
    """A method that only makes sense on class scores."""

    on_classes: ClassVar[bool] = True

    def check(self, lesson: Lesson) -> None:
        scores = lesson.logits[0]
        if scores.ndim < 2 or classes_last(scores).shape[-1] < 2:
            raise ThinnerError(
                f"{self.name} needs scores for two or more classes, and the output is {list(scores.shape)}. "
                "Choose 'kd', or name the logits with outputs=."
            )


@register(
    "dkd", "distillation", paper="Decoupled Knowledge Distillation (Zhao et al., 2022)", needs=("labels",)
)
class Decoupled(_OnClasses):
    """Weigh apart what the teacher says of the labelled class and how it ranks the others.

    The paper ramps the loss up over 20 of 240 epochs; `ramp` is that share of the steps.
    """

    target_weight: float = Field(default=1.0, ge=0)
    rest_weight: float = Field(default=8.0, ge=0)
    ramp: float = Field(default=1 / 12, gt=0, le=1)

    needs_labels: ClassVar[bool] = True

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        return given | {self.name: self.weight * self.ramped(lesson, *lesson.logits)}

    def ramped(self, lesson: Lesson, student: Tensor, teacher: Tensor) -> Tensor:
        """The loss on the labelled rows."""
        labels = _labels_by_row(lesson, student)
        (student, classes), (teacher, _) = class_rows(student, labels), class_rows(teacher, labels)
        known = classes != IGNORED
        if not known.any():
            return student.sum() * 0
        weights = self.target_weight, self.rest_weight
        loss = losses.dkd(student[known], teacher[known], classes[known], *weights, self.temperature)
        return min(lesson.progress / self.ramp, 1.0) * loss


@register(
    "logit-standardization",
    "distillation",
    paper="Logit Standardization in Knowledge Distillation (Sun et al., 2024)",
)
class Standardized(_OnClasses):
    """Distil z-scores of the logits, so that the student need not copy their size.

    `base` is the loss that receives them. The labels still see the raw logits.
    """

    weight: float = Field(default=9.0, ge=0)
    temperature: float = Field(default=2.0, gt=0)
    base: Literal["kd", "dkd"] = "kd"

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        return self.base == "dkd"

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        student, teacher = (losses.standardize(classes_last(z)).flatten(0, -2) for z in lesson.logits)
        if self.base == "kd":
            loss = losses.kd(student, teacher, self.temperature)
        else:
            loss = Decoupled(temperature=self.temperature).ramped(lesson, student, teacher)
        return given | {self.name: self.weight * loss}


Transform = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
"""A change to the input, and the function that undoes it on the scores."""

MIRROR: Transform = (
    lambda inputs: inputs.flip(-1),
    lambda scores: scores.flip(-1) if scores.ndim > 3 else scores,
)


def pseudo_labels(
    predict: Callable[[Tensor], Tensor], inputs: Tensor, transforms: Sequence[Transform]
) -> Tensor:
    """The most likely classes, with probabilities averaged over the input and its transforms."""
    scores = [predict(inputs), *(undo(predict(change(inputs))) for change, undo in transforms)]
    return torch.stack([classes_last(s).softmax(-1) for s in scores]).mean(0).argmax(-1)


@register(
    "data-distill",
    "distillation",
    paper="Data Distillation: Towards Omni-Supervised Learning (Radosavovic et al., 2018)",
)
class DataDistillation(_OnClasses):
    """Train on hard labels that the teacher gives when asked about several transforms of the input.

    `transforms` act on the first input. Images are mirrored by default; other inputs are left alone, which
    is self-training. Unlike the paper, labels are made batch by batch, for labelled rows too. Rows with the
    label -100 learn from the teacher only.
    """

    transforms: Sequence[Transform] | None = Field(default=None, repr=False)

    def terms(self, lesson: Lesson, adapters: nn.ModuleList, given: Terms) -> Terms:
        batch, (student, teacher) = lesson.batch, lesson.logits
        inputs = batch.tensors[0]

        def predict(changed: Tensor) -> Tensor:
            if changed is inputs:
                return teacher
            return lesson.ask(replace(batch, labels=None).map(lambda t: changed if t is inputs else t))[
                lesson.scored
            ]

        default = [MIRROR] if inputs.ndim == 4 else []
        labels = pseudo_labels(predict, inputs, default if self.transforms is None else self.transforms)
        return given | {self.name: self.weight * F.cross_entropy(*class_rows(student, labels))}


def _labels_by_row(lesson: Lesson, scores: Tensor) -> Tensor:
    """The labels without padded positions. Labels that repeat the input tokens mean the next token."""
    labels, mask, tokens = lesson.batch.labels, lesson.batch.mask, lesson.batch.tensors[0]
    if not isinstance(labels, Tensor):
        raise DataError("This method needs a tensor of labels with every batch. Pass them, or choose 'kd'.")
    if labels.ndim == 2 and labels.shape == tokens.shape and ((labels == tokens) | (labels == IGNORED)).all():
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels[mask] if mask is not None and labels.shape == mask.shape and scores.ndim == 2 else labels
