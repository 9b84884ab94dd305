"""The report of `compile_sparse`, which a Report also holds for the sparse runtime."""

from collections.abc import Iterator

from pydantic import BaseModel
from rich.console import RenderableType
from rich.text import Text

from thinner.backends.measurement import Speedup
from thinner.core.printable import Printable, Table


class LayerKernel(BaseModel):
    """The kernel that one layer runs on, with its time."""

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
        """How many times as fast as torch's kernel the chosen one is."""
        return self.dense_ms / self.ms if self.ms and self.dense_ms else None


class Compilation(Printable):
    """Each layer's kernel and gain, and the whole model's."""

    speedup: Speedup | None = None
    """None if nothing was compiled."""
    error: float = 0.0
    """The largest relative error of an output, on the example and at another shape."""
    machine: str
    threads: int
    layers: list[LayerKernel]
    notes: list[str]

    def table(self) -> Table:
        """Tabulate the layers."""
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
        return Table(["layer", ">zeros", ">ms", ">gain", "kernel"], rows)

    def sections(self) -> Iterator[RenderableType]:
        if self.speedup:
            yield Text(f"{self.speedup} as fast, with a relative error of {self.error:.1g}.", style="bold")
        yield self.table()
        yield from map(Text, [*self.notes, f"Timed on {self.machine}, {self.threads} in use."])
