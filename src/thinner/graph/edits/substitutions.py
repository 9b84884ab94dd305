"""Replacements that the model's own code may not allow, so that each is first tried on the model.

Layers and tables of tokens give way to factors. BatchNorms fold into the layers before them, and
parametrizations such as `weight_norm` into weights.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from thinner.core.batches import Batch
from thinner.core.forward import has_own_forward
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone, sandbox, seeded
from thinner.core.torch_private import AnyBatchNorm, child_table, has_forward_hooks
from thinner.core.weights import Ties, named_tensors
from thinner.graph import Graph, Op, Trace, record
from thinner.graph.channels import protected_by
from thinner.graph.edits.base import replace_modules
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import FactorizeTable, Fold, Unparametrize, computes_weights
from thinner.graph.layers import VIEWS, Layer, Table

NEGLIGIBLE = torch.finfo(torch.float32).tiny ** 0.5
"""The product of two smaller numbers is subnormal, which many processors handle a hundred times slower."""

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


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


def fold_norms(model: nn.Module, batches: Sequence[Batch], protected: Collection[str] = ()) -> nn.Module:
    """Return a copy with its BatchNorms folded and the same eval outputs, or the model if none can be."""
    edits = [
        edit
        for edit in _foldable(model, [record(model, batch) for batch in batches])
        if not any(name.startswith((f"{edit.layer}.", f"{edit.norm}.")) for name in protected)
    ]
    if not edits:
        return model
    folded = clone(model)
    try:
        apply_edits(folded, [*edits])
        for edit in edits:
            values = _fused(model.get_submodule(edit.layer), model.get_submodule(edit.norm))
            for parameter, value in zip(folded.get_submodule(edit.layer).parameters(), values, strict=True):
                parameter.detach().copy_(value.masked_fill(value.abs() < NEGLIGIBLE, 0))
        return folded if same_outputs(outputs_on(folded, batches), outputs_on(model, batches)) else model
    except Exception:  # the model's code reads the norm's attributes
        return model


def _foldable(model: nn.Module, traces: Sequence[Trace]) -> list[Fold]:
    """Return the pairs that always run together, and beside which no norm waits for another path."""
    pairs = [list(_pairs(model, trace)) for trace in traces]
    ran = [{call.module for call in trace.calls} for trace in traces]
    norms = {name for name, module in model.named_modules() if isinstance(module, AnyBatchNorm)}
    idle = norms.difference(*ran)
    return [
        pair
        for pair in pairs[0]
        if all(
            pair in found or seen.isdisjoint((pair.layer, pair.norm))
            for found, seen in zip(pairs, ran, strict=True)
        )
        and not any(name.startswith(pair.layer[: pair.layer.rfind(".") + 1]) for name in idle)
    ]


def _pairs(model: nn.Module, trace: Trace) -> Iterator[Fold]:
    for op in trace.ops:
        if op.name != "batch_norm" or not (source := op.inputs[0].producer):
            continue
        x = op.inputs[0]
        layer, norm = model.get_submodule(source.module), model.get_submodule(op.module)
        weight = trace.tensors.get(f"{source.module}.weight")
        if (
            type(layer) in _LAYERS
            and isinstance(norm, AnyBatchNorm)
            and norm.running_mean is not None
            and (norm.affine or layer.bias is not None)  # or the model would gain parameters
            and (x.ndim == 2 or not isinstance(layer, nn.Linear))
            and x.readers == [op]
            and not x.returned
            and trace.call_counts[source.module] == trace.call_counts[op.module] == 1
            and weight
            and len(weight.readers) == 1
        ):
            yield Fold(layer=source.module, norm=op.module)


def _fused(layer: Any, norm: Any) -> Iterator[Tensor]:
    tensors = (layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    wide: list[Any] = [tensor if tensor is None else tensor.double() for tensor in tensors]
    weight, bias, mean, variance, scale, shift = wide
    return map(Tensor.detach, fuse_conv_bn_weights(weight, bias, mean, variance, norm.eps, scale, shift))


def fold_parametrizations(
    model: nn.Module, batches: Sequence[Batch], ignore: str | Iterable[str] = ()
) -> nn.Module:
    """Return a copy with plain weights and the same eval outputs, or the model if there is no such copy.

    A module stays as it is if it is ignored, shares a parameter, or would gain parameters.
    """
    protected, ties = protected_by(model, ignore), Ties(model)
    modules = {
        name: module
        for name, module in model.named_modules()
        if computes_weights(module)
        and not any(ties.is_shared(p) or key in protected for key, p in module.named_parameters(name))
    }
    if names := [name for name, module in modules.items() if _is_no_larger_when_folded(module)]:
        folded = clone(model)
        apply_edits(folded, [Unparametrize(module=name) for name in names])
        with suppress(Exception):  # the model's code reads the parts of a weight
            if same_outputs(outputs_on(folded, batches), outputs_on(model, batches)):
                return folded
    return model


def _is_no_larger_when_folded(module: nn.Module) -> bool:
    folded = clone(module)
    Unparametrize(module="").apply(folded)
    return sum(p.numel() for p in folded.parameters()) <= sum(p.numel() for p in module.parameters())
