"""What a penalty acts on: a number for each unit's strength, and the gates that put it into the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from thinner.calibration.taps import consumers
from thinner.core.torch_private import parameter_table, tree_map_only
from thinner.core.weights import TensorPlace, Ties, named_tensors
from thinner.graph import Graph, Group, Op, Value
from thinner.graph.layers import Layer, find_layers
from thinner.optim.proximal import ratio
from thinner.structured.channels import (
    CandidateUnits,
    DenseReader,
    Slices,
    is_module,
    readers,
    scale,
    with_tensors,
)

Draw: TypeAlias = Callable[[Tensor, int], Tensor]
"""Gives the gates at some places of `values` for a number of examples, as (examples, gates) or (1, gates)."""


class Scales:
    """Strengths that a hook's optimizer steps. `values` start at about 1, and `units` says whose each is."""

    values: nn.Parameter
    units: Tensor
    sizes: Tensor
    """What each value stands for when it is 1."""

    def attach(self, draw: Draw, *, per_example: bool) -> ExitStack:
        """Put any gates into the model, until the stack is closed."""
        return ExitStack()

    def read(self) -> Tensor:
        """Give `values` the gradient of the loss after a backward pass, and return that gradient."""
        raise NotImplementedError

    def write(self) -> None:
        """Make the model follow `values` after a step."""

    def fold(self) -> None:
        """Multiply any gates into the model's own weights."""

    def _gradient(self) -> Tensor:
        if self.values.grad is None:
            self.values.grad = torch.zeros_like(self.values)
        return self.values.grad


class Factors(Scales):
    """A gate for each unit or, in the groups that `norms` names, the gammas of these BatchNorms."""

    def __init__(
        self, channels: CandidateUnits, model: nn.Module, norms: Mapping[Group, Sequence[Op]] | None = None
    ) -> None:
        self.channels, self.model, self.tensors = channels, model, named_tensors(model)
        names = {group: {op.args["weight"].name for op in ops} for group, ops in (norms or {}).items()}
        found = channels.slices(lambda group: (m for m in group.members if m.tensor in names.get(group, ())))
        self.gammas = {part.tensor: (part.units < channels.count).nonzero()[:, 0] for part in found}
        """The positions in each BatchNorm's weight that have a value. Their values come first."""
        self._gated = channels.consumer_slices(group for group in channels.groups if group not in names)
        is_gated = torch.tensor([group not in names for group in channels.groups], device=channels.device)
        gated = is_gated[channels.owners].nonzero()[:, 0]
        self.units = torch.cat([*(part.units[self.gammas[part.tensor]] for part in found), gated])
        self._first_gate = first = len(self.units) - len(gated)
        self.gate_of = torch.zeros_like(channels.owners)  # the place of each gated unit's value
        self.gate_of[gated] = torch.arange(first, len(self.units)).to(gated)
        start = [self.tensors[name].detach()[at].float() for name, at in self.gammas.items()]
        values = torch.cat([*start, channels.unit_costs.new_ones(len(gated))])
        self.sizes = torch.ones_like(values)
        self.sizes[:first] = values[:first].abs().mean().nan_to_num(1).item() or 1
        self.values = nn.Parameter(values / self.sizes)

    def attach(self, draw: Draw, *, per_example: bool) -> ExitStack:
        """Gate the slices that read the units. A gate at zero is the same as removing its unit.

        Scaling a weight costs far less than scaling its input, so only `per_example` does the latter.
        """
        graph, hooks, ties = self.channels.graph, ExitStack(), Ties(self.model)
        inputs = [r for r in readers(self.channels, self._gated) if per_example and is_module(graph, r.layer)]
        for reader in inputs:
            layer = self.model.get_submodule(reader.layer.name)
            _gate_input(hooks, layer, reader, _AxisFactors(self.gate_of, reader.slices, draw))
        for slices in self._gated:
            if not any(slices is reader.slices for reader in inputs):
                values = filter(None, (trace.tensors.get(slices.tensor) for trace in graph.traces))
                users = {op.module for value in values for op in value.readers}
                factors = _AxisFactors(self.gate_of, slices, draw)
                for user in sorted(u for u in users if not any(_lies_in(u, other) for other in users)):
                    places = ties.places[self.model.get_parameter(slices.tensor)]
                    _gate_weight(hooks, self.model.get_submodule(user), places, slices, factors)
        return hooks

    def read(self) -> Tensor:
        gradient = self._gradient()
        for gamma, at, part in self._parts(gradient):
            part.copy_(gamma.grad[at] if gamma.grad is not None else torch.zeros_like(part))
        return gradient.mul_(self.sizes)

    def write(self) -> None:
        for gamma, at, part in self._parts(self.values * self.sizes):
            gamma[at] = part.to(gamma.dtype)

    def fold(self) -> None:
        scale(with_tensors(self._gated, self.tensors), self.values[self.gate_of])
        gates = self.values[self._first_gate :]
        gates.copy_(gates != 0)

    def _parts(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        parts = values[: self._first_gate].split([len(at) for at in self.gammas.values()] or [0])
        for (name, at), part in zip(self.gammas.items(), parts, strict=False):
            yield self.tensors[name], at, part


class Norms(Scales):
    """The L2 norm of each unit's slices of some weights, as a multiple of its group's mean at the start."""

    def __init__(self, channels: CandidateUnits, model: nn.Module, slices: Sequence[Slices]) -> None:
        self.channels, self.parts = channels, list(with_tensors(slices, named_tensors(model)))
        self.units = torch.arange(channels.count, device=channels.device)
        norms = self._norms()
        self.sizes = channels.by_group(norms, "mean").clamp(min=1e-30)
        self.values = nn.Parameter(norms / self.sizes)
        self._before = self.values.detach().clone()

    def read(self) -> Tensor:
        self._before = self._norms() / self.sizes
        self.values.copy_(self._before)
        products = ((slices, w.float() * w.grad.to_dense()) for slices, w in self.parts if w.grad is not None)
        return self._gradient().copy_(ratio(self.channels.totals(products), self._before))

    def write(self) -> None:
        scale(self.parts, ratio(self.values.clamp_(min=0), self._before))

    def _norms(self) -> Tensor:
        return self.channels.totals((slices, w.detach().float().square()) for slices, w in self.parts).sqrt()


def closing_norms(channels: CandidateUnits, model: nn.Module) -> tuple[dict[Group, list[Op]], list[Layer]]:
    """Find the groups whose units can be removed once some gammas are zero, with those BatchNorms.

    Such a unit is a constant, which its readers must absorb. Also return the readers that need a bias for it.
    """
    graph, found, unbiased = channels.graph, {}, list[Layer]()
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for group, reading in consumers(graph, find_layers(channels.graph)).items():
        norms = _norms_before(graph, group, [value for layer, _ in reading for value in layer.reads])
        lacking = [layer for layer, _ in reading if not layer.shiftable]
        if (
            group in channels.starts
            and norms
            and all(op.args["weight"].name in trainable for op in norms)
            and all(_takes_bias(graph, layer) for layer in lacking)
        ):
            found[group] = norms
            unbiased += lacking
    return found, list(dict.fromkeys(unbiased))


def _norms_before(graph: Graph, group: Group, values: list[Value]) -> list[Op]:
    """List the last BatchNorm on each path of the group to the values, or nothing if a path has none."""
    norms, seen = [], set()
    while values:
        op = values.pop().producer
        if op is None or op in seen:
            continue
        seen.add(op)
        carriers = [v for v in op.inputs if any(group in graph.groups_on(axis) for axis in graph.axes[v])]
        if op.name == "batch_norm" and op.args["weight"]:
            norms.append(op)
        elif graph.facts[op].sources or (carriers and not any(value.from_input for value in carriers)):
            return []
        else:
            values += [value for value in carriers if value.from_input]
    return norms


def _takes_bias(graph: Graph, layer: Layer) -> bool:
    module = graph.model.get_submodule(layer.name)
    return (
        type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        and module.bias is None
        and is_module(graph, layer)
    )


class _AxisFactors:
    """Draws the factors along one axis. The positions of one unit share a draw."""

    def __init__(self, gate_of: Tensor, slices: Slices, draw: Draw) -> None:
        units, self.inverse = slices.units.unique(return_inverse=True)
        self.gates, self.draw = gate_of[units[units < len(gate_of)]], draw
        self.ungated = len(units) - len(self.gates)

    def __call__(self, examples: int) -> Tensor:
        factors = self.draw(self.gates, examples)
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
