"""The sparse back end: eager PyTorch, with the layers that have zeros compiled to our own kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from thinner.backends.backend import BACKENDS, Artifact, Backend, BuildOptions
from thinner.backends.sparse_report import attach_report
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, require
from thinner.core.timing import Times
from thinner.core.weights import device_of, dtype_of
from thinner.graph.cost.kernels import Kernel
from thinner.kernels.layer import SparseLayer
from thinner.nn.sparse import Step, is_compiled
from thinner.quantization import Precision

if TYPE_CHECKING:
    from thinner.kernels.native.compiler import CompileOutcome


@dataclass(eq=False, repr=False)
class SparseArtifact(Artifact):
    """A compiled module, which is itself the result's model."""

    outcome: "CompileOutcome" = field(kw_only=True)
    """The model before it was compiled, and each layer's kernel."""

    def report_fields(self, times: Times) -> dict[str, Any]:
        return {"compilation": attach_report(self.outcome, times, self.backend.threads).model_dump()}

    def notes(self) -> list[str]:
        return ["The model is compiled for inference on the CPU. MACs and parameters leave out the zeros."]


class Sparse(Backend):
    """Compiles a model for its zeros. `time_kernel` times layers that have a share `density` of non-zeros."""

    name = "sparse"
    ways = ("zeros",)

    def __init__(self, density: float = 1.0) -> None:
        require("numba", "sparse")
        from thinner.kernels.native.tuning import Tuner

        self.density, self.tuner = density, Tuner()

    def at_density(self, density: float) -> "Sparse":
        """Return a back end like this one for timing kernels of another density."""
        return Sparse(density).replace(threads=self.threads)

    @property
    def version(self) -> str:
        from thinner.kernels.codegen.target import describe

        return f"{super().version} with {describe()} at density {self.density:g}"

    def check(self, model: nn.Module, options: BuildOptions) -> None:
        if options.optimize and (device_of(model).type, dtype_of(model)) != ("cpu", torch.float32):
            raise ThinnerError("runtime='sparse' runs float32 on the CPU. Pass model.float().cpu().")

    def build(self, model: nn.Module, example: Batch, options: BuildOptions) -> Artifact:
        """Compile the layers that have zeros. With `options.optimize`, dense layers may be compiled too."""
        from thinner.kernels.native.compiler import compile_model

        if is_compiled(model):
            return Artifact(self, model, example)
        with self.running():
            outcome = compile_model(
                model, example, self.tuner, protected=options.protected, dense_too=options.optimize
            )
        return SparseArtifact(self, outcome.result, example, outcome=outcome)

    def time_kernel(
        self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module, precision: Precision | None
    ) -> list[float]:
        window, (batch, *sides) = kernel.window, kernel.places
        if len(window.kernel) not in (0, 2):
            return super().time_kernel(kernel, sizes, like, precision)
        geometry: dict[str, Any] = {}
        if sides:
            geometry = window._asdict() | {"padding": [(margin, margin) for margin in window.padding]}
        seconds, generator = [], torch.Generator().manual_seed(0)
        for inputs, outputs in sizes:
            groups = inputs if kernel.depthwise else 1
            step = Step(layer="layer", inputs=inputs, outputs=outputs, groups=groups, **geometry)
            weight = (torch.rand(step.shape, generator=generator) < self.density).float()
            shape = (batch, inputs, *sides) if sides else (1, inputs, 1, batch)
            with self.running():
                timing = self.tuner.time(SparseLayer.of(step, weight), shape)
            seconds.append(min(timing.seconds, timing.dense_seconds))
        return seconds


BACKENDS.add(Sparse.name, Sparse)
