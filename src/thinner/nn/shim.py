"""Correcting sizes that a module's code spells out, or derives from a width that no longer agrees."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.forward import ForwardOverride


class Rewrite(NamedTuple):
    """In calls of `function` on a tensor of `rank` axes with `arity` integers, replace one of those."""

    function: str
    rank: int
    arity: int
    position: int
    old: int
    new: int


class Shim(ForwardOverride):
    """Runs a module's `forward` with some of the sizes that its code passes to torch rewritten."""

    settings = ("rewrites",)

    def __init__(self, module: nn.Module, rewrites: Iterable[Rewrite]) -> None:
        super().__init__(module)
        self.rewrites = tuple(rewrites)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Rewriting(self.rewrites):
            return super().__call__(*args, **kwargs)


class _Rewriting(TorchFunctionMode):
    def __init__(self, rewrites: tuple[Rewrite, ...]) -> None:
        super().__init__()
        self.rewrites = rewrites

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if rewrites := [rewrite for rewrite in self.rewrites if rewrite.function == name]:
            given = integers((args, kwargs))
            numbers = list(given)
            for _, rank, arity, position, old, new in rewrites:
                if rank == rank_of(args) and arity == len(given) and given[position] == old:
                    numbers[position] = new
            args, kwargs = _map_integers(lambda _: numbers.pop(0), (args, kwargs))
        return function(*args, **kwargs)


def rank_of(args: Any) -> int:
    """Return the number of axes of a call's first argument, or -1 if that is no tensor."""
    return args[0].ndim if args and isinstance(args[0], Tensor) else -1


def integers(nest: Any) -> list[Any]:
    """Return the integers in a call's arguments, in order."""
    found: list[Any] = []
    _map_integers(found.append, nest)
    return found


def _map_integers(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, slice):
        return slice(*_map_integers(function, (nest.start, nest.stop, nest.step)))
    if isinstance(nest, dict):
        return {key: _map_integers(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple | list):
        items = [_map_integers(function, item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return function(nest) if _is_integer(nest) else nest


def _is_integer(item: Any) -> bool:
    """Return whether this is a size, which under export or tracing is a symbol or a scalar tensor."""
    if isinstance(item, Tensor):
        return torch.jit.is_tracing() and item.ndim == 0 and not item.is_floating_point()
    return isinstance(item, int | torch.SymInt) and not isinstance(item, bool)
