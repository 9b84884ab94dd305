"""The sparse matrices that our kernels are made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self

import numpy as np
from scipy import sparse

from thinner.kernels.layer import SparseLayer


@dataclass(eq=False)
class Matrix:
    """A sparse matrix with `taps` columns for each channel, and what follows its product."""

    values: Callable[[], sparse.csr_array]
    """Only called to pack them, so that no second copy stays."""
    biases: np.ndarray
    channels: int
    taps: int = 1
    footprint: float = 1
    """How many tiles' worth of memory the taps of one channel read."""
    run: int = 1
    chunk: int = 1024
    """The most rows that take their turn on one tile of the input."""
    scales: np.ndarray | None = None
    pools: bool = False
    activation: str = "identity"
    slope: float = 0.0
    packs: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, layer: SparseLayer, footprint: float) -> Self:
        """Return the matrix of a layer's weights."""
        step = layer.step
        return cls(
            layer.matrix,
            np.full(step.outputs, -np.inf, np.float32) if step.pools else layer.bias.contiguous().numpy(),
            step.inputs,
            prod(step.kernel),
            footprint,
            step.choice.run,
            scales=None if layer.scales is None else layer.scales.contiguous().numpy(),
            pools=step.pools,
            activation=step.activation,
            slope=step.slope,
        )

    @property
    def rows(self) -> int:
        """The number of rows, one for each output channel."""
        return len(self.biases)
