"""Estimating, without labels, how many points of its task's metric a model has lost.

For classes that is the original's probability for its own answer, less its probability for the new answer.
If those probabilities are true, it is the expected loss of accuracy. Any other output loses in proportion to
its damage, and a point is the damage that its users would just notice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from thinner.calibration.backward import temperature
from thinner.core.outputs import Kind, divergence


class Rule(NamedTuple):
    """What counts as one point for some kind of output."""

    point: str
    damage: float | None = None
    """The damage of one point. Classes have none, as their answers are counted."""
    fewest: int = 8
    """The samples that it takes to tell one point from none."""


CLASSES = Rule("a point of accuracy", fewest=100)
TOKENS = Rule("1% of perplexity", 0.01)
VECTORS = Rule("a cosine of 0.99", 0.02)
IMAGES = Rule("an error 30 dB under the image's variance", 0.001)
VALUES = Rule("0.01 of R²", 0.01)

_VOCABULARY, _FEATURES = 256, 32
"""From so many columns, a sequence of logits predicts tokens, and values are features."""
_MANY_ROWS = 16
"""With so many predictions in a sample, few samples are enough."""
_NOISE, _NOISY_ROWS = 0.3, 4096


class Drop(BaseModel):
    """The estimated loss of quality, in points."""

    points: float
    standard_error: float
    point: str
    """What one point is."""

    @property
    def at_most(self) -> float:
        """The estimate plus half its standard error, which is what has to stay within a limit."""
        return self.points + self.standard_error / 2

    def __str__(self) -> str:
        return f"{self.points:.2f} ± {self.standard_error:.2f}"


def rule_for(kind: Kind, output: Tensor, samples: int) -> Rule:
    """Return the rule for one output of so many samples, as `Outputs.select` gives it."""
    if kind == "logits":
        rows = output.shape[:-1].numel()
        if rows > samples and output.ndim < 4 and output.shape[-1] >= _VOCABULARY:
            return TOKENS
        return CLASSES if rows < _MANY_ROWS * samples else CLASSES._replace(fewest=VALUES.fewest)
    if kind != "values" or output.ndim < 2:
        return VALUES
    if output.shape[1 if output.ndim > 3 else -1] >= _FEATURES:
        return VECTORS
    return IMAGES if output.ndim > 3 else VALUES


def regrets(got: Tensor, want: Tensor) -> Tensor:
    """Return the points that each row of logits loses.

    >>> want = torch.tensor([[0.7, 0.3], [0.6, 0.4]]).log()
    >>> regrets(torch.tensor([[1.0, 0.0], [0.0, 1.0]]), want).round().tolist()
    [0.0, 20.0]
    """
    believed = want.softmax(-1)
    return 100 * (believed.amax(-1) - believed.gather(-1, got.argmax(-1, keepdim=True))[..., 0])


def points_per_damage(rule: Rule, outputs: Sequence[Tensor]) -> float:
    """Return about how many points a model loses for each unit of softened damage.

    That depends on how close the original's decisions are, so it is tried on its logits with some noise.
    """
    if rule.damage:
        return 1 / rule.damage
    rows = torch.cat([y.flatten(0, -2).cpu() for y in outputs if y.shape[-1] == outputs[0].shape[-1]])
    generator = torch.Generator().manual_seed(0)
    rows, soft = rows[torch.randint(len(rows), (_NOISY_ROWS,), generator=generator)], temperature(rows)
    noisy = rows + _NOISE * soft * torch.randn(rows.shape, generator=generator)
    return float(regrets(noisy, rows).mean() / divergence(noisy / soft, rows / soft))
