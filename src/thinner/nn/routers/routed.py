"""A module whose calls a router takes over, and one such call."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from thinner.core.torch_private import tree_map_only

Layout: TypeAlias = Literal["map", "image", "tokens", "first"]
"""Channels on axis 1, read as their means or as a small image; or last, read in all tokens or the first."""


class Features(NamedTuple):
    """The layout and the width of the features that a router scores."""

    layout: Layout
    channels: int


class RoutedModule(NamedTuple):
    """What must be known of a module to run it on only some rows. A plan lists these under "stations"."""

    module: str
    reads: Features | None = None
    shared: tuple[int | str, ...] = ()
    """The positions and keywords of the arguments that have no row for each sample."""
    length: int | None = None
    """The length of the tuple that the module returns, whose first item alone is a tensor."""
    zeros: tuple[int | None, ...] | None = None
    """A skipped row gives zeros of this shape, where None is the input's size. Without it, its input."""
    source: int | None = None
    """The index of the earlier routed module whose channels this one reads."""

    def unpack(self, output: Any) -> Tensor:
        """Return the tensor in the module's output."""
        return output if self.length is None else output[0]

    def pack(self, y: Tensor) -> Any:
        """Wrap a tensor in the form of the module's output."""
        return y if self.length is None else (y, *[None] * (self.length - 1))


class PendingCall(NamedTuple):
    """A call of a routed module that has not been made yet."""

    routed: RoutedModule
    module: Any
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    @property
    def x(self) -> Tensor:
        """The first tensor among the arguments."""
        return next(item for item in (*self.args, *self.kwargs.values()) if isinstance(item, Tensor))

    def rows(self, chosen: Tensor) -> "PendingCall":
        """Return the call for the rows that are true in `chosen`."""

        def part(key: int | str, value: Any) -> Any:
            if key in self.routed.shared:
                return value
            return tree_map_only(Tensor, lambda t: t[chosen] if t.shape[:1] == chosen.shape else t, value)

        return self._replace(
            args=tuple(part(*item) for item in enumerate(self.args)),
            kwargs={key: part(key, value) for key, value in self.kwargs.items()},
        )

    def only(self, chosen: Tensor) -> Any:
        """Return the output for the whole batch, of which only the chosen rows are computed."""
        flags, routed = chosen.tolist(), self.routed
        if all(flags):
            return self()
        if not any(flags):
            return routed.pack(self.skipped())
        y = routed.unpack(self.rows(chosen)())
        rest = self.x if routed.zeros is None else y.new_zeros(len(flags), *y.shape[1:])
        return routed.pack(rest.index_put((chosen,), y.to(rest.dtype)))

    def skipped(self) -> Tensor:
        """Return what stands in for the module's output when it is skipped."""
        x, zeros = self.x, self.routed.zeros
        if zeros is None:
            return x
        return x.new_zeros(len(x), *(x.shape[axis] if n is None else n for axis, n in enumerate(zeros, 1)))
