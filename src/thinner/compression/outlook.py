"""What `thinner inspect` says of speed: where a model's time goes, and what the installed runtimes gain."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from rich.console import RenderableType
from rich.text import Text
from torch import nn

from thinner.backends import read_backend
from thinner.backends.harness import LatencyHarness
from thinner.compression.runtimes import milliseconds_of, mocks_of, other_runtimes
from thinner.core.batches import Batch, as_example
from thinner.core.printable import Printable, PrintedTable
from thinner.core.state import clone
from thinner.core.weights import device_of

_RUNS, _LARGE, _SHOWN = 5, 0.25, 12
"""A module with a larger share of the time is shown by its children."""


class Reach(BaseModel):
    """The time of the uncut model in one runtime and precision."""

    runtime: str
    precision: str
    milliseconds: float


class Outlook(Printable):
    """Where the time goes, and how far it can fall before anything is cut."""

    time_by_module: dict[str, float]
    """The modules that take the most, each with its share of the time in eager PyTorch."""
    reach: list[Reach]
    """Eager PyTorch comes first."""

    def sections(self) -> Iterator[RenderableType]:
        if self.time_by_module:
            shares = ([name, f"{share:.1%}"] for name, share in self.time_by_module.items())
            yield PrintedTable(["where the time goes", ">share"], shares)
        if self.reach:
            eager = self.reach[0].milliseconds
            rows = (
                [r.runtime, r.precision, f"{r.milliseconds:.3g} ms", f"{eager / r.milliseconds:.2f}x"]
                for r in self.reach
            )
            yield PrintedTable(["within reach", "precision", ">latency", ">over eager"], rows)
            yield Text(
                "Nothing was cut for these, and what they do to the answers is not known without data."
            )


@torch.no_grad()
def outlook_for(model: nn.Module, example: Any, threads: int | None = None) -> Outlook:
    """Time a model's modules, and the whole of it in each installed runtime and precision."""
    model = clone(model).eval()
    example = as_example(model, example)
    if device_of(model).type == "meta":
        return Outlook(time_by_module={}, reach=[])
    eager = LatencyHarness(read_backend(None, threads), model, example)
    artifacts = [eager.original]
    for target in other_runtimes(model, example, eager.backend.threads):
        harness = LatencyHarness(target.backend, model, example)
        own = target._replace(precisions=target.backend.precisions)
        with suppress(Exception):  # a mock is not checked, so it may not even run
            for mock in (harness.build(model, mock=True), *mocks_of(harness, own)):
                mock.stopwatch()
                artifacts.append(mock)
    reach = [
        Reach(runtime=each.backend.name, precision=str(each.precision or "float"), milliseconds=taken)
        for each, taken in zip(artifacts, milliseconds_of(eager, artifacts), strict=True)
    ]
    with eager.backend.running():
        shares = _largest(model, _seconds_by_module(model, example))
    return Outlook(time_by_module=shares, reach=reach if len(reach) > 1 else [])


def _seconds_by_module(model: nn.Module, example: Batch) -> dict[str, float]:
    """Return the seconds inside each module that is called, from the quickest of a few runs."""
    device, runs = device_of(model), list[dict[str, float]]()

    def clock(name: str, sign: int, *_: Any) -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        runs[-1][name] += sign * time.perf_counter()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(clock, name, -1)))
                hooks.enter_context(module.register_forward_hook(partial(clock, name, 1)))
        for _ in range(_RUNS):
            runs.append(defaultdict(float))
            example.run(model)
    return dict(min(runs, key=lambda seconds: seconds[""]))


def _largest(model: nn.Module, seconds: dict[str, float]) -> dict[str, float]:
    """Return the shares of the modules that take the most and do not overlap, in the model's order."""

    def parts(prefix: str, module: nn.Module) -> Iterator[tuple[str, float]]:
        for name, child in module.named_children():
            share = seconds.get(prefix + name, 0.0) / (seconds[""] or 1)
            inside = list(parts(f"{prefix}{name}.", child)) if not 0 < share <= _LARGE else []
            yield from inside or ([(prefix + name, share)] if share else [])

    found = dict(parts("", model))
    largest = set(sorted(found, key=found.__getitem__)[-_SHOWN:])
    return {name: share for name, share in found.items() if name in largest}
