"""One training loop. Methods plug into it, or into the user's own loop, as hooks."""

from thinner.training.hooks import Hook, Run, Terms
from thinner.training.loop import NonFiniteError, fit
from thinner.training.optimizer import Soap
from thinner.training.options import TrainingOptions, TrainingSummary
from thinner.training.stream import check_repeatable
from thinner.training.trainer import Trainer

__all__ = [
    "Hook",
    "NonFiniteError",
    "Run",
    "Soap",
    "Terms",
    "Trainer",
    "TrainingOptions",
    "TrainingSummary",
    "check_repeatable",
    "fit",
]
