"""What the tensor decompositions of a convolution share."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, einsum

from thinner.core.linalg import ridge_solve
from thinner.graph.layers import Window
from thinner.transforms.lowrank.form import Factorization, mean_ridge, root


class Multilinear(Factorization):
    """A form that decomposes K[t, s, window] with both channel modes whitened, so its error is damage.

    The last factor, a 1x1, is then solved by least squares under the full covariance of the inputs.
    """

    @staticmethod
    def suits(window: Window) -> bool:
        return prod(window.kernel) > 1

    @staticmethod
    def patterns(leading: Sequence[Tensor]) -> Tensor:
        """Return the product of all the factors but the last, with a row for each input of the last."""
        raise NotImplementedError

    def product(self, factors: Sequence[Tensor]) -> Tensor:
        return factors[-1] @ self.patterns(factors[:-1])

    @cached_property
    def whitened(self) -> Tensor:
        """The kernel, of shape (outputs, inputs, area)."""
        kernel = (root(self.moments.gradients).T @ self.weight).view(len(self.weight), self.whole.inputs, -1)
        return einsum("tsk,sc->tck", kernel, self._root)

    def completed(self, inward: Tensor, *middle: Tensor) -> Sequence[Tensor]:
        """Return all the factors, given that of the whitened input mode, (inputs, rank), and the middle."""
        first = torch.linalg.solve_triangular(self._root.T, inward, upper=True).T
        leading = [first / first.norm(dim=1).mean().clamp(min=1e-30), *middle]
        patterns = self.patterns(leading)
        reach = self.moments.inputs @ patterns.T
        gram = (patterns @ reach).double()
        return [*leading, ridge_solve(gram, (self.weight @ reach).T, mean_ridge(gram, 1e-6)).T]

    @cached_property
    def _root(self) -> Tensor:
        area = prod(self.window.kernel)
        return root(einsum("cjdj->cd", self.moments.inputs.view((self.whole.inputs, area) * 2)) / area)


def alternate(
    tensor: Tensor,
    rank: int,
    sweeps: int,
    ridge: Callable[[Tensor], Tensor],
    momentum: float = 0.0,
    precise: bool = False,
) -> list[Tensor]:
    """Fit a CP decomposition by alternating least squares, and return the factors of all modes but one.

    The first mode is left out, and the others have unit columns. Each step is solved under the ridge
    `ridge(gram)`, and in float64 if `precise`.
    """

    def step(grams: list[Tensor], rows: Tensor) -> Tensor:
        gram = reduce(torch.mul, grams)
        return ridge_solve(gram.double() if precise else gram, rows.T, ridge(gram)).T

    generator, flat = torch.Generator().manual_seed(0), tensor.flatten(1)
    last = [torch.randn(size, rank, generator=generator).to(tensor) for size in tensor.shape[1:]]
    modes = list(last)
    for sweep in range(sweeps):
        outward = step(_grams(modes), flat @ outer(modes))
        seen, overlap = (flat.T @ outward).view(*tensor.shape[1:], rank), outward.T @ outward
        for axis in range(len(modes)):
            others = modes[:axis] + modes[axis + 1 :]
            pull = (seen.movedim(axis, 0).flatten(1, -2) * outer(others)).sum(1)
            modes[axis] = F.normalize(step([overlap, *_grams(others)], pull), dim=0, eps=1e-20)
        push = momentum if 1 < sweep < sweeps - 2 else 0.0
        modes, last = [new + push * (new - old) for new, old in zip(modes, last, strict=True)], modes
    return modes


def outer(modes: Sequence[Tensor]) -> Tensor:
    """Return the Khatri-Rao product: each component's outer product over the modes, as a column."""
    return reduce(lambda a, b: (a[:, None] * b).flatten(0, 1), modes)


def _grams(modes: Sequence[Tensor]) -> list[Tensor]:
    return [mode.T @ mode for mode in modes]
