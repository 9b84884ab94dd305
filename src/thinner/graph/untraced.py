"""The ways to call a model that no recorded run took."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from thinner.core.batches import Batch
from thinner.core.torch_private import child_table

_HOUSEKEEPING = ("_", "set_", "reset", "init", "load_", "resize_", "tie_", "freeze", "unfreeze")
"""The beginnings of the names of methods that are private, or that change a model and do not run it."""


def untraced_paths(model: nn.Module, batches: Sequence[Batch]) -> list[str]:
    """The options of `forward` that none of these calls tries, and the other methods that use the layers."""
    return [*_untried_options(model, batches), *_other_methods(model)]


def _untried_options(model: nn.Module, batches: Sequence[Batch]) -> Iterator[str]:
    parameters = inspect.signature(model.forward).parameters
    calls = [dict(zip(parameters, batch.args, strict=False)) | batch.kwargs for batch in batches]
    for name, parameter in parameters.items():
        default = parameter.default
        given = [call.get(name, default) for call in calls]
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"**{name}"
        elif isinstance(default, bool):
            yield from (f"{name}={flag}" for flag in (True, False) if all(v is not flag for v in given))
        elif default is not parameter.empty and all(_is_default(value, default) for value in given):
            yield f"{name}=..."


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _other_methods(model: nn.Module) -> Iterator[str]:
    """Those of the model's own class that take an input and name a child module."""
    for name, member in vars(type(model)).items():
        if name != "forward" and not name.startswith(_HOUSEKEEPING) and inspect.isfunction(member):
            function = inspect.unwrap(member)
            code, optional = function.__code__, len(function.__defaults__ or ())
            if code.co_argcount - optional > 1 and not child_table(model).keys().isdisjoint(code.co_names):
                yield f"{name}()"
