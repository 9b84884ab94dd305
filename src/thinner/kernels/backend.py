"""Eager PyTorch, with the layers that have zeros on our own kernels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from thinner.backends.base import Served
from thinner.backends.pytorch import Eager
from thinner.core.batches import Batch
from thinner.graph.cost.kernels import Kernel
from thinner.kernels import Layer
from thinner.nn.sparse import Step, is_compiled

if TYPE_CHECKING:
    from thinner.kernels.native.compiler import Outcome
    from thinner.kernels.native.tuning import Tuner


@dataclass
class Sparse(Eager):
    """Compiles a model for its zeros. One without any runs as it is."""

    density: float = field(default=1.0, kw_only=True)
    """The share of the weights that are not zero in the kernels that it times."""
    protected: Collection[str] = field(default=(), kw_only=True)
    """The tensors whose modules must stay."""
    folds = False

    @property
    def version(self) -> str:
        from thinner.kernels.native.target import describe

        return f"{super().version} with {describe()} at density {self.density:g}"

    @cached_property
    def tuner(self) -> "Tuner":
        """It keeps what it has timed, for all the models that are compiled here."""
        from thinner.kernels.native.tuning import Tuner

        return Tuner()

    def compile(self, model: nn.Module, example: Batch, *, dense_too: bool = False) -> "Outcome":
        """With this runtime's threads."""
        from thinner.kernels.native.compiler import compile_model

        with self._running():
            return compile_model(model, example, self.tuner, protected=self.protected, dense_too=dense_too)

    def serve(self, model: nn.Module, example: Batch, *, check: bool = True) -> Served:
        return super().serve(model if is_compiled(model) else self.compile(model, example).result, example)

    def time_kernel(self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module) -> list[float]:
        window, (batch, *sides) = kernel.window, kernel.places
        if len(window.kernel) not in (0, 2):
            return super().time_kernel(kernel, sizes, like)
        geometry: dict[str, Any] = (
            window._asdict() | {"padding": [(margin, margin) for margin in window.padding]} if sides else {}
        )
        seconds, generator = [], torch.Generator().manual_seed(0)
        for n, m in sizes:
            step = Step(layer="layer", inputs=n, outputs=m, groups=n if kernel.depthwise else 1, **geometry)
            weight = (torch.rand(step.shape, generator=generator) < self.density).float()
            with self._running():
                timing = self.tuner.time(
                    Layer.of(step, weight), (batch, n, *sides) if sides else (1, n, 1, batch)
                )
            seconds.append(min(timing.seconds, timing.dense_seconds))
        return seconds
