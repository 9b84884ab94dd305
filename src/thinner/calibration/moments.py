"""Second moments of a stream of rows, and of what a layer reads and how much its output matters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinner.core.linalg import damp, definite  # noqa: F401

_BLOCK = 768


class Gram:
    """Weighted running sums of rows and of their outer products. Memory does not grow with the rows."""

    def __init__(self, size: int, like: Tensor) -> None:
        self.rows, self._mass = like.new_zeros(2, dtype=torch.float64)
        self._total = like.new_zeros(size, dtype=torch.float64)
        self._upper = like.new_zeros(size, size, dtype=torch.promote_types(like.dtype, torch.float32))

    @property
    def sums(self) -> list[Tensor]:
        """The tensors that add up across processes."""
        return [self.rows, self._mass, self._total, self._upper]

    def add(self, rows: Tensor, weight: float, ones: Tensor | None = None) -> None:
        """Take in rows. If each is a weighted sum of inputs, `ones` holds the same sums of the constant 1."""
        rows = rows.to(self._upper.dtype)
        ones = torch.ones_like(rows[:, 0]) if ones is None else ones.to(rows.dtype)
        self.rows += len(rows)
        self._mass += ones.square().sum() * weight
        self._total += ones @ rows * weight
        for start in range(0, rows.shape[1], _BLOCK):  # the blocks on and above the diagonal are enough
            stop = start + _BLOCK
            self._upper[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:], alpha=weight)

    def scatter(self, *, centred: bool) -> tuple[Tensor, Tensor]:
        """The mean, or zeros if not `centred`, and the sum of outer products about it."""
        mean = (self._total / self._mass.clamp(min=1e-30) * centred).to(self._upper.dtype)
        upper = self._upper.triu()
        scatter = upper.add_(upper.triu(1).T)
        scatter.diagonal().mul_(1 + 1000 * torch.finfo(scatter.dtype).eps)  # more than rounding can take away
        return mean, scatter.addr_(mean, mean, alpha=-float(self._mass))


@dataclass(frozen=True, eq=False)
class Moments:
    """All that is known of a layer's data. Changing its weight by D does the damage trace(G D A D^T)."""

    mean: Tensor
    """The mean input, or zeros where the layer's output cannot be shifted."""
    inputs: Tensor
    """A: the covariance of the inputs about `mean`, damped."""
    gradients: Tensor
    """G: the second moment of the gradient at the output, summed over positions, damped.

    A table's is too large for more than its diagonal, and is a vector.
    """

    def of(self, rows: Tensor, columns: Tensor) -> "Moments":
        """The moments of some outputs and inputs."""
        gradients = self.gradients[rows]
        gradients = gradients[:, rows] if gradients.ndim == 2 else gradients
        return Moments(self.mean[columns], self.inputs[columns][:, columns], gradients)

    def damage(self, change: Tensor) -> float:
        """The damage of adding `change` to the weight."""
        return float(((self.gradients @ change) * (change @ self.inputs)).sum())
