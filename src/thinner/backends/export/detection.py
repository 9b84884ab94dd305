"""Tracing non-maximum suppression, whose code in torchvision branches on the number of boxes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
    """Each class's boxes are moved to a place of their own, so that classes do not suppress each other."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    return torch.ops.torchvision.nms(boxes + (idxs.to(boxes) * extent)[:, None], scores, iou_threshold)
