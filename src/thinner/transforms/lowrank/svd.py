"""Low-rank factorization by a singular value decomposition that is weighted by the data."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from thinner.graph.costs import Stage
from thinner.graph.layers import Window
from thinner.registry import register
from thinner.transforms.lowrank.form import Factorization, balance, pointwise, principal, root


@register("svd", "factorization", paper="Eckart and Young, 1936", needs=("data",))
class LowRank(Factorization):
    """Replace W x + b by U (V x) + b, from a truncated singular value decomposition.

    The decomposition is of G^(1/2) W A^(1/2), where A is the covariance of the layer's inputs and G the
    second moment of the gradient at its output. With both the identity, that is the plain SVD. The damage
    of a rank is the sum of the squared singular values that it drops. A convolution becomes a thinner one
    followed by a 1x1 or, where that does less damage, a k x 1 followed by a 1 x k.
    """

    label = "rank"

    @staticmethod
    def stages(whole: Stage, rank: int) -> list[Stage]:
        return [Stage(whole.window, whole.inputs, rank), Stage(pointwise(whole.window), rank, whole.outputs)]

    @cached_property
    def _decomposition(self) -> tuple[Tensor, Tensor, Tensor]:
        """The spectrum, the vectors and the whitening, on whichever side of the weight is narrower."""
        w, a, g = self.weight, self.moments.inputs, self.moments.gradients
        side, far, w = (root(g), a, w) if self._narrows else (root(a), g, w.T)
        whitened = side.T @ w
        return *principal((whitened @ far if far.ndim == 2 else whitened * far) @ whitened.T), side

    @property
    def _narrows(self) -> bool:
        return self.weight.shape[0] <= self.weight.shape[1] and self.moments.gradients.ndim == 2

    @property
    def lost(self) -> Tensor:
        return self._decomposition[0]

    def factors(self, rank: int) -> Sequence[Tensor]:
        _, vectors, side = self._decomposition
        project = side @ vectors[:, :rank]
        restore = torch.linalg.solve_triangular(side.T, vectors[:, :rank], upper=True)
        if self._narrows:
            return balance(project.T @ self.weight, restore)
        return balance(restore.T, self.weight @ project)

    def product(self, factors: Sequence[Tensor]) -> Tensor:
        return factors[1] @ factors[0]


class TableRank(LowRank):
    """Shorter rows for a table of tokens, which its lookups and its scores go on sharing."""

    label = "table rank"

    @staticmethod
    def suits(window: Window) -> bool:
        return False

    @classmethod
    def weights(cls, whole: Stage, rank: int) -> int:
        return (whole.outputs + 2 * whole.inputs) * rank
