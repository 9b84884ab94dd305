"""Running a model in float64 on the CPU, whatever its own dtype and device, without converting it whole."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from thinner.state import hushed


@contextmanager
def in_float64() -> Iterator[None]:
    """Convert each op's arguments as it runs. Machines then differ only in the last digits."""
    default = torch.get_default_dtype()
    try:
        if default.itemsize < 4:  # constants that the model computes would be rounded to it
            torch.set_default_dtype(torch.float32)
        with hushed(), warnings.catch_warnings(action="ignore"), torch.device("cpu"), _Converting():
            yield
    finally:
        torch.set_default_dtype(default)


class _Converting(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", "") not in ("__get__", "__set__", "size", "dim"):
            args, kwargs = tree_map(_converted, (args, kwargs))
        return tree_map(_converted, function(*args, **kwargs or {}))


def _converted(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", _converted(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value
