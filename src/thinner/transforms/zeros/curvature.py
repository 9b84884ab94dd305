"""Finding the sparse weight with the least damage, by the alternating direction method (ADMM).

The damage of a change D is trace(G D A D^T), for the second moments A of a layer's inputs and G of the
gradients at its outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

Keep: TypeAlias = Callable[[Tensor, int], Tensor]
"""A function from a matrix of scores and a count to a mask."""

_FIRST_RHO, _LAST_RHO = 0.06, 1.2
"""How strongly the dense and the sparse iterate attract each other, where the mean curvature is 1."""


class KroneckerFactor(NamedTuple):
    """A or G, as diag(scale) basis diag(values) basis^T diag(scale). Without a basis, only its diagonal."""

    scale: Tensor
    values: Tensor
    basis: Tensor | None

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        """Decompose a positive definite matrix."""
        scale = matrix.diagonal().sqrt()
        values, basis = torch.linalg.eigh(matrix / scale / scale[:, None])
        return cls(scale, values.clamp(min=1e-6), basis)

    @classmethod
    def diagonal(cls, scale: Tensor) -> Self:
        """Represent diag(scale^2)."""
        return cls(scale, torch.ones_like(scale), None)


@dataclass(frozen=True)
class Curvature:
    """The factors G and A. Their Kronecker product is diagonal in their eigenbases, and cheap to invert."""

    outputs: KroneckerFactor
    inputs: KroneckerFactor

    @property
    def scale(self) -> Tensor:
        """For each weight, the root of the damage of changing it alone by 1."""
        return self.outputs.scale[:, None] * self.inputs.scale

    @property
    def work(self) -> int:
        """The multiply-accumulates of one iteration."""
        sides = self.outputs, self.inputs
        rotated = sum(len(side.scale) for side in sides if side.basis is not None)
        return 2 * len(self.outputs.scale) * len(self.inputs.scale) * rotated

    def damage(self, change: Tensor) -> float:
        """Compute the damage of adding `change` to the weight."""
        return float((self._rotated(change * self.scale).square() * self._values()).sum())

    def sparsest(self, weight: Tensor, keep: Keep, count: int, iterations: int) -> Tensor:
        """Search for the matrix with `count` nonzero weights that is closest to `weight`.

        A dense iterate takes the least damage near a sparse one, which takes the largest weights near the
        dense one. The count falls over the first third, and the penalty rho on their gap grows throughout.
        """
        goal, values = weight * self.scale, self._values()
        sparse, dual = goal, torch.zeros_like(goal)
        for index, rho in enumerate(np.geomspace(_FIRST_RHO, _LAST_RHO, iterations).tolist(), 1):
            spare = int((goal.numel() - count) * max(1 - 3 * index / iterations, 0) ** 3)
            dense = goal + self._filtered(sparse - dual / rho - goal, rho / (values + rho))
            target = dense + dual / rho
            sparse = target.where(keep(target.square(), count + spare), 0)
            dual = (target - sparse).mul_(rho)
        return self._refined(goal, sparse, min(iterations // 3, 20)).div_(self.scale)

    def _refined(self, goal: Tensor, sparse: Tensor, iterations: int) -> Tensor:
        """Refine the weights that are kept by conjugate gradients."""
        values, gone = self._values(), sparse == 0
        direction = residual = self._filtered(goal - sparse, values).masked_fill_(gone, 0)
        size = residual.square().sum()
        for _ in range(iterations):
            product = self._filtered(direction, values).masked_fill_(gone, 0)
            step = (size / (direction * product).sum()).nan_to_num(0.0, 0.0, 0.0)
            sparse, residual = sparse + step * direction, residual - step * product
            before, size = size, residual.square().sum()
            direction = residual + (size / before).nan_to_num(0.0, 0.0, 0.0) * direction
        return sparse

    def _values(self) -> Tensor:
        return self.outputs.values[:, None] * self.inputs.values

    def _rotated(self, matrix: Tensor, *, back: bool = False) -> Tensor:
        if (left := self.outputs.basis) is not None:
            matrix = (left if back else left.T) @ matrix
        if (right := self.inputs.basis) is not None:
            matrix = matrix @ (right.T if back else right)
        return matrix

    def _filtered(self, matrix: Tensor, factors: Tensor) -> Tensor:
        return self._rotated(self._rotated(matrix) * factors, back=True)
