"""Carrying out a cut: slice the tensors, update stale sizes, verify the result, and freeze what fails."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

from thinner.core.state import clone
from thinner.core.torch_private import AnyConv, AnyRunningNorm
from thinner.core.weights import device_of, named_tensors
from thinner.graph import Call, Cut, Graph, Group, Growth, Op, Reason, Value
from thinner.graph.edits.growing import Repeat, values_gained
from thinner.graph.edits.plan import Edit, Plan, plan_to_extend, set_plan
from thinner.graph.edits.primitives import SetSize, Slice, as_size
from thinner.graph.edits.repair import repair
from thinner.graph.edits.replay import Divergence
from thinner.graph.edits.verify import verify

_PATIENCE = 12
"""After this many failed cuts, a fault freezes its whole neighbourhood, so that the search ends."""

_CodeLine = tuple[type, str, int]
"""A place in the model's code: a module's class, an op, and how many ops of the call came before it."""
Shapes = dict[str, tuple[int, ...]]
"""A module's tensors after the cut, by their names in the module. "<input>" is its first argument."""

_WEIGHT_NAMES = (
    "weight",
    "weight_orig",  # beside it, the weight_v of spectral_norm is a vector
    "weight_v",
    "parametrizations.weight.original1",
    "parametrizations.weight.original",
)


def cut_safely(graph: Graph, choose: Callable[[], Cut], *, shims: bool = True) -> tuple[nn.Module, Cut]:
    """Return a verified copy of the graph's model without the channels that `choose` picks, and the cut.

    If a cut cannot be repaired or verified, the groups to blame are frozen and `choose` is asked again. With
    `shims`, sizes that the model's code spells out may be rewritten as it runs.
    """
    failures, failed = 0, defaultdict[_CodeLine, set[str]](set)
    while True:
        cut = choose()
        small, faults = _attempt(cut, shims)
        if not faults:
            return small, cut
        failures += 1
        for fault in faults:
            _freeze(_suspects(fault.op, cut, failures // _PATIENCE), fault.why, fault.op, fault.call)
            line = _code_line(graph, fault.op)
            failed[line].add(fault.op.module)
            # A line of the model's own code that has failed in two blocks will fail in the others.
            if len(failed[line]) == 2 and not line[0].__module__.startswith("torch.nn"):
                for op in (op for trace in graph.traces for op in trace.steps):
                    if _code_line(graph, op) == line:
                        _freeze(_groups_into(op, cut), fault.why, op, op.call)


def freeze_unsafe(graph: Graph, *, shims: bool = True) -> None:
    """Freeze the groups that cannot really be cut, by trying a cut of each by a different share."""
    random = np.random.default_rng(0)
    removed = {
        group: random.permutation(group.width)[: max(1, round(group.width * random.uniform(0.15, 0.4)))]
        for group in graph.free
    }
    cut_safely(graph, lambda: Cut(graph, {group: removed[group] for group in graph.free}), shims=shims)


def _attempt(cut: Cut, shims: bool) -> tuple[nn.Module, list[Divergence]]:
    """Make the cut on a copy of the model, and return the copy with the faults that it has."""
    small = clone(cut.graph.model)
    if not cut.removed:
        return small, []
    plan = plan_to_extend(small)
    edits: list[Edit] = []
    for stage in (_slices, _layer_sizes):
        for edit in stage(small, cut):
            edit.apply(small)
            edits.append(edit)
    for name, parameter in small.named_parameters():
        cut.adjust(parameter.data, cut.graph.tensors[name])
    repairs, faults = repair(small, cut, shims=shims)
    if not faults and device_of(small).type != "meta":
        faults = list(verify(small, cut))
    set_plan(small, Plan(original=plan.original, edits=[*plan.edits, *edits, *repairs]))
    return small, faults


def _slices(model: nn.Module, cut: Cut) -> Iterator[Slice | Repeat]:
    """Yield the edits that slice the tensors. Each is for the model as the ones before have left it."""
    axes = defaultdict(list)
    for name, row in cut.graph.tensors.items():
        for dim, axis in enumerate(row):
            if (kept := cut.kept(axis)) is not None:
                axes[tuple(kept.tolist())].append((name, dim))
    for keep, targets in axes.items():
        if isinstance(cut, Growth):
            yield Repeat(axes=targets, take=list(keep), size=values_gained(model, targets, len(keep)))
        else:
            yield Slice(axes=targets, keep=list(keep))


def _freeze(groups: set[Group], why: str, op: Op, call: Call) -> None:
    for group in groups:
        group.frozen = group.frozen or Reason(why, op.name if call is op.call else "", call.module)


def _groups_into(op: Op, cut: Cut) -> set[Group]:
    return cut.groups_in(value for value in op.inputs if value.from_input)


def _since_last_products(op: Op, graph: Graph) -> set[Value]:
    """Return the values since the previous products, among which a fault at this product arose."""
    found: set[Value] = set()
    pending = list(op.inputs) if graph.facts[op].macs else []
    while pending:
        if (value := pending.pop()) not in found and value.from_input and (source := value.producer):
            found.add(value)
            if graph.facts[source].macs:
                found.update(operand for operand in source.inputs if operand.from_input)
            else:
                pending += source.inputs
    return found


def _code_line(graph: Graph, op: Op) -> _CodeLine:
    return type(graph.model.get_submodule(op.module)), op.name, op.index - op.call.start


def _suspects(op: Op, cut: Cut, climb: int) -> set[Group]:
    """Return the cut groups that flow into the op, else those just before or on it, else those around.

    With `climb`, the search starts so many module calls further out.
    """
    if not climb:
        groups = _groups_into(op, cut) or cut.groups_in(_since_last_products(op, cut.graph))
        if groups := groups or cut.groups_in([*op.inputs, *op.outputs]):
            return groups
    trace = next(trace for trace in cut.graph.traces if op.call in trace.calls)
    call: Call | None = op.call
    while call:
        inside = [value for inner in trace.ops[call.start : call.stop] for value in inner.outputs]
        if climb <= 1 and (groups := cut.groups_in([*call.inputs, *inside])):
            return groups
        call, climb = call.parent, climb - 1
    return set(cut.removed)


def _convolution(layer: AnyConv, shapes: Shapes) -> dict[str, Any]:
    whole, within = shapes["weight"][:2]
    before = layer.in_channels if layer.transposed else layer.out_channels
    depthwise = 1 < layer.groups == layer.in_channels
    groups = layer.groups * whole // before if depthwise else layer.groups
    inputs, outputs = (whole, within * groups) if layer.transposed else (within * groups, whole)
    return {"in_channels": inputs, "out_channels": outputs, "groups": groups}


def _channels(shapes: Shapes) -> int:
    return (shapes.get("weight") or shapes.get("running_mean") or shapes["<input>"][1:])[0]


def _group_norm(layer: nn.GroupNorm, shapes: Shapes) -> dict[str, Any]:
    channels = _channels(shapes)
    single = layer.num_groups == layer.num_channels
    return {"num_channels": channels, "num_groups": channels if single else layer.num_groups}


def _recurrent(layer: nn.RNNBase, shapes: Shapes) -> dict[str, Any]:
    projected, hidden = shapes.get("weight_hr_l0", (0, shapes["weight_hh_l0"][1]))
    return {"input_size": shapes["weight_ih_l0"][1], "hidden_size": hidden, "proj_size": projected}


def _attention(layer: nn.MultiheadAttention, shapes: Shapes) -> dict[str, Any]:
    width = shapes["out_proj.weight"][0]
    keys, values = (shapes.get(f"{name}_proj_weight", (0, width))[1] for name in "kv")
    return {"embed_dim": width, "num_heads": width // layer.head_dim, "kdim": keys, "vdim": values}


_SIZES_OF: dict[Any, Callable[[Any, Shapes], dict[str, Any]]] = {
    nn.Linear: lambda _, s: {"out_features": s["weight"][0], "in_features": s["weight"][1]},
    nn.Bilinear: lambda _, s: dict(
        zip(("out_features", "in1_features", "in2_features"), s["weight"], strict=True)
    ),
    AnyConv: _convolution,
    AnyRunningNorm: lambda _, s: {"num_features": _channels(s)},
    nn.GroupNorm: _group_norm,
    nn.LayerNorm | nn.RMSNorm: lambda _, s: {"normalized_shape": list(s["weight"])},
    nn.Embedding | nn.EmbeddingBag: lambda _, s: {"embedding_dim": s["weight"][1]},
    nn.PReLU: lambda _, s: {"num_parameters": s["weight"][0]},
    nn.RNNBase: _recurrent,
    nn.RNNCellBase: lambda _, s: {"input_size": s["weight_ih"][1], "hidden_size": s["weight_hh"][1]},
    nn.MultiheadAttention: _attention,
}


def _layer_sizes(model: nn.Module, cut: Cut) -> list[SetSize]:
    """Return the edits that bring torch.nn's layers in line with the sliced tensors of `model`."""
    calls = {call.module: call for trace in cut.graph.traces for call in trace.calls if call.inputs}
    edits = []
    for name, module in model.named_modules():
        for kind, read in _SIZES_OF.items():
            if not isinstance(module, kind):
                continue
            shapes = {key: tuple(tensor.shape) for key, tensor in named_tensors(module, aliases=True).items()}
            if key := next((key for key in _WEIGHT_NAMES if key in shapes), None):
                shapes["weight"] = shapes[key]
            if name in calls:
                shapes["<input>"] = cut.shape(calls[name].inputs[0])
            try:
                sizes = read(module, shapes)
            except KeyError:
                continue  # a layer without the usual tensors is left to the search
            for attribute, new in sizes.items():
                if (old := as_size(vars(module).get(attribute))) not in (new, None):
                    edits.append(SetSize(module=name, attribute=attribute, old=old, new=new))
    return edits
