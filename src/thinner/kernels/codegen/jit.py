"""What the loops that Numba compiles have in common."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic


def cached(decorator: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Give one of Numba's decorators a cache on disk, wherever there is a folder to write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return decorator(cache=True, error_model="numpy")(function)
        except RuntimeError:
            return decorator(error_model="numpy")(function)

    return decorate


jit = cached(partial(njit, nogil=True))


def _call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the machine code at an address on a tuple of 64-bit integers. It may return a C int."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = [builder.extract_value(given[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(values))
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.int32(types.int64, arguments), write


def _pointer(typing: Any, address: Any) -> Any:
    """An address as a pointer."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.inttoptr(given[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), write


call: Any = intrinsic(_call)
pointer: Any = intrinsic(_pointer)
