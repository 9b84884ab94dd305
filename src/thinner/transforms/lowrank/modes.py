"""What the tensor decompositions of a convolution share."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, einsum

from thinner.graph.layers import Window
from thinner.transforms.lowrank.form import Factorization, root


class Multilinear(Factorization):
    """Decomposes K[t, s, window] with both channel modes whitened, so that its error stands for damage.

    The last factor, a 1x1, is then solved by least squares under the full covariance of the inputs.
    """

    @staticmethod
    def suits(window: Window) -> bool:
        return prod(window.kernel) > 1

    @staticmethod
    def patterns(leading: Sequence[Tensor]) -> Tensor:
        """What all the factors but the last amount to: a row for each input of the last."""
        raise NotImplementedError

    def product(self, factors: Sequence[Tensor]) -> Tensor:
        return factors[-1] @ self.patterns(factors[:-1])

    @cached_property
    def whitened(self) -> Tensor:
        """The kernel, of shape (outputs, inputs, area)."""
        kernel = (root(self.moments.gradients).T @ self.weight).view(len(self.weight), self.whole.inputs, -1)
        return einsum("tsk,sc->tck", kernel, self._root)

    def completed(self, inward: Tensor, *middle: Tensor) -> Sequence[Tensor]:
        """All the factors, given the whitened input mode's, of shape (inputs, rank), and the middle ones."""
        first = torch.linalg.solve_triangular(self._root.T, inward, upper=True).T
        leading = [first / first.norm(dim=1).mean().clamp(min=1e-30), *middle]
        patterns = self.patterns(leading)
        reach = self.moments.inputs @ patterns.T
        return [*leading, solve(patterns @ reach, self.weight @ reach, 1e-6)]

    @cached_property
    def _root(self) -> Tensor:
        area = prod(self.window.kernel)
        return root(einsum("cjdj->cd", self.moments.inputs.view((self.whole.inputs, area) * 2)) / area)


def alternate(
    tensor: Tensor, rank: int, sweeps: int, solver: Callable[[Tensor, Tensor], Tensor], momentum: float = 0.0
) -> list[Tensor]:
    """A CP decomposition by alternating least squares: the factor of every mode but the first.

    Each has unit columns. `solver(gram, rows)` gives rows inv(gram), under a ridge of its choice.
    """
    generator, flat = torch.Generator().manual_seed(0), tensor.flatten(1)
    last = [torch.randn(size, rank, generator=generator).to(tensor) for size in tensor.shape[1:]]
    modes = list(last)
    for sweep in range(sweeps):
        outward = solver(reduce(torch.mul, _grams(modes)), flat @ outer(modes))
        seen, overlap = (flat.T @ outward).view(*tensor.shape[1:], rank), outward.T @ outward
        for axis in range(len(modes)):
            others = modes[:axis] + modes[axis + 1 :]
            pull = (seen.movedim(axis, 0).flatten(1, -2) * outer(others)).sum(1)
            fitted = solver(reduce(torch.mul, _grams(others), overlap), pull)
            modes[axis] = F.normalize(fitted, dim=0, eps=1e-20)
        push = momentum * (1 < sweep < sweeps - 2)
        modes, last = [new + push * (new - old) for new, old in zip(modes, last, strict=True)], modes
    return modes


def outer(modes: Sequence[Tensor]) -> Tensor:
    """The Khatri-Rao product: each component's outer product over the modes, as a column."""
    return reduce(lambda a, b: (a[:, None] * b).flatten(0, 1), modes)


def _grams(modes: Sequence[Tensor]) -> list[Tensor]:
    return [mode.T @ mode for mode in modes]


def solve(gram: Tensor, rows: Tensor, ridge: float) -> Tensor:
    """rows inv(gram), under a ridge in proportion to the mean diagonal."""
    damped = gram.to(torch.float64, copy=True)
    damped.diagonal().add_(ridge * damped.diagonal().mean() + 1e-30)
    return torch.linalg.solve(damped, rows.T.double()).T.to(rows.dtype)
