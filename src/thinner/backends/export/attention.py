"""Tracing attention with the four axes that the ONNX exporter insists on."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FourAxisAttention(TorchFunctionMode):
    """Adds leading axes to `scaled_dot_product_attention`, or merges them, as those of windows need."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = _attend if func is F.scaled_dot_product_attention else func
        return call(*args, **(kwargs or {}))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if query.ndim == 4 or not query.ndim == key.ndim == value.ndim:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    leading = query.shape[:-3]

    def merged(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (max(query.ndim, 4) - tensor.ndim)]
        return tensor.expand(*leading, -1, -1, -1).flatten(0, -4) if leading else tensor

    mask = None if attn_mask is None else merged(attn_mask)
    output = F.scaled_dot_product_attention(merged(query), merged(key), merged(value), mask, *args, **kwargs)
    return output.unflatten(0, leading) if leading else output[(0,) * (4 - query.ndim)]
