"""How boldly a trained model can be tuned on the caller's batches."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from thinner.core.batches import Batch, read_batches
from thinner.core.state import seeded
from thinner.graph.cost.counts import count_macs

_WEIGHTS_A_ROW = 8000
"""Full steps need a row of data in each batch for every so many weights."""


class LearningRateScale(NamedTuple):
    """The default optimizer's settings for a model and a size of batch."""

    share: float
    """Of the usual learning rate. A large model's gradient on a small batch is mostly noise, and full steps
    along it undo more than they teach."""
    longest: int
    """The longest side of a matrix to rotate, which takes as long as so many rows of data do."""

    @classmethod
    def of(cls, model: nn.Module, data: Iterable[Any], example: Batch) -> "LearningRateScale":
        """From how often the average weight is used in the data's first batch."""
        with seeded(0):
            size = next(read_batches(model, data)).size
        weights = sum(parameter.numel() for parameter in model.parameters())
        rows = max(count_macs(model, example) * size / example.size / weights, 1)
        return cls(min(1, _WEIGHTS_A_ROW * rows / weights), int(min(max(2 * rows, 256), 1024)))
