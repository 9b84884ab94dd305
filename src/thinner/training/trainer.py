"""The set-up through which every verb trains: it turns a verb's inputs into one call of `fit`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from thinner.calibration.sample import Sample
from thinner.core.batches import Batch, read_batches
from thinner.core.layout import takes_channels_last
from thinner.core.state import copy_on, freezing, seeded
from thinner.core.weights import device_of
from thinner.graph.costs import count_macs
from thinner.training.batchnorm import FreezeNormStats, match_batchnorm
from thinner.training.hooks import Hook
from thinner.training.labels import Loss
from thinner.training.loop import fit
from thinner.training.optimizer import LONGEST_ROTATED, Soap, default_rate
from thinner.training.options import TrainingOptions, TrainingSummary

_WEIGHTS_PER_ROW = 8000
"""The full learning rate needs a row of data in each batch for every so many weights."""


class LearningRateScale(NamedTuple):
    """The default optimizer's settings for tuning a trained model on batches of a given size."""

    share: float
    """The share of the usual learning rate. A large model's gradient on a small batch is mostly noise, and
    full steps along it undo more than they teach."""
    longest: int
    """The longest side of a matrix to rotate. Rotating it takes as long as that many rows of data do."""
    batch_size: int

    @classmethod
    def of(cls, model: nn.Module, data: Iterable[Any], example: Batch) -> Self:
        """Derive the settings from how often the data's first batch uses the model's average weight."""
        with seeded(0):
            batch_size = next(read_batches(model, data)).size
        weights = sum(parameter.numel() for parameter in model.parameters())
        rows = max(count_macs(model, example) * batch_size / example.size / weights, 1)
        longest = int(min(max(2 * rows, 256), LONGEST_ROTATED))
        return cls(min(1, _WEIGHTS_PER_ROW * rows / weights), longest, batch_size)


@dataclass(frozen=True)
class Trainer:
    """Trains the models that a verb makes, with the data and the options that the verb was given."""

    data: Iterable[Any]
    options: TrainingOptions
    original: nn.Module
    """The model that the verb started from. Training takes place on its device."""
    sample: Sample | None = None
    """The calibration sample of `data`. Its held-out rows are not trained on, and its example shows whether
    images can be fed channels last."""
    protected: Collection[str] = ()
    """The names of the parameters and buffers that must not change."""

    def on(self, device: torch.device | None) -> Self:
        """Return a trainer that works on `device`. Models go there to be trained, and come back."""
        original = copy_on(self.original, device)
        return replace(self, original=original, sample=self.sample and self.sample.on_device_of(original))

    def with_options(self, **changes: Any) -> Self:
        """Return a trainer with other values for some TrainingOptions, such as one stage's `steps`."""
        return replace(self, options=TrainingOptions(**self.options.model_dump(exclude_unset=True) | changes))

    @cached_property
    def scale(self) -> LearningRateScale:
        """How boldly the original can be tuned on this data."""
        assert self.sample
        return LearningRateScale.of(self.original, self.data, self.sample.example)

    def train(
        self,
        model: nn.Module,
        hooks: Sequence[Hook] = (),
        *,
        loss: Loss | None = None,
        rate: float | None = None,
        rates: Mapping[nn.Parameter, float] | None = None,
        longest: int = LONGEST_ROTATED,
        train_mode: bool = False,
        match_norms: bool = False,
        imitates: bool = True,
        derived: bool = True,
        score: Callable[[nn.Module], float] | None = None,
        may_undo: bool = True,
        vary: Callable[[Batch], Batch] | None = None,
    ) -> TrainingSummary:
        """Train `model` in place. An optimizer or a learning rate in the options overrides the defaults.

        `rates` replaces `rate` for some parameters, such as new layers'. `longest` goes to `Soap`, and
        `match_norms` begins with `match_batchnorm`. If a hook `imitates` the original, the data is read as
        the sample was, for instance with the original's answers as a generator's targets. A checkpoint knows
        a `derived` model by the original. The other arguments are those of `fit`.
        """
        options, sample, data = self.options, self.sample, self.data
        rate = options.learning_rate or rate
        if train_mode and self.protected:
            hooks = [*hooks, FreezeNormStats(self.protected)]
        if sample and imitates:
            data = sample.prepare(self.original, data)
        with _moved(model, device_of(self.original)), freezing(model, self.protected):
            if sample and match_norms:
                match_batchnorm(model, sample.fitting)
            if sample and options.channels_last is not False:
                faster = all(takes_channels_last(each, sample.example) for each in (model, self.original))
                options = options.model_copy(update={"channels_last": faster})
            if options.optimizer is None:
                soap = partial(_soap, rate or default_rate(model), rates or {}, longest)
                options = options.model_copy(update={"optimizer": soap})
            return fit(
                model,
                data,
                options,
                hooks=hooks,
                loss=loss,
                score=score,
                may_undo=may_undo,
                held_out=sample.with_reserved.unseen if sample else (),
                train_mode=train_mode,
                origin=self.original if derived else None,
                vary=vary,
            )


def _soap(
    rate: float, rates: Mapping[nn.Parameter, float], longest: int, parameters: list[nn.Parameter]
) -> Soap:
    groups = defaultdict(list)
    for parameter in parameters:
        groups[rates.get(parameter, rate)].append(parameter)
    return Soap([{"params": members, "lr": lr} for lr, members in groups.items()], rate, longest=longest)


@contextmanager
def _moved(model: nn.Module, device: torch.device) -> Iterator[None]:
    home = device_of(model)
    if home == device:
        yield
        return
    try:
        model.to(device)
        yield
    finally:
        model.to(home)
