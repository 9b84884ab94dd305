"""How a router takes part in a model's own `forward`, while every module keeps its name and its type."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from thinner.core.batches import MASK
from thinner.core.errors import ThinnerError
from thinner.core.forward import ForwardOverride
from thinner.core.torch_private import child_table, tree_map_only

Layout: TypeAlias = Literal["map", "image", "tokens", "first"]
"""Channels on axis 1, read as their means or as a small image; or last, read in all tokens or the first."""
NAME = "thinner_router"
"""The attribute under which a model holds its router."""
FAR = 1e4
"""Beyond every score, and within the range of float16."""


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


class Threshold(nn.Module):
    """The one setting of a router. The higher it is, the less work is done."""

    value: Tensor

    def __init__(self, value: float) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor(value))

    def forward(self, scores: Tensor) -> Tensor:
        """Return True where the work is to be done."""
        return scores > self.value

    @property
    def density(self) -> float:
        """The share of the parts that run, if the value is the share to skip."""
        return 1 - float(self.value)


def count_of(total: int, density: float) -> int:
    """Return a share of `total` parts, rounded up, and at least one."""
    return max(1, math.ceil(round(total * density, 4)))


@dataclass
class CallState:
    """What a router remembers during one call of the model. Each thread has its own."""

    router: "Router"
    mask: Tensor | None
    values: dict[Any, Any] = field(default_factory=dict)


_state: ContextVar[CallState | None] = ContextVar("state", default=None)


class Router(nn.Module):
    """Holds all that a method adds to a model, and decides what runs. At first it skips nothing."""

    branches: ClassVar[bool] = True
    """Whether the ops that run depend on the input."""
    fixed_share: ClassVar[bool] = False
    """Whether the threshold is a share of parts to skip for every input, rather than a score."""

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule]) -> None:
        super().__init__()
        self.routed_modules = tuple(routed_modules)
        self.threshold = Threshold(0.0 if self.fixed_share else -FAR)
        self.override: Callable[[int, PendingCall], Any] | None = None
        """Stands in for `run_module` while a method trains the model."""
        names = list(inspect.signature(model.forward).parameters)
        self._mask_at = names.index(MASK) if MASK in names else len(names)

    def run_model(self, call: PendingCall) -> Any:
        """Answer a call of the whole model."""
        return call()

    def run_module(self, index: int, call: PendingCall) -> Any:
        """Answer a call of one routed module."""
        return call()

    def forward(self, x: Any) -> Any:
        """Pass the input through, since a model that is a `Sequential` calls all of its children."""
        return x

    @property
    def state(self) -> CallState | None:
        """The state of the model's current call, or None if a part of the model was called on its own."""
        state = _state.get()
        return state if state and state.router is self else None

    @property
    def mask(self) -> Tensor | None:
        """The padding mask that the model was given."""
        return state.mask if (state := self.state) else None

    def install(self, model: nn.Module) -> None:
        """Take over the calls of the model and of the routed modules."""
        for index, routed in enumerate(self.routed_modules):
            RoutedForward(model.get_submodule(routed.module), routed, self, index).install()
        RoutedForward(model, RoutedModule(""), self, None).install()
        model.add_module(NAME, self)
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):  # or its layers would get rows of unequal length
                module.use_nested_tensor = False

    def enter(self, call: PendingCall) -> Any:
        """Answer a call of the whole model, within a fresh state."""
        if self.branches and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            raise ThinnerError(
                "The model chooses its path for each input, and an exported file would keep only the path of "
                "the example. Serve it from PyTorch with thinner.save and thinner.load, or use "
                "thinner.compress, whose results export."
            )
        mask = call.args[self._mask_at] if self._mask_at < len(call.args) else call.kwargs.get(MASK)
        token = _state.set(CallState(self, mask if isinstance(mask, Tensor) and mask.ndim == 2 else None))
        try:
            return self.run_model(call)
        finally:
            _state.reset(token)


class RoutedForward(ForwardOverride):
    """Hands each call of a module to a router. The whole model has no `index`."""

    def __init__(self, module: nn.Module, routed: RoutedModule, router: Router, index: int | None) -> None:
        super().__init__(module)
        self.routed, self.router, self.index = routed, router, index

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        router, call = self.router, PendingCall(self.routed, self.module, self.__wrapped__, args, kwargs)
        if self.index is None:
            return router.enter(call)
        return (router.override or router.run_module)(self.index, call)


def router_of(model: nn.Module) -> Any:
    """Return the router of an adaptive model, or None."""
    return None if isinstance(model, torch.jit.ScriptModule) else child_table(model).get(NAME)


def check_static(model: nn.Module) -> None:
    """Refuse an adaptive model, for work that takes one run to show all of it."""
    if any(map(router_of, model.modules())):
        raise ThinnerError(
            "The model is adaptive already, so no one run shows all of it. Work on the original and make "
            "that adaptive last. thinner.recalibrate sets an adaptive model to another budget."
        )
