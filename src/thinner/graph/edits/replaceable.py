"""Which layers can give way to another module."""

from typing import Any

import torch
from torch import nn

from thinner.core.forward import has_own_forward
from thinner.core.state import named_tensors, sandbox, seeded
from thinner.core.ties import Ties
from thinner.core.torch_private import child_table, has_forward_hooks
from thinner.graph import Graph, Op
from thinner.graph.edits.base import replace_modules
from thinner.graph.layers import VIEWS, Layer


def replaceable(graph: Graph, layers: list[Layer]) -> list[Layer]:
    """The layers that are all that their module does, and of which other code only calls the module."""
    inside: dict[str, set[str]] = {}
    for trace in graph.traces:
        for op in trace.ops:
            inside.setdefault(op.module, set()).add(op.name)
    plain = [layer for layer in layers if _is_whole_module(graph, layer, inside.get(layer.name, set()))]
    ties = Ties(graph.model)
    plain = [layer for layer in plain if not ties.is_shared(graph.model.get_parameter(layer.weight))]
    inspected = _inspected(graph, [layer.name for layer in plain])
    return [layer for layer in plain if layer.name not in inspected]


def _is_whole_module(graph: Graph, layer: Layer, ops: set[str]) -> bool:
    module = graph.model.get_submodule(layer.name)
    tensors = {f"{layer.name}.{name}" for name in named_tensors(module)}
    readers = [op for trace in graph.traces if (w := trace.tensors.get(layer.weight)) for op in w.readers]
    return (
        bool(layer.name)
        and tensors == {layer.weight, layer.bias} - {None}
        and len(ops - VIEWS) == 1
        and not (has_forward_hooks(module) or has_own_forward(module) or child_table(module))
        and all(_spans_call(op, layer) for op in readers)
    )


def _spans_call(op: Op, layer: Layer) -> bool:
    call = op.call
    if call.module != layer.name or len(call.inputs) != 1 or len(call.outputs) != 1:
        return False
    x, y = call.inputs[0], call.outputs[0]
    if layer.window.kernel:
        return (x.shape, y.shape) == (op.inputs[0].shape, op.outputs[0].shape)
    return x.shape[-1:] == (len(layer.inputs),) and y.shape == (*x.shape[:-1], len(layer.outputs))


class _Spy(nn.Module):
    """Passes a call on to a layer, and notes any other use of it."""

    layer: nn.Module
    inspected: bool

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self).update(layer=layer, inspected=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.inspected |= bool(kwargs) or len(args) != 1
        return self.layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.layer, name)
        self.inspected = True
        return found


def _inspected(graph: Graph, names: list[str]) -> set[str]:
    """The modules whose attributes other code reads, as a fused path reads `linear.weight`."""
    model = graph.model
    spies = {name: _Spy(model.get_submodule(name)) for name in names}
    with sandbox(model), seeded(0), torch.no_grad():
        replace_modules(model, {spy.layer: spy for spy in spies.values()})
        try:
            for trace in graph.traces:
                model.train(trace.training)
                trace.batch.run(model)
            for generation in graph.generations:
                generation.run(model.eval())
        except Exception:  # the model needs its layers' own types
            return set(names)
    return {name for name, spy in spies.items() if spy.inspected}
