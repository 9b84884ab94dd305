"""Finding regions: the largest modules of a model whose whole work can become one program."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from thinner.core.forward import has_own_forward
from thinner.core.torch_private import has_forward_hooks
from thinner.core.weights import named_tensors
from thinner.graph import Call, Trace, Value
from thinner.graph.layers import read_product
from thinner.graph.trace import TRANSPARENT
from thinner.kernels.layer import SparseLayer
from thinner.kernels.lowering import Lowering, NotCompilable, evaluate, is_flat_linear
from thinner.nn.sparse import Choice, Program


@dataclass(frozen=True, eq=False)
class Region:
    """A module, as steps with their weights."""

    name: str
    calls: list[Call]
    spatial: bool
    layers: list[SparseLayer]
    reads: list[tuple[int, ...]]
    """The shape of each step's source in the first call."""

    def program(self, layout: Any) -> Program:
        """Return the steps without their weights."""
        steps, int8 = tuple(layer.step for layer in self.layers), self.layers[0].scales is not None
        return Program(
            arity=len(self.calls[0].inputs), spatial=self.spatial, steps=steps, layout=layout, int8=int8
        )

    def choosing(self, choices: Iterable[Choice]) -> Self:
        """Return the region with these kernels for its steps."""
        pairs = zip(self.layers, choices, strict=True)
        return replace(self, layers=[layer.changed(choice=choice) for layer, choice in pairs])


def find_regions(
    model: nn.Module, trace: Trace, barred: Mapping[str, str]
) -> tuple[list[Region], dict[str, str]]:
    """Return the regions in the order in which they run, and why each other module is in none.

    A module's code is only replaced if it never asks for a shape, so its ops hold for inputs of any size.
    """
    calls: dict[str, list[Call]] = defaultdict(list)
    for call in trace.calls:
        calls[call.module].append(call)
    regions: list[Region] = []
    reasons = dict(barred)
    tensors = named_tensors(model)
    for name in sorted(calls, key=len):
        if name not in barred and not any(is_within(name, region.name) for region in regions):
            try:
                regions.append(_region(model, trace, calls[name], tensors))
            except NotCompilable as error:
                reasons[name] = str(error)
    return sorted(regions, key=lambda region: region.calls[0].start), reasons


def is_within(name: str, outer: str) -> bool:
    """Return whether a module is `outer` or one of its parts."""
    return not outer or f"{name}.".startswith(f"{outer}.")


def _region(model: nn.Module, trace: Trace, calls: list[Call], tensors: dict[str, torch.Tensor]) -> Region:
    name, first = calls[0].module, calls[0]
    module = model.get_submodule(name)
    lowering, *others = (Lowering(trace, call) for call in calls)
    inside = [
        c for c in trace.calls if first.start <= c.start and c.stop <= first.stop and _is_under(c, first)
    ]
    if any(call.measures and not is_flat_linear(trace, call) for call in inside):
        raise NotCompilable("its module's code depends on the shape of its input")
    if any(has_forward_hooks(part) or has_own_forward(part) for part in module.modules()):
        raise NotCompilable("its module has hooks")
    parameters = list(inspect.signature(module.forward).parameters)
    if len(parameters) != len(first.inputs) or (not name and parameters != ["input"]):
        raise NotCompilable("its module can be called in other ways")
    if any(other.steps() != lowering.steps() for other in others):
        raise NotCompilable("its module does not do the same in each call")
    reads = [draft.source.shape for draft in lowering.drafts.values()]
    return Region(name, calls, lowering.spatial, lowering.layers(tensors), reads)


def _is_under(call: Call | None, outer: Call) -> bool:
    return call is not None and (call is outer or _is_under(call.parent, outer))


def stays_inside(region: Region, regions: Iterable[Region]) -> bool:
    """Return whether only programs and elementwise ops, which take any strides, read a region's results."""
    spans = [range(call.start, call.stop) for each in regions for call in each.calls]
    waiting: list[Value] = [call.outputs[0] for call in region.calls]
    seen = set(waiting)
    while waiting:
        if (value := waiting.pop()).returned:
            return False
        for op in (op for op in value.readers if not any(op.index in span for span in spans)):
            if op.name not in TRANSPARENT and torch.Tag.pointwise not in op.function.tags:
                return False
            waiting += set(op.outputs) - seen
            seen.update(op.outputs)
    return True


def weighted_modules(model: nn.Module, trace: Trace) -> dict[str, float]:
    """Return each module that applies a weight, with the share of zeros in that weight."""
    tensors, shares = named_tensors(model), {}
    for op in trace.ops:
        if product := read_product(op):
            with suppress(NotCompilable):
                shares[op.module] = float((evaluate(product.weight, tensors) == 0).float().mean())
    return shares
