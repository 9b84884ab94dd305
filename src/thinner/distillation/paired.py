"""What a distillation method sees of one batch: both models' outputs and features, in one layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.outputs import Outputs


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
