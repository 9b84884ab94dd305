"""The report on a model that was compiled for its zeros: each layer's kernel, and what that gained."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from pydantic import BaseModel
from rich.console import RenderableType
from rich.text import Text

from thinner.backends.measure import Speedup
from thinner.backends.table import machine_of
from thinner.core.nests import walk
from thinner.core.outputs import outputs_on, relative_error
from thinner.core.printable import Printable, PrintedTable
from thinner.core.timing import Times, ratio_of
from thinner.kernels.regions import is_within

if TYPE_CHECKING:
    from thinner.kernels.native.compiler import CompileOutcome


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
        """Return a table with a row for each layer."""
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
        return LayerKernel(
            name=label, sparsity=1 - layer.density, kernel=str(choice), ms=ms, dense_ms=dense_ms
        )
    nearest = max((outer for outer in outcome.reasons if is_within(name, outer)), key=len, default=None)
    why = outcome.why if nearest is None else outcome.reasons[nearest]
    return LayerKernel(name=label, sparsity=outcome.zeros[name], why=why)
