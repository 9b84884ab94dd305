"""The two Kronecker factors from which a layer's damage is predicted: summing them, and storing them."""

import shutil
import tempfile
import weakref
from collections import UserDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.graph.layers import Layer

_BLOCK = 768


class Gram:
    """Weighted running sums of rows and of their outer products. Memory does not grow with the rows."""

    def __init__(self, size: int, like: Tensor) -> None:
        self.rows, self._mass = like.new_zeros(2, dtype=torch.float64)
        self._total = like.new_zeros(size, dtype=torch.float64)
        self._upper = like.new_zeros(size, size, dtype=torch.promote_types(like.dtype, torch.float32))

    @property
    def sums(self) -> list[Tensor]:
        """The tensors that must be added up across processes."""
        return [self.rows, self._mass, self._total, self._upper]

    def add(self, rows: Tensor, weight: float, ones: Tensor | None = None) -> None:
        """Add rows to the sums. If each is a weighted sum of inputs, `ones` holds the sums of the weights."""
        rows = rows.to(self._upper.dtype)
        ones = torch.ones_like(rows[:, 0]) if ones is None else ones.to(rows.dtype)
        self.rows += len(rows)
        self._mass += ones.square().sum() * weight
        self._total += ones @ rows * weight
        for start in range(0, rows.shape[1], _BLOCK):  # the blocks on and above the diagonal are enough
            stop = start + _BLOCK
            self._upper[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:], alpha=weight)

    def scatter(self, *, centred: bool) -> tuple[Tensor, Tensor]:
        """Return the mean, or zeros if not `centred`, and the sum of the outer products about it."""
        total = self._total if centred else torch.zeros_like(self._total)
        mean = (total / self._mass.clamp(min=1e-30)).to(self._upper.dtype)
        upper = self._upper.triu()
        scatter = upper.add_(upper.triu(1).T)
        scatter.diagonal().mul_(1 + 1000 * torch.finfo(scatter.dtype).eps)  # more than rounding can take away
        return mean, scatter.addr_(mean, mean, alpha=-float(self._mass))


class Squares:
    """The diagonal of a Gram matrix, where the whole would be too large."""

    def __init__(self, size: int, like: Tensor) -> None:
        self.rows = like.new_zeros((), dtype=torch.float64)
        self.diagonal = like.new_zeros(size, dtype=torch.promote_types(like.dtype, torch.float32))
        self.sums = [self.rows, self.diagonal]

    def add(self, rows: Tensor, weight: float) -> None:
        """Add rows to the sums."""
        self.rows += len(rows)
        self.diagonal.add_(rows.to(self.diagonal.dtype).square().sum(0), alpha=weight)


@dataclass(frozen=True, eq=False)
class Moments:
    """A layer's K-FAC factors A and G. Changing its weight by D does the damage trace(G D A D^T)."""

    mean: Tensor
    """The mean input, or zeros where the layer's output cannot be shifted."""
    inputs: Tensor
    """A: the covariance of the inputs about `mean`, damped."""
    gradients: Tensor
    """G: the second moment of the gradient at the output, summed over positions, damped.

    That of a table, or of an output layer with very many classes, is a vector: its diagonal.
    """

    def of(self, rows: Tensor, columns: Tensor) -> "Moments":
        """Return the moments of the layer that keeps only some outputs (`rows`) and inputs (`columns`)."""
        gradients = self.gradients[rows]
        gradients = gradients[:, rows] if gradients.ndim == 2 else gradients
        return Moments(self.mean[columns], self.inputs[columns][:, columns], gradients)

    @property
    def gradient_diagonal(self) -> Tensor:
        """The diagonal of G."""
        return self.gradients.diagonal() if self.gradients.ndim == 2 else self.gradients

    def weighted(self, matrix: Tensor) -> Tensor:
        """Return G times a matrix."""
        return self.gradients @ matrix if self.gradients.ndim == 2 else self.gradients[:, None] * matrix

    def whitened(self, matrix: Tensor) -> Tensor:
        """Return an R with R^T R = matrix^T G matrix, in float64."""
        if self.gradients.ndim == 2:
            return torch.linalg.cholesky(self.gradients.double(), upper=True) @ matrix.double()
        return torch.linalg.qr(self.gradients.sqrt()[:, None] * matrix, mode="r").R.double()

    def damage(self, change: Tensor) -> float:
        """Return the damage of adding `change` to the weight."""
        return float((self.weighted(change) * (change @ self.inputs)).sum())


class DiskMoments(UserDict[Layer, Any]):
    """A large model's moments, read from disk whenever asked for. The file has no name, so none is left."""

    def __init__(self, size: int, device: torch.device) -> None:
        folder = tempfile.gettempdir()
        if size > (free := shutil.disk_usage(folder).free):
            raise ThinnerError(
                f"Calibration needs about {decimal(size)} of disk for the layers' covariances, and {folder} "
                f"has {decimal(free)}. Set TMPDIR to a folder with more room."
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.data = {}  # where in the file each layer's moments start
        self._device = device
        weakref.finalize(self, self._file.close)

    def __setitem__(self, layer: Layer, moments: Moments) -> None:
        self.data[layer] = self._file.seek(0, 2)
        for tensor in (moments.mean, moments.inputs, moments.gradients):
            np.save(self._file, tensor.cpu().numpy())

    def __getitem__(self, layer: Layer) -> Moments:
        self._file.seek(self.data[layer])
        return Moments(*(torch.from_numpy(np.load(self._file)).to(self._device) for _ in range(3)))
