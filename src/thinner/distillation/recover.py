"""Winning accuracy back by training a compressed model to copy its original."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from thinner.calibration.sample import Sample
from thinner.core.outputs import Outputs, outputs_on
from thinner.core.state import freezing
from thinner.distillation import Distiller
from thinner.distillation.features import Recovery
from thinner.distillation.teach import largest_batch, teach
from thinner.training import Hook, TrainingOptions, TrainingSummary
from thinner.training.batchnorm import match_batchnorm
from thinner.training.optimizer import TUNING_RATE, Soap
from thinner.training.rate_scale import LearningRateScale


def recover(
    original: nn.Module,
    small: nn.Module,
    data: Iterable[Any],
    sample: Sample,
    outputs: Outputs,
    *,
    steps: int,
    seed: int,
    checkpoint: str | Path | None = None,
    hooks: Sequence[Hook] = (),
    soft_weight: float | None = None,
    **training: Any,
) -> TrainingSummary:
    """Train `small` in place, and leave it with the weights that had the least damage on held-out data.

    Labels are not used. `training` holds further fields of TrainingOptions.
    """
    stride = LearningRateScale.of(original, data, sample.example)
    training = {"learning_rate": TUNING_RATE * stride.share, "checkpoint": checkpoint} | training
    if not training.get("optimizer"):
        training["optimizer"] = partial(Soap, lr=training["learning_rate"], longest=stride.longest)
    options = TrainingOptions(steps=steps, seed=seed, **training)
    with freezing(small, ()):
        match_batchnorm(small, sample.fitting)
    return teach(
        imitation(original, sample, outputs, soft_weight),
        small,
        sample.alike(original, data),
        sample,
        options,
        loss=None,
        train_mode=False,
        hooks=hooks,
    )


def imitation(
    original: nn.Module, sample: Sample, outputs: Outputs, soft_weight: float | None = None
) -> Distiller:
    """The hook by which a changed copy learns from its original. `soft_weight` is that of the outputs."""
    batch = largest_batch(sample)
    logits = outputs.counted(outputs_on(original, [batch])[0]).get(outputs.logits or "")
    # The last features are mostly background in an image, and a few outliers in a text.
    dense = outputs.finds_objects or (logits is not None and logits.ndim > 2)
    options = {"soft_weight": 1.0, "temperature": 1.0} if dense else {}
    method = Recovery(**options | ({"soft_weight": soft_weight} if soft_weight else {}))
    return Distiller(original, batch, method, outputs=outputs)
