"""Training a copy of a model under a hook: from the original if that knows its task, else from labels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias, get_args

import torch
from torch import Tensor, nn

from thinner.calibration.sample import Sample, some_of
from thinner.core.errors import DataError, ThinnerError
from thinner.core.state import evaluating, freezing, is_fresh, sandbox
from thinner.core.torch_private import AnyBatchNorm
from thinner.distillation.recover import imitation, recover
from thinner.distillation.teach import largest_batch
from thinner.pruning import Evidence
from thinner.strategies.context import FreezeNormStats
from thinner.training import Hook, TrainingOptions, TrainingSummary, fit
from thinner.training.labels import Task, label_loss
from thinner.training.layout import takes_channels_last
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.training.rate_scale import LearningRateScale

Source: TypeAlias = Literal["original", "labels"]

_CHANGING_RATE = 0.05
"""A trained model that loses most of its weights on the way has further to go than one that recovers."""
_SOFT_WEIGHT = 3.0
"""A model that was fitted to the original's outputs is only made worse by matching features alone."""
_JUDGED, _KNOWS = 256, 0.85
"""A model knows its labels if, on so many samples, its loss is under this share of that on others' labels."""


def check_source(learn_from: Any, loss: Any) -> None:
    """Refuse what is neither."""
    if learn_from not in (None, *get_args(Source)):
        raise ThinnerError(f"learn_from is 'original' or 'labels'; got {learn_from!r}.")
    if loss is not None and not callable(loss):
        raise ThinnerError(f"loss is a function (output, labels) -> number; got {loss!r}.")


@dataclass(frozen=True)
class Trainer:
    """Trains in place. The evidence's model is the original."""

    evidence: Evidence
    data: Iterable[Any]
    sample: Sample
    options: TrainingOptions
    source: Source
    untrained: bool
    """Whether the original is yet to learn its labels."""

    @classmethod
    def of(
        cls,
        evidence: Evidence,
        data: Iterable[Any],
        sample: Sample,
        options: TrainingOptions,
        source: Source | None,
    ) -> Self:
        """Decide what to learn from, where the caller has not."""
        untrained = _is_untrained(evidence)
        source = source or ("labels" if untrained else "original")
        if source == "labels" and not evidence.has_labels:
            raise DataError("learn_from='labels' needs labels. Pass batches of (inputs, labels).")
        if source == "labels":
            with sandbox(evidence.model), evaluating(evidence.model):
                Task(evidence.model, evidence.loss or label_loss).check(largest_batch(sample))
        return cls(evidence, data, sample, options, source, untrained)

    @property
    def note(self) -> str:
        """For the report."""
        taught = "the labels" if self.source == "labels" else "the original's last features and outputs"
        return f"The {self.options.steps:,} steps trained on {taught}; learn_from= chooses."

    def polish(self, model: nn.Module, hook: Hook) -> TrainingSummary:
        """Train a model that has its final form. From the original, the best weights on the way are kept."""
        if self.source == "labels":
            return self.train(model, hook)
        evidence, options = self.evidence, dict(self._at(TUNING_RATE))
        with torch.enable_grad(), freezing(model, evidence.graph.protected):
            return recover(
                evidence.model,
                model,
                self.data,
                self.sample,
                evidence.outputs,
                hooks=[hook],
                soft_weight=_SOFT_WEIGHT,
                **options,
            )

    def train(self, model: nn.Module, hook: Hook) -> TrainingSummary:
        """Train a model that the hook changes on the way, so that only its last weights will do."""
        evidence, sample, options = (
            self.evidence,
            self.sample,
            self._at(FRESH_RATE if self.untrained else _CHANGING_RATE),
        )
        hooks, data, labelled = (
            [hook, FreezeNormStats(evidence.graph.protected)],
            self.data,
            self.source == "labels",
        )
        if not labelled:
            hooks.append(imitation(evidence.model, sample, evidence.outputs))
            data = sample.alike(evidence.model, data)
        if options.channels_last is None:
            options = options.model_copy(update={"channels_last": takes_channels_last(model, sample.example)})
        # Dropout only blurs what the original teaches, but BatchNorm must follow the changes. A detector
        # picks nothing in train mode, so it stays out of it.
        follows = not sample.held and any(isinstance(module, AnyBatchNorm) for module in model.modules())
        with torch.enable_grad(), freezing(model, evidence.graph.protected):
            return fit(
                model,
                data,
                options,
                hooks=hooks,
                loss=evidence.loss or label_loss if labelled else None,
                held_out=sample.unseen,
                train_mode=labelled or follows,
                origin=evidence.model,
            )

    def _at(self, rate: float) -> TrainingOptions:
        rate *= (
            1
            if self.untrained
            else LearningRateScale.of(self.evidence.model, self.data, self.sample.example).share
        )
        return self.options.model_copy(update={"learning_rate": self.options.learning_rate or rate})


def _is_untrained(evidence: Evidence) -> bool:
    """Whether there are labels that the model is meant to predict, and it does not."""
    model, batches = evidence.model, some_of(evidence.batches, _JUDGED)
    if not evidence.has_labels:
        return False
    if not all(isinstance(batch.labels, Tensor) and batch.size > 1 for batch in batches):
        return is_fresh(model)
    try:
        with sandbox(model), evaluating(model):
            own = sum(float(evidence.loss_on(batch)) for batch in batches)
            others = sum(float(evidence.loss_on(replace(b, labels=b.labels.roll(1, 0)))) for b in batches)
    except DataError:  # labels for another task
        return False
    return own >= _KNOWS * others and bool(evidence.outputs.logits or evidence.loss or is_fresh(model))
