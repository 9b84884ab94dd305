"""One training loop. Methods plug into it, or into the user's own loop, as hooks."""

from thinner.training.hooks import Hook as Hook
from thinner.training.hooks import Run as Run
from thinner.training.hooks import Terms as Terms
from thinner.training.loop import NonFiniteError as NonFiniteError
from thinner.training.loop import fit as fit
from thinner.training.optimizer import Soap as Soap
from thinner.training.options import TrainingOptions as TrainingOptions
from thinner.training.options import TrainingSummary as TrainingSummary
from thinner.training.stream import check_repeatable as check_repeatable
from thinner.training.trainer import Trainer as Trainer
