"""One run of our own loop with a teacher, scored on held-out data."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from thinner.calibration.sample import Sample
from thinner.core.batches import Batch
from thinner.distillation.distiller import Distiller
from thinner.distillation.scoring import HeldOutScore
from thinner.training import Hook, TrainingOptions, TrainingSummary, fit
from thinner.training.labels import Loss
from thinner.training.layout import takes_channels_last


def largest_batch(sample: Sample) -> Batch:
    """The example from which adapters start."""
    return max(sample.fitting, key=lambda batch: batch.size)


def teach(
    distiller: Distiller,
    student: nn.Module,
    data: Iterable[Any],
    sample: Sample,
    options: TrainingOptions,
    *,
    loss: Loss | None,
    train_mode: bool,
    hooks: Sequence[Hook] = (),
    may_undo: bool = True,
    derived: bool = True,
) -> TrainingSummary:
    """Train `student` in place, and leave it with the weights that scored best on held-out data.

    Without `may_undo`, those that it started with do not compete. A `derived` student was made from
    its teacher.
    """
    if options.channels_last is None:
        faster = all(takes_channels_last(model, sample.example) for model in (student, distiller.teacher))
        options = options.model_copy(update={"channels_last": faster})
    return fit(
        student,
        data,
        options,
        hooks=[distiller, *hooks],
        loss=loss,
        score=HeldOutScore(distiller, sample.held_out, loss),
        may_undo=may_undo,
        held_out=sample.unseen,
        train_mode=train_mode,
        origin=distiller.teacher if derived else None,
    )
