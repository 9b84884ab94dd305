"""Updating the size attributes of torch.nn's own layers, such as `in_features`, after a cut."""

from collections.abc import Callable
from typing import Any

from torch import nn

from thinner.core.torch_private import AnyConv, AnyRunningNorm
from thinner.core.weights import named_tensors
from thinner.graph import Cut
from thinner.graph.edits.primitives import SetSize, as_size

Shapes = dict[str, tuple[int, ...]]
"""A module's tensors after the cut, by their names in the module. "<input>" is its first argument."""

_WEIGHTS = (
    "weight",
    "weight_orig",  # beside it, the weight_v of spectral_norm is a vector
    "weight_v",
    "parametrizations.weight.original1",
    "parametrizations.weight.original",
)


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


_TABLE: dict[Any, Callable[[Any, Shapes], dict[str, Any]]] = {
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


def layer_sizes(model: nn.Module, cut: Cut) -> list[SetSize]:
    """Return the edits that bring torch.nn's layers in line with the sliced tensors of `model`."""
    calls = {call.module: call for trace in cut.graph.traces for call in trace.calls if call.inputs}
    edits = []
    for name, module in model.named_modules():
        for kind, read in _TABLE.items():
            if not isinstance(module, kind):
                continue
            shapes = {key: tuple(tensor.shape) for key, tensor in named_tensors(module, aliases=True).items()}
            if key := next((key for key in _WEIGHTS if key in shapes), None):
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
