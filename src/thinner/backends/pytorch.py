"""Runtimes that take the module itself: eager PyTorch, `torch.compile`, and the caller's own timer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any

import torch
from torch import nn

from thinner.backends.base import Runtime, Served
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.state import clone, device_of, dtype_of
from thinner.core.timing import Stopwatch, quickest, seconds_of
from thinner.graph.cost.kernels import Kernel
from thinner.graph.edits import Factor


class Eager(Runtime):
    """PyTorch, one op at a time."""

    folds = True

    @property
    def version(self) -> str:
        return f"torch {torch.__version__}"

    def serve(self, model: nn.Module, example: Batch, *, check: bool = True) -> Served:
        twin = clone(model, share_weights=True).eval()  # whatever a run leaves behind, it leaves there
        return Served(model, self._stopwatch(twin, example))

    def time_kernel(self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module) -> list[float]:
        where: dict[str, Any] = {"device": device_of(like), "dtype": dtype_of(like)}
        calls = []
        for n, m in sizes:
            groups = n if kernel.depthwise else 1
            layer = Factor(inputs=n, outputs=m, groups=groups, **kernel.window._asdict()).build(**where)
            nn.init.constant_(layer.get_parameter("weight"), 0.01)
            calls.append(partial(layer, torch.ones(kernel.shape(n), **where)))
        with self._running():
            return quickest(calls, device_of(like))

    def _stopwatch(self, model: nn.Module, example: Batch) -> Stopwatch:
        return partial(self._time, model, example, device_of(model))

    def _time(self, model: Any, example: Batch, device: torch.device) -> float:
        inputs = example.map(torch.clone)
        with self._running():
            return seconds_of(
                partial(self.workload, model, inputs) if self.workload else partial(inputs.feed, model),
                device,
            )

    @contextmanager
    def _running(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        try:
            if self.threads != threads:
                torch.set_num_threads(self.threads)
            with torch.no_grad():
                yield
        finally:
            if self.threads != threads:
                torch.set_num_threads(threads)


class Compiled(Eager):
    """`torch.compile`. It calls the same kernels for products and convolutions, so it shares their times."""

    def _stopwatch(self, model: nn.Module, example: Batch) -> Stopwatch:
        def call(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        # Compiled code is kept on the code object, which takes only a few before it falls back to eager.
        fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
        stopwatch = partial(self._time, torch.compile(fresh, dynamic=False), example, device_of(model))
        try:
            stopwatch()
        except Exception as error:
            raise ThinnerError(
                f"torch.compile cannot run the model ({brief(error)}). Mend that, or choose another runtime."
            ) from error
        return stopwatch


@dataclass
class Own(Eager):
    """The caller's `timer(model, example) -> seconds`. Layers are weighed by their time in eager PyTorch."""

    timer: Callable[[nn.Module, Batch], float] = field(kw_only=True)

    def _stopwatch(self, model: nn.Module, example: Batch) -> Stopwatch:
        def stopwatch() -> float:
            with self._running():
                seconds = self.timer(model, example.map(torch.clone))
            if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
                raise ThinnerError(f"runtime={self.name} returned {seconds!r:.80}. It must return seconds.")
            return float(seconds)

        return stopwatch
