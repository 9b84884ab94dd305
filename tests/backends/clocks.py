"""Stand-ins for time, so that no test depends on how fast the machine is."""

from math import prod

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from thinner.backends import Backend
from thinner.backends.onnxruntime import OnnxRuntime


def by_flops(model, example):
    """A nanosecond for each FLOP, and 20 microseconds for the call."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        example.feed(model)
    return 1e-9 * counter.get_total_flops() + 2e-5


def kernel_times(self, kernel, sizes, like, precision):
    each = 2e-9 * prod(kernel.made) * prod(kernel.window.kernel)
    return [1e-7 + each * m * (1 if kernel.depthwise else n) for n, m in sizes]


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Every runtime takes the time of `by_flops`, with a cache of its own."""
    monkeypatch.setenv("THINNER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("thinner.core.timing._SECONDS", 0)
    monkeypatch.setattr("thinner.core.timing._CALLS", 1)
    monkeypatch.setattr("thinner.backends.contention._OWN_CORE", 0)
    monkeypatch.setattr(Backend, "_time", lambda self, model, example, device: by_flops(model, example))
    for backend in (Backend, OnnxRuntime):
        monkeypatch.setattr(backend, "time_kernel", kernel_times)
