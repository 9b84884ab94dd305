"""Intercepting the calls of a model's modules for the length of one forward pass.

Unlike a hook, a handler can skip the call, and is seen only by the thread that set it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

from torch import nn

from thinner.core.forward import ForwardOverride

Handler: TypeAlias = Callable[..., Any]
"""Takes the function that does the call, then the call's arguments, and returns the output."""

_handlers: ContextVar[tuple[Mapping[nn.Module, Handler], ...]] = ContextVar("handlers", default=())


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


def disallow_handlers(model: nn.Module) -> None:
    """Undo `allow_handlers` throughout a model."""
    for module in model.modules():
        if found := HandledForward.find(module):
            found.remove()


@contextmanager
def handling(handlers: Mapping[nn.Module, Handler]) -> Iterator[None]:
    """Hand these modules' calls to their handlers, which proceed to those that were set before."""
    token = _handlers.set((*_handlers.get(), handlers))
    try:
        yield
    finally:
        _handlers.reset(token)
