"""Multiplying channels by factors wherever they are read, without changing the model's modules."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from torch import Tensor, nn

from thinner.core.ties import TensorPlace, Ties
from thinner.core.torch_private import parameter_table, tree_map_only
from thinner.structured.channels import CandidateUnits, Slices
from thinner.structured.readers import DenseReader, is_module, readers

Draw: TypeAlias = Callable[[Tensor, int], Tensor]
"""Gives the factors of some units for a number of examples, of shape (examples, units) or (1, units)."""


def attach_gates(
    channels: CandidateUnits,
    model: nn.Module,
    axes: Sequence[Slices],
    draw: Draw,
    *,
    per_example: bool = False,
) -> ExitStack:
    """Gate the slices until the stack is closed. A gate at zero is the same as removing its unit.

    Scaling a weight costs far less than scaling its input, so only `per_example` does the latter.
    """
    graph, hooks = channels.graph, ExitStack()
    inputs = [r for r in readers(channels, axes) if per_example and is_module(graph, r.layer)]
    for reader in inputs:
        layer = model.get_submodule(reader.layer.name)
        _gate_input(hooks, layer, reader, _AxisFactors(channels, reader.slices, draw))
    ties = Ties(model)
    for slices in axes:
        if not any(slices is reader.slices for reader in inputs):
            values = filter(None, (trace.tensors.get(slices.tensor) for trace in graph.traces))
            users = {op.module for value in values for op in value.readers}
            for user in sorted(user for user in users if not any(_lies_in(user, other) for other in users)):
                places = ties.places[model.get_parameter(slices.tensor)]
                _gate_weight(
                    hooks, model.get_submodule(user), places, slices, _AxisFactors(channels, slices, draw)
                )
    return hooks


class _AxisFactors:
    """Draws the factors along one axis. The positions of one unit share a draw."""

    def __init__(self, channels: CandidateUnits, slices: Slices, draw: Draw) -> None:
        units, self.inverse = slices.units.unique(return_inverse=True)
        self.units, self.draw = units[units < channels.count], draw
        self.ungated = len(units) - len(self.units)

    def __call__(self, examples: int) -> Tensor:
        factors = self.draw(self.units, examples)
        return nn.functional.pad(factors, (0, self.ungated), value=1.0).index_select(1, self.inverse)


# The hooks are closures, so that a deep copy of the model neither copies the method nor is gated by it.


def _gate_input(hooks: ExitStack, owner: nn.Module, reader: DenseReader, factors: _AxisFactors) -> None:
    def gated(x: Tensor) -> Tensor:
        drawn = factors(len(x)).to(x.dtype)
        return x * drawn.view(len(drawn), *[1] * (x.ndim - 2), -1).movedim(-1, reader.dim)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, gated, (args, kwargs)) if module is owner else None

    hooks.enter_context(owner.register_forward_pre_hook(enter, with_kwargs=True))


def _gate_weight(
    hooks: ExitStack, user: nn.Module, places: Sequence[TensorPlace], slices: Slices, factors: _AxisFactors
) -> None:
    """Swap a scaled weight in for the real one while `user` runs, as `torch.func.functional_call` does."""
    _, first, attribute = places[0]
    real: list[Tensor] = []

    def put(weight: Tensor) -> None:
        for _, holder, name in places:
            parameter_table(holder)[name] = weight

    def enter(module: nn.Module, args: Any) -> None:
        if module is user:
            weight = parameter_table(first)[attribute]
            real.append(weight)
            put(weight * slices.shaped(factors(1)[0].to(weight.dtype), weight.ndim))

    def leave(module: nn.Module, *_: Any) -> None:
        if module is user and real:
            put(real.pop())

    def restore() -> None:  # Ctrl-C passes by even the hooks that are always called
        while real:
            put(real.pop())

    hooks.callback(restore)
    hooks.enter_context(user.register_forward_pre_hook(enter))
    hooks.enter_context(user.register_forward_hook(leave, always_call=True))


def _lies_in(module: str, other: str) -> bool:
    return module != other and (not other or module.startswith(f"{other}."))
