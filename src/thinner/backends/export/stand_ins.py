"""Stand-ins for attention and non-maximum suppression, which cannot be exported as they are."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FourAxisAttention(TorchFunctionMode):
    """Gives `scaled_dot_product_attention` the four axes that the ONNX exporter insists on."""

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


@contextmanager
def branchless_nms() -> Iterator[None]:
    """Have torchvision's `batched_nms`, if it is in use, take one path for any number of boxes."""
    owners = [
        sys.modules[name] for name in ("torchvision.ops", "torchvision.ops.boxes") if name in sys.modules
    ]
    originals = [owner.batched_nms for owner in owners]
    try:
        for owner in owners:
            vars(owner)["batched_nms"] = _batched_nms
        yield
    finally:
        for owner, original in zip(owners, originals, strict=True):
            vars(owner)["batched_nms"] = original


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Move each class's boxes to a place of their own, so that classes do not suppress each other."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    return torch.ops.torchvision.nms(boxes + (idxs.to(boxes) * extent)[:, None], scores, iou_threshold)
