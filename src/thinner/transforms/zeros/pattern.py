"""Sparsity patterns: single weights, blocks, or N:M. Scores and masks are (outputs, inputs, *kernel)."""

import re
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from thinner.core.errors import ThinnerError


@dataclass(frozen=True)
class Pattern:
    """Blocks of `rows` outputs by `columns` inputs, at one position of a kernel. By default, lone weights."""

    rows: int = 1
    columns: int = 1

    @property
    def unit(self) -> int:
        """Weights are kept in multiples of this."""
        return self.rows * self.columns

    @property
    def sparsity(self) -> float | None:
        """The only sparsity that the pattern has, if it has only one."""
        return None

    def divides(self, outputs: int, inputs: int) -> bool:
        """Tell whether the pattern tiles a layer of this size."""
        return outputs % self.rows == 0 and inputs % self.columns == 0

    def pool(self, scores: Tensor) -> Tensor:
        """Sum the scores within each unit, and flatten them."""
        if self.unit == 1:
            return scores.flatten()
        return scores.unflatten(1, (-1, self.columns)).sum(2).unflatten(0, (-1, self.rows)).sum(1).flatten()

    def keep(self, scores: Tensor, count: int) -> Tensor:
        """Return the mask of the `count` weights that score highest."""
        shape = (len(scores) // self.rows, scores.shape[1] // self.columns, *scores.shape[2:])
        units = highest(self.pool(scores), count // self.unit).view(shape)
        if self.unit == 1:
            return units
        return units.repeat_interleave(self.rows, 0).repeat_interleave(self.columns, 1)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


@dataclass(frozen=True, kw_only=True)
class NOfM(Pattern):
    """Keeps `n` of every `columns` consecutive inputs, as sparse tensor cores take them."""

    n: int

    @property
    def unit(self) -> int:
        return 1

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.columns

    def keep(self, scores: Tensor, count: int) -> Tensor:
        """Keep the best n of each group. A larger count adds to those, and a smaller one takes from them."""
        groups = scores.unflatten(1, (-1, self.columns))
        best = groups.topk(self.n, 2, sorted=False).indices
        mask = torch.zeros_like(groups, dtype=torch.bool).scatter_(2, best, True).flatten(1, 2)
        more = count - scores.numel() * self.n // self.columns
        if more == 0:
            return mask
        scores = scores.nan_to_num()
        scores = scores.masked_fill(mask, inf) if more > 0 else scores.masked_fill(~mask, -inf)
        return highest(scores.flatten(), count).view(scores.shape)

    def __str__(self) -> str:
        return f"{self.n}:{self.columns}"


def read_pattern(text: str | None) -> Pattern:
    """Read a pattern: None for single weights, "2:4" for N:M, or "4x1" for blocks."""
    if text is None:
        return Pattern()
    if match := re.fullmatch(r"([1-9]\d*) ?([:x]) ?([1-9]\d*)", str(text).lower()):
        first, second = int(match[1]), int(match[3])
        if match[2] == "x":
            return Pattern(first, second)
        if first < second:
            return NOfM(columns=second, n=first)
    raise ThinnerError(
        f"pattern={text!r} is not valid. Write '2:4' to keep 2 of every 4 inputs, or '4x1' for blocks of "
        "4 outputs by 1 input."
    )


def highest(scores: Tensor, count: int) -> Tensor:
    """Return the mask of exactly `count` of the highest in a row of scores."""
    chosen = scores.topk(count, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, chosen, True)
