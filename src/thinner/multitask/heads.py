"""Finding the place in a backbone where a task's head goes."""

import re
from typing import Any

from torch import nn

from thinner.core.errors import ThinnerError, suggest
from thinner.graph import Call, Trace
from thinner.graph.edits.base import Factor
from thinner.graph.features import channel_axis, is_activation
from thinner.graph.layers import VIEWS, Window, read_product
from thinner.nn import Factorized

_AFTER_A_HEAD = re.compile(
    r"flatten|(un)?squeeze|permute|transpose|select|slice|index|mean|.*avg_pool.d|upsample.*|.*softmax"
)


def find_head(model: nn.Module, trace: Trace) -> str | None:
    """Name the layer that makes the model's first output or, failing that, the last Identity it passes."""
    value = output = next((value for value in trace.outputs if is_activation(value) and value.ndim), None)
    while value and (op := value.producer):
        call = op.call
        if read_product(op) and _is_layer(model, call):
            is_factor = call.parent and isinstance(model.get_submodule(call.parent.module), Factorized)
            return call.parent.module if call.parent and is_factor and op.name == "linear" else call.module
        value = op.inputs[0] if op.name in VIEWS or _AFTER_A_HEAD.fullmatch(op.name) else None
    slots = [call.module for call in trace.calls if call.inputs == [output] and _is_slot(model, call)]
    return slots[-1] if slots else None


def describe_head(model: nn.Module, trace: Trace, name: str) -> Factor | None:
    """Describe a one-output layer that can replace a module, or return None if that reads no one tensor."""
    calls = [call for call in trace.calls if call.module == name]
    if len(calls) != 1 or not name:
        known = {call.module for call in trace.calls if _is_layer(model, call) or _is_slot(model, call)}
        raise ThinnerError(f"head={name!r} is no module that runs once.{suggest(str(name), known)}")
    (call,) = calls
    if len(call.inputs) != 1 or (x := call.inputs[0]).ndim < 2:
        return None
    product = next(filter(None, map(read_product, trace.ops[call.start : call.stop])), None)
    if product and product.x.shape == x.shape:
        window = product.window
    elif x.ndim > 2 and not product and channel_axis(trace, call) == 1:
        ones = (1,) * (x.ndim - 2)
        window = Window(ones, ones, (0,) * len(ones), ones)
    else:
        window = Window()
    geometry: dict[str, Any] = {key: list(numbers) for key, numbers in window._asdict().items()}
    return Factor(inputs=x.shape[1 if window.kernel else -1], outputs=1, bias=True, **geometry)


def _is_layer(model: nn.Module, call: Call) -> bool:
    module = model.get_submodule(call.module)
    return bool(call.module) and hasattr(module, "weight") and not any(module.children())


def _is_slot(model: nn.Module, call: Call) -> bool:
    return bool(call.module) and type(model.get_submodule(call.module)) is nn.Identity
