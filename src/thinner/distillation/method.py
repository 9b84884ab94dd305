"""The base classes of distillation methods, and what a method sees of one batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeAlias

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.outputs import Kind, Outputs
from thinner.distillation import losses
from thinner.training import Terms
from thinner.training.options import Options

DefaultTaps: TypeAlias = Literal["none", "last", "stages"]


@dataclass(frozen=True)
class FeaturePair:
    """Features of the student and the teacher, as (samples, channels, *positions) over the same positions."""

    student: Tensor
    teacher: Tensor
    mask: Tensor | None = None
    """True at the real positions of padded sequences. The features are zero elsewhere."""

    @classmethod
    def align(cls, student: Tensor, teacher: Tensor, mask: Tensor | None) -> "FeaturePair":
        """Bring two maps with channels on axis 1 to the same positions."""
        student, teacher = pool_alike(student, teacher)
        if mask is None or student.ndim != 3 or student.shape[::2] != mask.shape or mask.all():
            return cls(student, teacher)
        return cls(student * mask[:, None], teacher * mask[:, None], mask)

    @property
    def widths(self) -> tuple[int, int]:
        """The student's and the teacher's number of channels."""
        return self.student.shape[1], self.teacher.shape[1]

    def rows(self) -> tuple[Tensor, Tensor]:
        """Return both features as (real positions, channels)."""
        student, teacher = (maps.movedim(1, -1) for maps in (self.student, self.teacher))
        if self.mask is None:
            return student.flatten(0, -2), teacher.flatten(0, -2)
        return student[self.mask], teacher[self.mask]

    def means(self) -> tuple[Tensor, Tensor]:
        """Return both features as (samples, channels), averaged over the real positions."""
        student, teacher = self.student.flatten(2), self.teacher.flatten(2)
        count = student.shape[2] if self.mask is None else self.mask.sum(1, keepdim=True).clamp(min=1)
        return student.sum(2) / count, teacher.sum(2) / count

    def mapped(self, layer: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
        """Apply a layer to the channels at each position of `maps`. Padding stays zero."""
        result = layer(maps.movedim(1, -1)).movedim(-1, 1)
        return result if self.mask is None else result * self.mask[:, None]


@dataclass(frozen=True)
class PairedBatch:
    """One batch, with the outputs and the features that the student and the teacher gave for it."""

    batch: Batch
    outputs: Outputs
    student: dict[str, Tensor]
    teacher: dict[str, Tensor]
    pairs: list[FeaturePair]
    progress: float
    run_teacher: Callable[[Batch], dict[str, Tensor]]
    """Gives the teacher's outputs on another batch."""

    @property
    def logits_name(self) -> str:
        """The name of the output that methods defined on logits use."""
        return self.outputs.logits or next(iter(self.teacher))

    @property
    def logits(self) -> tuple[Tensor, Tensor]:
        """The student's and the teacher's logits."""
        return self.student[self.logits_name], self.teacher[self.logits_name]


def pool_alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Average two maps down to the positions that they share. Tokens that meet an image become a square."""
    if {first.ndim, second.ndim} == {3, 4}:
        first, second = _as_image(first), _as_image(second)
    if first.ndim != second.ndim:
        first, second = first.flatten(2), second.flatten(2)
    size = tuple(map(min, first.shape[2:], second.shape[2:]))
    return _pool(first, size), _pool(second, size)


def _pool(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == size else getattr(F, f"adaptive_avg_pool{len(size)}d")(maps, size)


def _as_image(maps: Tensor) -> Tensor:
    """Arrange tokens in a square. Those before the last square number are class tokens, and are dropped."""
    side = math.isqrt(maps.shape[2])
    return maps if maps.ndim == 4 else maps[..., -side * side :].unflatten(2, (side, side))


class DistillationMethod(Options):
    """A way to learn from a teacher. Its fields are its options."""

    weight: float = Field(default=1.0, ge=0)
    """The factor on the method's own loss."""
    temperature: float = Field(default=4.0, gt=0)

    taps: ClassVar[DefaultTaps] = "none"
    """The features that the method reads unless the caller names others."""
    before_relu: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False
    needs_taps: ClassVar[bool] = True
    on_classes: ClassVar[bool] = False
    """Whether the first output is taken for logits where no output is known to hold any."""

    def check(self, paired: PairedBatch) -> None:
        """Refuse a pair of models that the method cannot work on."""

    def adapter(self, pair: FeaturePair) -> nn.Module:
        """Build the module that is trained beside the student for one pair of features, and then dropped."""
        return nn.Identity()

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        """Return all the terms of the loss. `given` holds the loss on the labels, if there are any."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """The name of the method's term in the loss."""
        return type(self).__name__

    def soft_targets(self, paired: PairedBatch) -> Tensor:
        """Average `kd` on logits and 1 - R² on other outputs.

        For a detector, return its damage instead, in which the objects outweigh the background.
        """
        if paired.outputs.finds_objects:
            return paired.outputs.damage(paired.student, paired.teacher)
        kinds = paired.outputs.kinds
        values: dict[str, Kind] = {name: kind for name, kind in kinds.items() if kind != "logits"}
        errors = replace(paired.outputs, kinds=values).errors(paired.student, paired.teacher)
        parts = [
            losses.kd(paired.student[name], paired.teacher[name], self.temperature)
            if kind == "logits"
            else errors[name].mean()
            for name, kind in kinds.items()
        ]
        return torch.stack(parts).mean()


class FeatureMethod(DistillationMethod):
    """Adds a loss on features to the loss on the labels. Without labels, the teacher's outputs stand in."""

    soft_weight: float = Field(default=0.0, ge=0)
    """The factor on `kd`. Without labels, 0 counts as 1."""

    taps: ClassVar[DefaultTaps] = "stages"

    def compare(self, pair: FeaturePair, adapter: nn.Module) -> Tensor:
        """Return the loss on one pair of features."""
        raise NotImplementedError

    def terms(self, paired: PairedBatch, adapters: nn.ModuleList, given: Terms) -> Terms:
        terms = self.output_terms(paired, given)
        return terms | {self.name: self.weight * self.feature_loss(paired, adapters)}

    def feature_loss(self, paired: PairedBatch, adapters: nn.ModuleList) -> Tensor:
        """Sum the loss over the pairs of features."""
        return torch.stack(list(map(self.compare, paired.pairs, adapters))).sum()

    def output_terms(self, paired: PairedBatch, given: Terms) -> Terms:
        """Return the terms on the outputs, which train the layers after the last tap."""
        weight = self.soft_weight if given else self.soft_weight or 1.0
        return given | {"outputs": weight * self.soft_targets(paired)} if weight else given
