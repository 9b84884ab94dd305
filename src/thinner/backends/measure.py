"""The verb `measure`, and the figures for a model's size and speed that reports are made of."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from rich.console import RenderableType
from rich.filesize import decimal
from torch import nn

from thinner.backends.backend import Backend, BuildOptions
from thinner.backends.resolve import RuntimeSpec, read_backend
from thinner.core.batches import Batch, as_example
from thinner.core.printable import Printable, PrintedTable
from thinner.core.state import clone
from thinner.core.timing import Times, ratio_of, time_in_turn
from thinner.core.verbs import verb
from thinner.core.weights import device_of, named_tensors
from thinner.graph.costs import count_macs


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
    """The rate of each sequence after its first token. Both are set only if the call is generation."""

    def __str__(self) -> str:
        return f"{self.median_ms:.3g} ms" if self.median_ms < 1000 else f"{self.median_ms / 1000:.3g} s"


class Speedup(BaseModel):
    """The median ratio of two models' times, taken in turn, with its 95% interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, times: Times, doubt: float) -> Self:
        """Compare two models' times. The interval is wider by the factor `doubt`."""
        low, median, high = ratio_of(*times)
        return cls(median=median, low=low / doubt, high=high * doubt)

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Measurement(Printable):
    """A model's parameters, MACs on the example, bytes of weights and buffers, and latency."""

    parameters: int
    macs: int
    bytes: int
    latency: Latency | None
    """None for a model on the meta device."""

    def figures(self) -> dict[str, str]:
        """Return each figure as text, by its label."""
        figures = {
            "parameters": f"{self.parameters:,}",
            "MACs": f"{self.macs:,}",
            "bytes": decimal(self.bytes),
        }
        if latency := self.latency:
            figures |= {"latency": str(latency), "latency spread": f"{latency.spread_ms:.2g} ms"}
            if latency.first_token_ms:
                figures["first token"] = f"{latency.first_token_ms:.3g} ms"
            if latency.tokens_per_second:
                figures["tokens a second"] = f"{latency.tokens_per_second:,.1f}"
        return figures

    def sections(self) -> Iterator[RenderableType]:
        figures = self.figures()
        yield PrintedTable([f">{label}" for label in figures], [list(figures.values())])


@verb
@torch.no_grad()
def measure(
    model: nn.Module, example: Any, *, runtime: RuntimeSpec = None, threads: int | None = None
) -> Measurement:
    """Count a model's parameters, bytes and MACs, and time one call in eval mode.

    Args:
        model: Any module. It is left as it was.
        example: The input on which MACs and latency are taken.
        runtime: Where to time it, as for `compress`. By default, in eager PyTorch.
        threads: The threads to time with. By default, as many as torch uses.

    >>> measured = measure(nn.Linear(4, 2), torch.ones(3, 4))
    >>> measured.parameters, measured.macs
    (10, 24)
    """
    backend = read_backend(runtime, threads)
    model = clone(model).eval()
    example = as_example(model, example)
    measured = size_of(model, example)
    if device_of(model).type != "meta":
        stopwatch = backend.build(model, example, BuildOptions()).stopwatch
        measured.latency = latency_of(time_in_turn([stopwatch])[0], backend, model)
    return measured


def size_of(model: nn.Module, example: Batch) -> Measurement:
    """Measure everything about a model but its latency."""
    return Measurement(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        macs=count_macs(model, example),
        bytes=sum(tensor.numel() * tensor.element_size() for tensor in named_tensors(model).values()),
        latency=None,
    )


def latency_of(seconds: Times, backend: Backend, model: nn.Module) -> Latency:
    """Summarize the times that a model took in a back end."""
    low, median, high = np.percentile(seconds * 1000, (25, 50, 75))
    return Latency(
        median_ms=median,
        spread_ms=high - low,
        runs=len(seconds),
        threads=backend.threads,
        device=backend.device(model),
        runtime=backend.name,
    )
