"""Finding the layers and the tables of tokens that can be replaced by factors, by trying it on the model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.forward import has_own_forward
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone, sandbox, seeded
from thinner.core.ties import Ties
from thinner.core.torch_private import child_table, has_forward_hooks
from thinner.core.weights import named_tensors
from thinner.graph import Graph, Op
from thinner.graph.edits.base import replace_modules
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import FactorizeTable
from thinner.graph.layers import VIEWS, Layer, Table


def replaceable(graph: Graph, layers: list[Layer]) -> list[Layer]:
    """Return the layers that are all that their module does, and whose module other code only calls."""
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
    """A stand-in that passes calls on to a layer, and notes any other use of it."""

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
    """Return the modules whose attributes other code reads, as a fused path reads `linear.weight`."""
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


def set_table(model: nn.Module, weight: str, basis: Tensor, rows: Tensor) -> None:
    """Replace the table, in place and in all its uses, by the product of `rows` and `basis`."""
    holders = Ties(model).holders(model.get_parameter(weight))
    apply_edits(model, [FactorizeTable(weight=weight, rank=len(basis))])
    for name, table in holders.items():
        first, second = model.get_submodule(name).children()
        linear = second if first is table else first
        linear.get_parameter("weight").detach().copy_(basis.T if first is table else basis)
        table.get_parameter("weight").detach().copy_(rows)


def shortenable(graph: Graph, tables: Sequence[Table]) -> list[Table]:
    """Return the tables that can be factorized: a trial with an exact pair of factors changes no output."""
    want = outputs_on(graph.model, graph.runs) if tables else []
    passed = []
    for table in tables:
        twin, rows = clone(graph.model, share_weights=True), table.matrix(graph.model)
        with suppress(Exception):  # other code reads the table, or its module does more than look up
            set_table(twin, table.weight, torch.eye(rows.shape[1]).flip(0) / 2, 2 * rows.flip(1))
            if same_outputs(outputs_on(twin, graph.runs), want):
                passed.append(table)
    return passed
