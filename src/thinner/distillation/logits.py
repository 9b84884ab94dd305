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
from thinner.distillation.method import DistillationMethod, PairedBatch
from thinner.registry import register
from thinner.training import Terms
from thinner.training.labels import class_rows, classes_last


@register("kd", "distillation", paper="Distilling the Knowledge in a Neural Network (Hinton et al., 2015)")
class SoftTargets(DistillationMethod):
    """Match the teacher's softened class probabilities.

    Outputs that are not logits are matched by their squared error as a share of their variance.
    """

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        return given | {self.name: self.weight * self.soft_targets(paired)}


class _ClassMethod(DistillationMethod):
    """A method that only makes sense on class scores."""

    on_classes: ClassVar[bool] = True

    def check(self, paired: PairedBatch) -> None:
        scores = paired.logits[0]
        if scores.ndim < 2 or classes_last(scores).shape[-1] < 2:
            raise ThinnerError(
                f"{self.name} needs scores for two or more classes, and the output is {list(scores.shape)}. "
                "Choose 'kd', or name the logits with outputs=."
            )


@register(
    "dkd", "distillation", paper="Decoupled Knowledge Distillation (Zhao et al., 2022)", needs=("labels",)
)
class Decoupled(_ClassMethod):
    """Weigh apart what the teacher says of the labelled class and how it ranks the others.

    The paper ramps the loss up over 20 of 240 epochs; `ramp` is that share of the steps.
    """

    target_weight: float = Field(default=1.0, ge=0)
    rest_weight: float = Field(default=8.0, ge=0)
    ramp: float = Field(default=1 / 12, gt=0, le=1)

    needs_labels: ClassVar[bool] = True

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        return given | {self.name: self.weight * self.ramped(paired, *paired.logits)}

    def ramped(self, paired: PairedBatch, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the loss on the labelled rows, scaled by how far the ramp has come."""
        labels = _labels_by_row(paired, student)
        (student, classes), (teacher, _) = class_rows(student, labels), class_rows(teacher, labels)
        known = classes != IGNORED
        if not known.any():
            return student.sum() * 0
        weights = self.target_weight, self.rest_weight
        loss = losses.dkd(student[known], teacher[known], classes[known], *weights, self.temperature)
        return min(paired.progress / self.ramp, 1.0) * loss


@register(
    "logit-standardization",
    "distillation",
    paper="Logit Standardization in Knowledge Distillation (Sun et al., 2024)",
)
class Standardized(_ClassMethod):
    """Distil z-scores of the logits, so that the student need not copy their size.

    `base` is the loss that receives them. The labels still see the raw logits.
    """

    weight: float = Field(default=9.0, ge=0)
    temperature: float = Field(default=2.0, gt=0)
    base: Literal["kd", "dkd"] = "kd"

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        return self.base == "dkd"

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        student, teacher = (losses.standardize(classes_last(z)).flatten(0, -2) for z in paired.logits)
        if self.base == "kd":
            loss = losses.kd(student, teacher, self.temperature)
        else:
            loss = Decoupled(temperature=self.temperature).ramped(paired, student, teacher)
        return given | {self.name: self.weight * loss}


InputTransform = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
"""A change to the input, and the function that undoes it on the scores."""

MIRROR: InputTransform = (
    lambda inputs: inputs.flip(-1),
    lambda scores: scores.flip(-1) if scores.ndim > 3 else scores,
)


def pseudo_labels(
    predict: Callable[[Tensor], Tensor], inputs: Tensor, transforms: Sequence[InputTransform]
) -> Tensor:
    """Predict the most likely classes, with probabilities averaged over the input and its transforms."""
    scores = [predict(inputs), *(undo(predict(change(inputs))) for change, undo in transforms)]
    return torch.stack([classes_last(s).softmax(-1) for s in scores]).mean(0).argmax(-1)


@register(
    "data-distill",
    "distillation",
    paper="Data Distillation: Towards Omni-Supervised Learning (Radosavovic et al., 2018)",
)
class DataDistillation(_ClassMethod):
    """Train on hard labels that the teacher gives when asked about several transforms of the input.

    `transforms` act on the first input. Images are mirrored by default; other inputs are left alone, which
    is self-training. Unlike the paper, labels are made batch by batch, for labelled rows too. Rows with the
    label -100 learn from the teacher only.
    """

    transforms: Sequence[InputTransform] | None = Field(default=None, repr=False)

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        batch, (student, teacher) = paired.batch, paired.logits
        inputs = batch.tensors[0]

        def predict(changed: Tensor) -> Tensor:
            if changed is inputs:
                return teacher
            transformed = replace(batch, labels=None).map(lambda t: changed if t is inputs else t)
            return paired.run_teacher(transformed)[paired.logits_name]

        default = [MIRROR] if inputs.ndim == 4 else []
        labels = pseudo_labels(predict, inputs, default if self.transforms is None else self.transforms)
        return given | {self.name: self.weight * F.cross_entropy(*class_rows(student, labels))}


def _labels_by_row(paired: PairedBatch, scores: Tensor) -> Tensor:
    """Return the labels without padded positions. Labels that repeat the input tokens mean the next token."""
    labels, mask, tokens = paired.batch.labels, paired.batch.mask, paired.batch.tensors[0]
    if not isinstance(labels, Tensor):
        raise DataError("This method needs a tensor of labels with every batch. Pass them, or choose 'kd'.")
    if labels.ndim == 2 and labels.shape == tokens.shape and ((labels == tokens) | (labels == IGNORED)).all():
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels[mask] if mask is not None and labels.shape == mask.shape and scores.ndim == 2 else labels
