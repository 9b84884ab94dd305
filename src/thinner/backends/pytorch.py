"""The back ends that run the module itself: eager PyTorch, `torch.compile`, and the caller's own timer."""

import math
from collections.abc import Callable, Collection
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any

import torch
from torch import nn

from thinner.backends.backend import BACKENDS, Backend
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.timing import Stopwatch
from thinner.core.weights import device_of


class Eager(Backend):
    """PyTorch, one op at a time."""

    name = "eager"
    workloads: Collection[str] = ("generate", "function")
    folds_norms = True
    ships_float = False
    takes_any_size = True


class TorchCompile(Eager):
    """`torch.compile`. Its products and convolutions are eager PyTorch's, so it shares their times."""

    name = "compile"
    workloads = ()
    takes_any_size = False

    def stopwatch(self, model: nn.Module, example: Batch) -> Stopwatch:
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


class UserTimer(Eager):
    """The caller's `timer(model, example) -> seconds`. Layers are weighed by their time in eager PyTorch."""

    workloads = ()
    has_own_clock = True

    def __init__(self, timer: Callable[[nn.Module, Batch], float]) -> None:
        self.name, self.timer = getattr(timer, "__name__", "timer").strip("<>"), timer

    def stopwatch(self, model: nn.Module, example: Batch) -> Stopwatch:
        def stopwatch() -> float:
            with self.running():
                seconds = self.timer(model, example.map(torch.clone))
            if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
                raise ThinnerError(f"runtime={self.name} returned {seconds!r:.80}. It must return seconds.")
            return float(seconds)

        return stopwatch


BACKENDS.add(Eager.name, Eager)
BACKENDS.add(TorchCompile.name, TorchCompile)
