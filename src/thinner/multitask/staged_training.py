"""Training tasks in stages that share one budget of steps, with higher learning rates for new parts."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from thinner.calibration.sample import draw
from thinner.core.batches import Batch, read_batches
from thinner.core.errors import DataError
from thinner.core.state import evaluating, sandbox
from thinner.core.torch_private import AnyBatchNorm
from thinner.multitask.backbone import Backbone
from thinner.multitask.wrappers import AddedPart
from thinner.training import Hook, Trainer, TrainingOptions, TrainingSummary, check_repeatable
from thinner.training.labels import Loss, Task
from thinner.training.optimizer import FRESH_RATE

SAMPLES = 512
"""How many of a task's samples are looked at before training."""
_STALE = 1e-3
"""The most that the first half of a run may weigh in BatchNorm's running statistics at its end."""


@dataclass
class StagedTraining:
    """The data and the settings of a run, and the summaries of its stages so far."""

    backbone: Backbone
    data: Iterable[Any]
    settings: TrainingOptions
    loss: Loss | None
    hooks: Sequence[Hook] = ()
    """The hooks of every stage."""
    stages: list[TrainingSummary] = field(default_factory=list)

    def run(
        self,
        model: nn.Module,
        heads: Iterable[nn.Module],
        *,
        during: tuple[float, float] = (0, 1),
        rate: float | None = None,
        hooks: Sequence[Hook] = (),
        train_mode: bool = True,
    ) -> None:
        """Train from one share of the steps to another. The user's learning rate overrides `rate`."""
        settings = self.settings
        first, last = (round(share * settings.steps) for share in during)
        rate = settings.learning_rate or rate or self.backbone.rate
        rates = {p: FRESH_RATE for head in heads for p in head.parameters()}
        for module in model.modules():
            if isinstance(module, AddedPart):
                rates |= dict.fromkeys(module.parameters(), module.rate or rate)

        stage: dict[str, Any] = {"steps": last - first, "seed": settings.seed + first}
        if settings.channels_last is not False:
            stage["channels_last"] = self.backbone.channels_last
        if settings.checkpoint and first:  # a finished stage leaves no file, and is run again
            stage["checkpoint"] = settings.checkpoint.with_name(f"{settings.checkpoint.name}.{first}")
        if last > first:
            trainer = Trainer(self.data, settings, self.backbone.model).with_options(**stage)
            hooks = [*self.hooks, *hooks]
            with _faster_norm_statistics(model, settings.steps):
                summary = trainer.train(
                    model, hooks, loss=self.loss, rate=rate, rates=rates, train_mode=train_mode
                )
            self.stages.append(summary)

    @property
    def summary(self) -> TrainingSummary:
        """The summary of all the stages as one run."""
        steps, seconds = self.settings.steps, sum(stage.seconds for stage in self.stages)
        return self.stages[-1].model_copy(update={"steps": steps, "kept_step": steps, "seconds": seconds})


@contextmanager
def _faster_norm_statistics(model: nn.Module, steps: int) -> Iterator[None]:
    """Raise any BatchNorm's momentum that is too low to reach a new domain within `steps`."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, AnyBatchNorm)}
    try:
        for norm, momentum in norms.items():
            norm.momentum = max(momentum or 0, 1 - _STALE ** (2 / steps))
        yield
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum


def labelled_sample(model: nn.Module, data: Iterable[Any], seed: int, what: str) -> list[Batch]:
    """Draw batches from all along the data, and refuse data without labels."""
    check_repeatable(data, 1)
    first = next(read_batches(model, data))
    if first.labels is None:
        raise DataError(f"The data of {what} has no labels. Pass (inputs, labels) batches.")
    with sandbox(model):
        sample = draw(model, data, SAMPLES, seed)
    batches = sample.fitting + sample.unseen
    return [batch for batch in batches if batch.labels is not None] or [first]


def check_labels(model: nn.Module, loss: Loss, batches: Iterable[Batch], task: str) -> None:
    """Refuse labels that do not fit a task's head."""
    try:
        with sandbox(model), evaluating(model):
            for batch in batches:
                Task(model, loss).check(batch)
    except DataError as error:
        raise DataError(f"In the task {task!r}: {error}") from error
