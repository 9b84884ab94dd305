"""Reading features out of a model as it runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.errors import ThinnerError
from thinner.core.nests import walk

_RELUS = {"relu", "relu_", "relu6", "hardtanh", "hardtanh_"}


@dataclass(frozen=True)
class Tap:
    """Names a feature to compare in distillation: the first floating-point output of a module.

    >>> Tap("blocks.3", call=1)
    Tap(module='blocks.3', call=1, axis=None)
    """

    module: str
    call: int | None = None
    """Which call, from 0, of a module that runs several times in one forward pass."""
    axis: int | None = None
    """The axis that holds the channels. By default the graph tells."""


class FeatureTaps:
    """Holds the tapped features of a model's latest forward pass for which `listening()` was true."""

    def __init__(
        self,
        model: nn.Module,
        taps: Sequence[Tap],
        *,
        before_relu: bool = False,
        listening: Callable[[], bool] = lambda: True,
    ) -> None:
        self.model, self.taps, self.before_relu, self.listening = model, list(taps), before_relu, listening
        self._found: dict[Tap, Tensor] = {}
        self._calls: Counter[str] = Counter()
        self._watchers: dict[str, _LastRelu] = {}
        self._active = False

    def attach(self) -> ExitStack:
        """Start listening. Closing the result removes every hook."""
        stack = ExitStack()
        stack.enter_context(self.model.register_forward_pre_hook(_only(self.model, self._begin)))
        for name in {tap.module for tap in self.taps}:
            module = self.model.get_submodule(name)
            enter, leave = (_only(module, partial(hook, name)) for hook in (self._enter, self._leave))
            if self.before_relu:
                stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.enter_context(self.model.register_forward_hook(_only(self.model, self._end), always_call=True))
        stack.callback(self._found.clear)
        return stack

    def take(self) -> list[Tensor]:
        """Hand the features over as (samples, channels, *positions), in at least float32."""
        for tap in self.taps:
            if tap not in self._found:
                raise ThinnerError(
                    f"The tap {tap.module!r} did not run in this forward pass. "
                    "Name modules that always run, with taps=."
                )
        features = [_channels_first(self._found[tap], tap.axis) for tap in self.taps]
        self._found.clear()
        return features

    def _begin(self, args: Any) -> None:
        self._active = self.listening()
        if self._active:
            self._calls.clear()
            self._found.clear()

    def _end(self, args: Any, output: Any) -> None:
        self._active = False

    def _enter(self, name: str, args: Any) -> None:
        if self._active:
            self._watchers[name] = _LastRelu().__enter__()

    def _leave(self, name: str, args: Any, output: Any) -> None:
        watcher = self._watchers.pop(name, None)
        if watcher:
            watcher.__exit__(None, None, None)
        feature = next((t for _, t in walk(output) if t.is_floating_point()), None)
        if not self._active or feature is None:
            return
        for tap in self.taps:
            if tap.module == name and (tap.call or 0) == self._calls[name]:
                # A copy, because an in-place operation may follow.
                self._found[tap] = watcher.before if watcher and watcher.after is feature else feature.clone()
        self._calls[name] += 1


class _LastRelu(TorchFunctionMode):
    """Remembers the input and the output of the latest ReLU, be it a module or a function."""

    before: Any = None
    after: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _RELUS or not args:
            return func(*args, **(kwargs or {}))
        self.before = args[0].clone()
        self.after = func(*args, **(kwargs or {}))
        return self.after


def _only(module: nn.Module, hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap a hook so that a deep copy of the module, such as a moving average, does not trigger it."""
    return lambda called, *arguments: hook(*arguments) if called is module else None


def _channels_first(feature: Tensor, axis: int | None) -> Tensor:
    feature = feature.to(torch.promote_types(feature.dtype, torch.float32))
    return feature.movedim(axis or 1, 1) if feature.ndim > 2 else feature.reshape(len(feature), -1, 1)
