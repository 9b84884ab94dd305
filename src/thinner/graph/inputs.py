"""The form of a model's inputs, which travels on it so that a saved folder can hold a probe."""

import json
from typing import Any

from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.nests import encode
from thinner.core.torch_private import tree_leaves

_ATTRIBUTE = "_thinner_inputs"
_MOST_SETTINGS = 16
"""More plain values than this among the arguments are data."""


def describe_inputs(example: Batch) -> Any:
    """Return the call as JSON, with only a shape and a dtype for each tensor.

    It is None if data comes in anything but tensors, such as text, since no data may travel.
    """
    call = example.args, example.kwargs
    settings = [leaf for leaf in tree_leaves(call) if not isinstance(leaf, Tensor)]
    if len(settings) > _MOST_SETTINGS or not all(isinstance(item, int | float | None) for item in settings):
        return None
    try:
        return encode(call, lambda t: {"shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")})
    except TypeError:
        return None


def set_inputs(model: nn.Module, inputs: Any) -> None:
    """Put a description on a model, as text, so that copies and pickles carry it without needing us."""
    vars(model)[_ATTRIBUTE] = json.dumps(inputs)


def inputs_of(model: nn.Module) -> Any:
    """Return the description that travels on a model, or None."""
    return json.loads(vars(model).get(_ATTRIBUTE, "null"))
