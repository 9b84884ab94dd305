"""Running a model with every op intercepted, on which both recording and replaying build."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.batches import Batch
from thinner.core.state import sandbox, seeded
from thinner.core.torch_private import (
    OpOverload,
    TorchDispatchMode,
    below_autograd,
    is_composite,
    item_op,
    schema_of,
)
from thinner.graph.rules import op_name, rule_for
from thinner.graph.trace import Site
from thinner.nn.shim import integers, rank_of

_ESCAPES = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"})
_MEASURES = frozenset({"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"})


class Interceptor(TorchDispatchMode):
    """A mode that hands each op to `handle`. A composite op without a rule is first decomposed.

    No autograd kernel sits above this mode, so that linear layers, attention, norms and recurrent
    layers arrive whole.
    """

    site: Site | None = None
    _draws = 0

    def handle(self, function: OpOverload, name: str, args: dict[str, Any]) -> Any:
        """Run one op. `args` holds the arguments that were given, by name."""
        raise NotImplementedError

    def escape(self, function: str, tensor: Tensor) -> None:
        """Note that Python reads a tensor's values without an op."""

    def measure(self, tensor: Tensor) -> None:
        """Note that Python reads a tensor's shape."""

    def dtype(self, tensor: Tensor) -> torch.dtype:
        """Return the dtype that the model's code is told when it asks for a tensor's."""
        return tensor.dtype

    def run(self, model: nn.Module, batch: Batch, *, training: bool) -> Any:
        """Run the model once, always from the same random state, and leave it as it was.

        The run is as under `inference_mode`, but a tensor that the model's code caches is fit for training.
        """
        with sandbox(model), seeded(0), warnings.catch_warnings(action="ignore"), ExitStack() as restore:
            restore.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # a cached cast would hide its parameter
            model.train(training)
            with below_autograd(), torch.jit.optimized_execution(False), _Sites(self), self:
                return batch.feed(model)

    def __torch_dispatch__(
        self,
        function: OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, names, composite = _describe(function)
        if composite and rule_for(function) is None:
            with self:
                return function.decompose(*args, **kwargs or {})
        if is_random(function):  # what one op draws must not depend on how much earlier ones drew
            self._draws += 1
            torch.default_generator.manual_seed(self._draws)
        return self.handle(function, name, dict(zip(names, args, strict=False)) | (kwargs or {}))


class _Sites(TorchFunctionMode):
    """A mode that tells the interceptor which Python call is under way. It also turns fused paths off."""

    def __init__(self, interceptor: Interceptor) -> None:
        self.interceptor = interceptor

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _ESCAPES:
            self.interceptor.escape(name, args[0])
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if args and (name in _MEASURES or attribute in _MEASURES):
            self.interceptor.measure(args[0])
        if name != "__get__":
            self.interceptor.site = Site(name, rank_of(args), tuple(integers((args, kwargs))))
        elif getattr(function, "__self__", None) is Tensor.dtype:
            return self.interceptor.dtype(args[0])
        return function(*args, **kwargs or {})


def execute(function: OpOverload, args: dict[str, Any]) -> Any:
    """Run an op. A meta tensor holds no values, so code that asks for one is told zero."""
    if function is item_op and args["self"].is_meta:
        args = {"self": torch.zeros_like(args["self"], device="cpu")}
    return function(**args)


@cache
def _describe(function: OpOverload) -> tuple[str, list[str], bool]:
    return op_name(function), list(defaults(function)), is_composite(function)


@cache
def is_random(function: OpOverload) -> bool:
    """Return whether an op may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in function.tags


@cache
def defaults(function: OpOverload) -> dict[str, Any]:
    """Return every argument of an op, in order, with its default or None."""
    return {argument.name: argument.default_value for argument in schema_of(function).arguments}
