"""How `sparsify` trains: on the original's outputs if the original knows its task, else on the labels."""

from dataclasses import replace
from typing import Literal, TypeAlias

from torch import Tensor, nn

from thinner.calibration.sample import some_of
from thinner.core.errors import DataError
from thinner.core.state import evaluating, sandbox
from thinner.core.torch_private import AnyBatchNorm
from thinner.core.weights import is_fresh
from thinner.distillation.recovery import imitation, recover
from thinner.pruning import Evidence
from thinner.training import Hook, Trainer, TrainingSummary
from thinner.training.labels import Task, label_loss
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.transforms.zeros.solver import SPARSE_SOFT_WEIGHT

LearnFrom: TypeAlias = Literal["original", "labels"]

_PRUNING_RATE = 0.05
"""A trained model that loses most of its weights on the way has further to go than one that recovers."""
_SAMPLES, _TRAINED = 256, 0.85
"""A model is trained if, on so many samples, its loss is under this share of that on shuffled labels."""


class FineTuning:
    """Trains sparse copies of `evidence.model` in place. Without `learn_from`, it decides what they learn."""

    def __init__(self, trainer: Trainer, evidence: Evidence, learn_from: LearnFrom | None) -> None:
        assert trainer.sample
        self.trainer, self.evidence, self.sample = trainer, evidence, trainer.sample
        self.untrained = _is_untrained(evidence)
        self.on_labels = learn_from == "labels" if learn_from else self.untrained
        if self.on_labels:
            if not evidence.has_labels:
                raise DataError("learn_from='labels' needs labels. Pass batches of (inputs, labels).")
            with sandbox(evidence.model), evaluating(evidence.model):
                Task(evidence.model, evidence.loss or label_loss).check(self.sample.largest_batch)

    @property
    def note(self) -> str:
        """A sentence for the report."""
        target = "the labels" if self.on_labels else "the original's last features and outputs"
        return f"The {self.trainer.options.steps:,} steps trained on {target}; learn_from= chooses."

    def after_pruning(self, model: nn.Module, masks: Hook) -> TrainingSummary:
        """Train a model whose zeros are final. If it learns from the original, the best weights are kept."""
        if self.on_labels:
            return self.while_pruning(model, masks)
        trainer = self.trainer
        if self.untrained and not trainer.options.learning_rate:
            trainer = trainer.with_options(learning_rate=TUNING_RATE)
        return recover(trainer, model, self.evidence.outputs, [masks], soft_weight=SPARSE_SOFT_WEIGHT)

    def while_pruning(self, model: nn.Module, masks: Hook) -> TrainingSummary:
        """Train a model whose zeros the hook changes on the way, so that only its last weights will do."""
        trainer = self.trainer
        rate = FRESH_RATE if self.untrained else _PRUNING_RATE * trainer.scale.share
        if self.on_labels:
            loss = self.evidence.loss or label_loss
            return trainer.train(model, [masks], loss=loss, rate=rate, train_mode=True, imitates=False)
        # Dropout only blurs what the original teaches, but BatchNorm must follow the changes. A detector
        # selects no boxes in train mode, so it stays in eval mode.
        train_mode = not self.sample.pinned and any(isinstance(m, AnyBatchNorm) for m in model.modules())
        hooks = [masks, imitation(trainer, self.evidence.outputs)]
        return trainer.train(model, hooks, rate=rate, train_mode=train_mode)


def _is_untrained(evidence: Evidence) -> bool:
    """Tell whether there are labels that the model is meant to predict, and does not."""
    model, batches = evidence.model, some_of(evidence.batches, _SAMPLES)
    if not evidence.has_labels:
        return False
    if not all(isinstance(batch.labels, Tensor) and batch.size > 1 for batch in batches):
        return is_fresh(model)
    try:
        with sandbox(model), evaluating(model):
            own = sum(float(evidence.loss_on(batch)) for batch in batches)
            shuffled = sum(float(evidence.loss_on(replace(b, labels=b.labels.roll(1, 0)))) for b in batches)
    except DataError:  # labels for another task
        return False
    return own >= _TRAINED * shuffled and bool(evidence.outputs.logits or evidence.loss or is_fresh(model))
