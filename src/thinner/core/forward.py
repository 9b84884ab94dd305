"""Replacing the `forward` of one module, while the module keeps its class, its name and its state dict."""

import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self

import torch
from torch import nn

from thinner.core.errors import ThinnerError


class ForwardOverride:
    """A callable that takes the place of one module's `forward`, or of its method `name`.

    A subclass overrides `__call__`, and reaches the replaced method by `super().__call__`. Unlike a closure,
    an override is deep-copied and pickled with its module, and then acts on the copy. Overrides stack, and
    the last to be installed is the first to be called, found and removed.

    >>> class Doubled(ForwardOverride):
    ...     def __call__(self, x):
    ...         return 2 * super().__call__(x)
    >>> module = nn.Identity()
    >>> Doubled(module).install()
    >>> module(3)
    6
    >>> Doubled.find(module).remove()
    >>> module(3)
    3
    """

    name = "forward"
    previous: Callable[..., Any] | None = None
    """What stood in the place of the class's method before, if anything did."""
    settings: tuple[str, ...] = ()
    """The attributes that decide what it computes, by which a digest tells two models apart."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module, self.name = module, name

    def install(self) -> None:
        """Take over the module's calls."""
        self.previous = vars(self.module).get(self.name)
        vars(self.module)[self.name] = self

    def remove(self) -> None:
        """Give the module back the method that it had before `install`."""
        if self.previous is None:
            del vars(self.module)[self.name]
        else:
            vars(self.module)[self.name] = self.previous

    @classmethod
    def find(cls, module: nn.Module) -> Self | None:
        """Return the module's `forward` if it is an override of this class."""
        found = vars(module).get("forward")
        return found if isinstance(found, cls) else None

    @classmethod
    def acts_in(cls, model: nn.Module) -> bool:
        """Return whether any module's `forward` has an override of this class, also under others."""
        return any(isinstance(each, cls) for module in model.modules() for each in overrides_of(module))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The replaced method, where `inspect.signature` looks for it."""
        if self.previous is None:
            return MethodType(getattr(type(self.module), self.name), self.module)
        return self.previous

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None:  # not by way of `__wrapped__`, since torch.compile cannot bind a method
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)


class SignatureOf(ForwardOverride):
    """Gives a wrapper's `forward(*args, **kwargs)` the parameters of the model that it wraps.

    The parameters of `forward` decide what the items of a batch mean, so a wrapper must not hide them.
    """

    def __init__(self, wrapper: nn.Module, model: nn.Module) -> None:
        super().__init__(wrapper)
        parameters = inspect.signature(model.forward).parameters.values()
        self.__signature__ = inspect.Signature([_picklable(parameter) for parameter in parameters])


def _picklable(parameter: inspect.Parameter) -> inspect.Parameter:
    if parameter.annotation is parameter.empty:
        return parameter
    return parameter.replace(annotation=inspect.formatannotation(parameter.annotation))


def overrides_of(module: nn.Module) -> Iterator[ForwardOverride]:
    """Yield the overrides of a module's `forward`, in the order in which they are called."""
    found = vars(module).get("forward")
    while isinstance(found, ForwardOverride):
        yield found
        found = found.previous


class Refusal(ForwardOverride):
    """Takes the place of a method that an edit has made wrong, and says why."""

    def __init__(self, module: nn.Module, name: str, message: str) -> None:
        super().__init__(module, name)
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ThinnerError(self.message)


class SizeOverride(ForwardOverride):
    """An override that computes with its input's sizes, which `torch.jit` can neither script nor trace."""

    does: str
    """What the model then does, for a message."""

    def install(self) -> None:
        super().install()
        Refusal(self.module, "__prepare_scriptable__", self._refusal("script")).install()

    def refuse_tracing(self) -> None:
        """Raise under `torch.jit.trace`."""
        if torch.jit.is_tracing():
            raise ThinnerError(self._refusal("trace"))

    def _refusal(self, verb: str) -> str:
        return (
            f"torch.jit.{verb} cannot follow a model that {self.does}. Use thinner.export, or compress with "
            'using=["channels", "rank", "blocks"].'
        )


def has_own_forward(module: nn.Module) -> bool:
    """Return whether thinner or anyone else has replaced the `forward` of the module's class on it."""
    return "forward" in vars(module)


def drop_accelerate_autocast(model: nn.Module) -> None:
    """Undo the lasting wrapper that Accelerate puts around `forward`, whose casts hide the weights."""
    if has_own_forward(model) and (plain := vars(model).pop("_original_forward", None)):
        del model.forward
        if plain != model.forward:
            model.forward = plain
