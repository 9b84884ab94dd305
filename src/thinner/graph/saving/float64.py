"""Running a model in float64 on the CPU, whatever its own dtype and device, without converting it whole."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.state import hushed
from thinner.core.torch_private import tree_leaves, tree_map, tree_map_only

_JITTER = 1e-11
"""Far more than float64 rounds by, and far less than a probe tolerates."""
_READS_NO_VALUES = ("__get__", "__set__", "size", "dim")


@contextmanager
def in_float64(*, jitter: bool = False) -> Iterator[None]:
    """Convert each op's arguments as it runs. Machines then differ only in the last digits.

    With `jitter`, the results of ops on parameters are a little off, as on another machine.
    """
    default = torch.get_default_dtype()
    try:
        if default.itemsize < 4:  # constants that the model computes would be rounded to it
            torch.set_default_dtype(torch.float32)
        with hushed(), warnings.catch_warnings(action="ignore"), torch.device("cpu"), _Converting(jitter):
            yield
    finally:
        torch.set_default_dtype(default)


class _Converting(TorchFunctionMode):
    def __init__(self, jitter: bool) -> None:
        super().__init__()
        self.jitter = jitter

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def call(dtype: torch.dtype) -> Any:
            converted, keywords = _converted((args, kwargs or {}), dtype)
            return _converted(function(*converted, **keywords), torch.float64)

        if getattr(function, "__name__", "") in _READS_NO_VALUES:
            return _converted(function(*args, **kwargs or {}), torch.float64)
        try:
            result = call(torch.float64)
        except RuntimeError:  # a few ops, such as the grouped products of experts, have no float64
            result = call(torch.float32)
        if self.jitter and any(isinstance(leaf, nn.Parameter) for leaf in tree_leaves((args, kwargs))):
            return tree_map_only(Tensor, _jittered, result)
        return result


def _jittered(tensor: Tensor) -> Tensor:
    return tensor * (1 + _JITTER * torch.rand_like(tensor)) if tensor.is_floating_point() else tensor


def _converted(nest: Any, dtype: torch.dtype) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to("cpu", convert(value.dtype))
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return dtype.to_complex() if value.is_complex else dtype
        return torch.device("cpu") if isinstance(value, torch.device) else value

    return tree_map(convert, nest)
