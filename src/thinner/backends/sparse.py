"""The sparse back end, which compiles the layers that have zeros to our own kernels, and its report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from pydantic import BaseModel
from rich.console import RenderableType
from rich.text import Text
from torch import nn

from thinner.backends.backend import BACKENDS, Artifact, Backend, BuildOptions
from thinner.backends.measure import Speedup
from thinner.backends.table import machine_of
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, require
from thinner.core.nests import walk
from thinner.core.outputs import outputs_on, relative_error
from thinner.core.printable import Printable, PrintedTable
from thinner.core.timing import Times, ratio_of
from thinner.core.weights import device_of, dtype_of
from thinner.graph.costs import Kernel
from thinner.kernels.layer import SparseLayer
from thinner.kernels.regions import is_within
from thinner.nn.sparse import Step, is_compiled
from thinner.quantization import Precision

if TYPE_CHECKING:
    from thinner.kernels.native.installer import CompileOutcome


class LayerKernel(BaseModel):
    """The kernel that runs one layer, and its time."""

    name: str
    sparsity: float
    kernel: str | None = None
    """None if the layer is left as it was, and then `why` says so."""
    ms: float | None = None
    dense_ms: float | None = None
    """The time of torch's fastest kernel. Both are of the layer alone, with what is fused into it."""
    why: str = ""

    @property
    def gain(self) -> float | None:
        """How many times as fast as torch's kernel this one is."""
        return self.dense_ms / self.ms if self.ms and self.dense_ms else None


class Compilation(Printable):
    """The report on a compiled model: each layer's kernel and gain, and the whole model's speed-up."""

    speedup: Speedup | None = None
    """None if nothing was compiled."""
    error: float = 0.0
    """The largest relative error of an output, on the example and at another shape."""
    machine: str
    threads: int
    layers: list[LayerKernel]
    notes: list[str]

    def table(self) -> PrintedTable:
        rows = (
            [
                layer.name,
                f"{layer.sparsity:.0%}",
                f"{layer.ms:.3g}" if layer.ms else "",
                f"{layer.gain:.1f}x" if layer.gain else "",
                layer.kernel or f"left dense: {layer.why}",
            ]
            for layer in self.layers
        )
        return PrintedTable(["layer", ">zeros", ">ms", ">gain", "kernel"], rows)

    def sections(self) -> Iterator[RenderableType]:
        if self.speedup:
            yield Text(f"{self.speedup} as fast, with a relative error of {self.error:.1g}.", style="bold")
        yield self.table()
        yield from map(Text, [*self.notes, f"Timed on {self.machine}, {self.threads} in use."])


def attach_report(outcome: "CompileOutcome", times: Times | None, threads: int) -> Compilation:
    """Describe a compiled model, and give it that report as its `sparse_report`."""
    low, median, high = (1, 1, 1) if times is None else ratio_of(*times)
    report = vars(outcome.result)["sparse_report"] = Compilation(
        speedup=None if outcome.why else Speedup(median=median, low=low, high=high),
        error=0.0 if outcome.why else _error(outcome),
        machine=machine_of(torch.device("cpu")),
        threads=threads,
        layers=[_row(name, outcome) for name in outcome.zeros],
        notes=[f"The model is as it was, since {outcome.why}."] if outcome.why else [],
    )
    return report


def _error(outcome: "CompileOutcome") -> float:
    got, want = (dict(walk(outputs_on(m, outcome.batches))) for m in (outcome.result, outcome.original))
    pairs = [
        (got[name], t) for name, t in want.items() if t.is_floating_point() and got[name].shape == t.shape
    ]
    errors = (relative_error(*(tensor.float().nan_to_num(0, 0, 0) for tensor in pair)) for pair in pairs)
    return max(map(float, errors), default=0.0) ** 0.5


def _row(name: str, outcome: "CompileOutcome") -> LayerKernel:
    label = name or "model"
    if label in outcome.timings:
        layer, timing = outcome.timings[label]
        choice, dense_ms = layer.step.choice, 1000 * timing.dense_seconds
        ms = dense_ms if choice == timing.dense else 1000 * timing.seconds
        sparsity = 1 - layer.density
        return LayerKernel(name=label, sparsity=sparsity, kernel=str(choice), ms=ms, dense_ms=dense_ms)
    nearest = max((outer for outer in outcome.reasons if is_within(name, outer)), key=len, default=None)
    why = outcome.why if nearest is None else outcome.reasons[nearest]
    return LayerKernel(name=label, sparsity=outcome.zeros[name], why=why)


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
        from thinner.kernels.native.installer import compile_model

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
