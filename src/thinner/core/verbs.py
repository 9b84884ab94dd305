"""The opening that all verbs share: common checks, the seed, the grad mode, and a record of the call."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from thinner.core.errors import ThinnerError, brief, check_count
from thinner.core.state import seeded
from thinner.core.weights import check_device

P = ParamSpec("P")
R = TypeVar("R")

_COUNTS = {"steps": 0, "samples": 2, "seed": 0, "round_to": 1}
"""The arguments that are whole numbers in every verb, each with its least value."""


class VerbCall(NamedTuple):
    """The name of a verb and the arguments that it was called with."""

    name: str
    bound: inspect.BoundArguments


current_call: ContextVar[VerbCall | None] = ContextVar("current_call", default=None)
"""The innermost verb that is running. A report takes its `command` from here."""


def verb(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function that works on a model, so that it opens as every verb does.

    `steps`, `samples`, `seed` and `round_to` are checked and become plain ints. The function then runs
    outside inference mode, with the global generators seeded by `seed` (0 if it has none). The caller's
    generators and grad mode come back afterwards, also after an error. Gradients are on: to turn them off,
    put `@torch.no_grad()` below this decorator.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def opened(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        for name, value in bound.arguments.items():
            if name in _COUNTS and value is not signature.parameters[name].default:
                check_count(name, value, _COUNTS[name])
                bound.arguments[name] = int(value)
        token = current_call.set(VerbCall(function.__name__, bound))
        try:
            with seeded(bound.arguments.get("seed", 0)), torch.inference_mode(False):
                return function(*bound.args, **bound.kwargs)
        finally:
            current_call.reset(token)

    return opened


def stated_arguments() -> dict[str, Any]:
    """Return the arguments of the running verb that are not its defaults, any further keywords included."""
    call, stated = current_call.get(), dict[str, Any]()
    assert call
    for name, value in call.bound.arguments.items():
        parameter = call.bound.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            stated |= value
        elif type(value) is not type(parameter.default) or value != parameter.default:
            stated[name] = value
    return stated


def training_device(name: str | None) -> torch.device | None:
    """Return the device that a verb's `train_on` names, after checking that this machine has it."""
    check_device(str(name))
    try:
        return None if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ThinnerError(f"train_on={name!r} is no device of this machine ({brief(error)}).") from error
