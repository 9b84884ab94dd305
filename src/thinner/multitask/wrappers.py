"""What methods add to a user's model: modules around it, parts within it, and handlers of its calls.

Unlike a hook, a handler can skip the call, and is seen only by the thread that set it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.forward import ForwardOverride, SignatureOf
from thinner.core.weights import device_of, dtype_of
from thinner.training.optimizer import FRESH_RATE

Handler: TypeAlias = Callable[..., Any]
"""Takes the function that does the call, then the call's arguments, and returns the output."""

_handlers: ContextVar[tuple[Mapping[nn.Module, Handler], ...]] = ContextVar("handlers", default=())


class Headed(nn.Module):
    """A backbone, and a head that reads what it returns."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head, self.training = backbone, head, backbone.training
        SignatureOf(self, backbone).install()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.head(self.backbone(*args, **kwargs))


class Rewired(nn.Module):
    """A task's `model` with connections between its modules that no plain model has."""

    model: nn.Module


class AddedPart(nn.Module):
    """A module that a method adds to the backbone."""

    rate: ClassVar[float | None] = FRESH_RATE
    """The part's learning rate. None takes the run's."""

    def placed(self, model: nn.Module) -> Self:
        """Move the part to the model's device and dtype, and return it."""
        return self.to(device_of(model), dtype_of(model))


def conv_norm(dims: int, inputs: int, outputs: int, kernel: int = 1) -> nn.Sequential:
    """Build a convolution over `dims` axes of positions, which keeps their lengths, and a BatchNorm."""
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[dims - 1]
    return nn.Sequential(conv(inputs, outputs, kernel, padding=kernel // 2, bias=False), norm(outputs))


def pool(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Average (samples, channels, *positions) down to `size`."""
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="area")


class HandledForward(ForwardOverride):
    """Passes a module's calls through the handlers that are set for it. Without any it changes nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        proceed = self.__wrapped__
        for handlers in _handlers.get():
            if handler := handlers.get(self.module):
                proceed = partial(handler, proceed)
        return proceed(*args, **kwargs)


def allow_handlers(module: nn.Module) -> None:
    """Open a module's calls to handlers."""
    if not HandledForward.find(module):
        HandledForward(module).install()


@contextmanager
def handling(handlers: Mapping[nn.Module, Handler]) -> Iterator[None]:
    """Hand these modules' calls to their handlers, which proceed to those that were set before."""
    token = _handlers.set((*_handlers.get(), handlers))
    try:
        yield
    finally:
        _handlers.reset(token)
