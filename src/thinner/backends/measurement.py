"""The size and the speed of one model."""

from collections.abc import Iterator

from pydantic import BaseModel
from rich.console import RenderableType
from rich.filesize import decimal

from thinner.core.printable import Printable, Table


class Latency(BaseModel):
    """The time of one call on the example."""

    median_ms: float
    spread_ms: float
    """The range of the middle half of the runs."""
    runs: int
    threads: int
    device: str
    runtime: str = "eager"
    first_token_ms: float | None = None
    tokens_per_second: float | None = None
    """Of each sequence, after its first. Both are set where the call is generation."""

    def __str__(self) -> str:
        return f"{self.median_ms:.3g} ms" if self.median_ms < 1000 else f"{self.median_ms / 1000:.3g} s"


class Speedup(BaseModel):
    """The median ratio of two models' times, taken in turn, with its 95% interval."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Measurement(Printable):
    """Parameters, MACs on the example, bytes of weights and buffers, and latency."""

    parameters: int
    macs: int
    bytes: int
    latency: Latency | None
    """None for a model on the meta device."""

    def figures(self) -> dict[str, str]:
        """Each figure as text, by its label."""
        figures = {
            "parameters": f"{self.parameters:,}",
            "MACs": f"{self.macs:,}",
            "bytes": decimal(self.bytes),
        }
        if self.latency:
            figures |= {"latency": str(self.latency), "latency spread": f"{self.latency.spread_ms:.2g} ms"}
        if self.latency and (first := self.latency.first_token_ms):
            figures["first token"] = f"{first:.3g} ms"
        if self.latency and (rate := self.latency.tokens_per_second):
            figures["tokens a second"] = f"{rate:,.1f}"
        return figures

    def sections(self) -> Iterator[RenderableType]:
        figures = self.figures()
        yield Table([f">{label}" for label in figures], [list(figures.values())])
