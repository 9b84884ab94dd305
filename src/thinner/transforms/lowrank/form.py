"""The base class of the low-rank forms that a layer can take, and the algebra that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from thinner.calibration.moments import Moments
from thinner.graph.costs import Stage
from thinner.graph.layers import Window


class Factorization(ABC):
    """One layer's weight, analysed so that it can be split into a row of factors at any rank."""

    label: ClassVar[str]
    """The form's name in a report."""

    def __init__(
        self, weight: Tensor, moments: Moments, window: Window, forms: "Forms | None" = None
    ) -> None:
        self.weight, self.moments, self.window = weight, moments, window
        self.forms = Forms(weight, moments, window) if forms is None else forms
        """The other forms of the same weight."""
        self.whole = Stage(window, weight.shape[1] // prod(window.kernel), len(weight))

    @staticmethod
    def suits(window: Window) -> bool:
        """Return whether a layer can take this form."""
        return True

    @staticmethod
    @abstractmethod
    def stages(whole: Stage, rank: int) -> list[Stage]:
        """Return the layers that stand in for the `whole` one."""

    @classmethod
    def weights(cls, whole: Stage, rank: int) -> int:
        """Count the weights of all the factors at a rank."""
        return sum(stage.weights for stage in cls.stages(whole, rank))

    @classmethod
    def most(cls, whole: Stage) -> int:
        """Return the highest rank that has fewer weights than the whole layer."""
        low, high = 0, whole.weights
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if cls.weights(whole, middle) < whole.weights else (low, middle)
        return low

    @classmethod
    def full_rank(cls, whole: Stage) -> int:
        """Return the rank at which the form is exact."""
        return min(stage.weights for stage in cls.stages(whole, 1))

    @property
    @abstractmethod
    def lost(self) -> Tensor:
        """The damage of dropping each component, the most important first."""

    @abstractmethod
    def factors(self, rank: int) -> Sequence[Tensor]:
        """Return each stage's weight as a matrix with a row for each of its outputs."""

    @abstractmethod
    def product(self, factors: Sequence[Tensor]) -> Tensor:
        """Return the one matrix that the factors amount to."""


class Forms(dict[type[Factorization], Factorization]):
    """The forms of one weight, each analysed when it is first asked for."""

    def __init__(self, weight: Tensor, moments: Moments, window: Window) -> None:
        self.weight, self.moments, self.window = weight, moments, window

    def __missing__(self, form: type[Factorization]) -> Factorization:
        return self.setdefault(form, form(self.weight, self.moments, self.window, self))


def pointwise(window: Window) -> Window:
    """Return the 1x1 window of as many axes."""
    ones = (1,) * len(window.kernel)
    return Window(ones, ones, (0,) * len(ones), ones)


def along(window: Window, axis: int) -> Window:
    """Return the window's part on one axis."""
    pairs = zip(window, pointwise(window), strict=True)
    return Window(*((*plain[:axis], own[axis], *plain[axis + 1 :]) for own, plain in pairs))


def principal(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors of a Gram matrix, largest first."""
    values, vectors = torch.linalg.eigh(gram.double())
    return values.flip(0).clamp(min=0), vectors.flip(1).to(gram.dtype)


def root(matrix: Tensor) -> Tensor:
    """Return the lower triangular L with L L^T = matrix."""
    return torch.linalg.cholesky(matrix.double()).to(matrix.dtype)


def balance(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Rescale each component to the same norm in both factors, which suits training and low precision."""
    second = second.reshape(len(second), len(first), -1)
    scale = (second.norm(dim=(0, 2)) / first.norm(dim=1)).sqrt().nan_to_num(1.0, posinf=1.0)
    scale = scale.masked_fill(scale == 0, 1.0)[:, None]
    return first * scale, (second / scale).flatten(1)


def mean_ridge(gram: Tensor, share: float) -> Tensor:
    """Return a ridge that is a share of the mean diagonal entry of a Gram matrix."""
    return share * gram.diagonal().mean() + 1e-30
