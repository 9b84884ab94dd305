"""Winning accuracy back after compression, by training the smaller model to copy its original."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from thinner.calibration.agreement import agreements
from thinner.core.batches import Batch
from thinner.core.digests import digest_of
from thinner.core.outputs import Outputs, outputs_on
from thinner.distillation.distiller import Distiller, HeldOutScore
from thinner.distillation.features import Recovery
from thinner.distillation.stagewise import StagewiseDistiller, StagewiseRecovery
from thinner.training import Hook, Trainer, TrainingSummary
from thinner.training.augment import augmented
from thinner.training.hooks import Terms
from thinner.training.optimizer import TUNING_RATE

_ROUNDED_RATE = 1e-3
_INTACT_RATE = 0.1
"""The share of the learning rate for a model that lost only positions, and whose weights are still good."""
_FULL_BATCH, _SMALL_BATCH = 128, 32
"""A refitted model is near its best, where noise harms. Its rate follows the batch between these sizes."""


def recover(
    trainer: Trainer,
    model: nn.Module,
    outputs: Outputs,
    hooks: Sequence[Hook] = (),
    *,
    soft_weight: float | None = None,
    by_positions: float = 0.0,
    refitted: bool = False,
) -> TrainingSummary:
    """Train `model` in place to copy the trainer's original, and keep the weights with the least damage.

    The damage is taken on held-out data, and labels are not used. `soft_weight` is the factor on the loss
    between the outputs, beside that between the last features. `by_positions` is the share of the damage
    that a lower resolution or fewer tokens did. A model that was `refitted` from the original learns block
    by block at first, unless it lost positions: its features are then rightly not the original's.
    """
    assert trainer.sample
    distiller = imitation(trainer, outputs, soft_weight, same_positions=not by_positions, by_stage=refitted)
    most = max(trainer.scale.batch_size, _SMALL_BATCH) / _FULL_BATCH if refitted else 1
    return trainer.train(
        model,
        [distiller, *hooks],
        rate=TUNING_RATE * min(trainer.scale.share * _INTACT_RATE**by_positions, most),
        longest=trainer.scale.longest,
        match_norms=True,
        score=HeldOutScore(distiller, trainer.sample.held_out),
        vary=augmented if trainer.options.augment else None,
    )


def recover_rounded(trainer: Trainer, simulation: nn.Module, outputs: Outputs) -> TrainingSummary:
    """Train a quantized file's simulation to copy the trainer's original: quantization-aware training.

    Its parameters count in steps of their grids, so the caller's optimizer and rate do not apply.
    """
    assert trainer.sample
    held_out, checkpoint = trainer.sample.held_out, trainer.options.checkpoint
    shapes = digest_of([list(parameter.shape) for parameter in simulation.parameters()])
    trainer = trainer.with_options(
        optimizer=partial(torch.optim.Adam, lr=_ROUNDED_RATE, eps=1e-12),
        precision="no",
        channels_last=False,
        checkpoint=checkpoint and f"{checkpoint}.rounded-{shapes}",
    )

    def score(model: nn.Module) -> float:
        return agreements(trainer.original, [model], held_out, outputs)[0].damage

    vary = augmented if trainer.options.augment else None
    return trainer.train(simulation, [_CopyOutputs(trainer.original, outputs)], score=score, vary=vary)


class _CopyOutputs(Hook):
    def __init__(self, original: nn.Module, outputs: Outputs) -> None:
        self.original, self.outputs = original, outputs

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        wanted = outputs_on(self.original, [batch])[0]
        return {"damage": self.outputs.damage(*(self.outputs.select(y, batch) for y in (output, wanted)))}


def imitation(
    trainer: Trainer,
    outputs: Outputs,
    soft_weight: float | None = None,
    *,
    same_positions: bool = True,
    by_stage: bool = False,
) -> Distiller:
    """Make the hook by which a changed copy learns the last features and the outputs of its original."""
    assert trainer.sample
    batch = trainer.sample.largest_batch
    logits = outputs.counted(outputs_on(trainer.original, [batch])[0]).get(outputs.logits or "")
    options: dict[str, Any] = {}
    if outputs.finds_objects or (logits is not None and logits.ndim > 2):
        # The last features are mostly background in an image, and a few outliers in a text.
        options = {"soft_weight": 1.0, "temperature": 1.0}
    elif not same_positions and logits is not None:
        options = {"soft_weight": 1.0, "pooled": True}
    if soft_weight:
        options["soft_weight"] = soft_weight
    if by_stage and same_positions:
        return StagewiseDistiller(trainer.original, batch, StagewiseRecovery(**options), outputs=outputs)
    return Distiller(trainer.original, batch, Recovery(**options), outputs=outputs)
