"""`measure`."""

from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.backends import Backend, BuildOptions, RuntimeSpec, read_backend
from thinner.backends.measurement import Latency, Measurement
from thinner.core.batches import Batch, as_example
from thinner.core.state import clone, device_of, named_tensors, seeded
from thinner.core.timing import Times, time_in_turn
from thinner.graph.cost.counts import count_macs


def measure(
    model: nn.Module, example: Any, *, runtime: RuntimeSpec = None, threads: int | None = None
) -> Measurement:
    """Parameters, bytes, and the MACs and latency of one eval call on `example`.

    Latency is taken in eager PyTorch and with torch's current thread count, unless the options name others.
    """
    backend = read_backend(runtime, threads)
    with seeded(0), torch.inference_mode(False), torch.no_grad():
        model = clone(model).eval()
        measured = size_of(model, example := as_example(model, example))
        if device_of(model).type != "meta":
            stopwatch = backend.build(model, example, BuildOptions()).stopwatch
            measured.latency = latency_of(time_in_turn([stopwatch])[0], backend, model)
    return measured


def size_of(model: nn.Module, example: Batch) -> Measurement:
    """All but the latency."""
    return Measurement(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        macs=count_macs(model, example),
        bytes=sum(tensor.numel() * tensor.element_size() for tensor in named_tensors(model).values()),
        latency=None,
    )


def latency_of(seconds: Times, backend: Backend, model: nn.Module) -> Latency:
    """The summary of some times."""
    low, median, high = np.percentile(seconds * 1000, (25, 50, 75))
    return Latency(
        median_ms=median,
        spread_ms=high - low,
        runs=len(seconds),
        threads=backend.threads,
        device=backend.device(model),
        runtime=backend.name,
    )
