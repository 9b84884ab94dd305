"""Making up inputs like the example, of other sizes and with other values, to check an export on."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from thinner.core.batches import MASK

_WIDER = 8
"""The number of values that are tried for indices that are all the same in the example."""


def resampled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Stretch a tensor to another shape, keeping both ends of each axis."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != old:
            index = torch.arange(new, device=tensor.device) * (old - 1) // max(new - 1, 1)
            tensor = tensor.index_select(axis, index)
    return tensor.clone(memory_format=torch.contiguous_format)


def variations(inputs: Mapping[str, Tensor], shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
    """Yield inputs of these shapes with fresh values, each more cautious with integers than the last.

    Integers may be tokens, indices or lengths, so they are drawn from a wider range, drawn from their own,
    kept, and at last shrunk as the axes have.
    """
    pairs = list(zip(inputs.values(), shapes, strict=True))
    kept = [_like(name, tensor, shape) for name, (tensor, shape) in zip(inputs, pairs, strict=True)]
    loose = [i for i, (name, tensor) in enumerate(inputs.items()) if _holds_indices(name, tensor)]
    if not loose:
        yield kept
        return
    bounds = {i: (int(pairs[i][0].min()), int(pairs[i][0].max())) for i in loose}
    wider = {i: (low, high if high > low else low + _WIDER) for i, (low, high) in bounds.items()}
    for ranges in [bounds] if wider == bounds else [wider, bounds]:
        yield [_drawn(t, *ranges[i]) if i in loose else t for i, t in enumerate(kept)]
    yield kept
    ratio = min(
        (new / old for t, shape in pairs for old, new in zip(t.shape, shape, strict=True) if old), default=1
    )
    if ratio < 1:
        yield [
            torch.where(t > 1, (t * ratio).clamp(min=1).to(t.dtype), t) if i in loose else t
            for i, t in enumerate(kept)
        ]


def _like(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return noise in the tensor's range for numbers, padding for an attention mask, or else its values."""
    new = resampled(tensor, shape)
    if name.endswith(MASK) and new.ndim == 2 and new.all():
        new[-1, max(1, shape[1] * 3 // 4) :] = 0
    elif _counts_up(tensor):
        new[...] = torch.arange(shape[-1])
    elif tensor.is_floating_point() and tensor.numel() and "mask" not in name:
        values = tensor.float()
        low, high = values.aminmax()
        noise = torch.randn_like(new, dtype=torch.float32)
        if low < high:
            return (values.mean() + values.std() * noise).clamp(low, high).to(tensor.dtype)
        return (low * (noise / 4).exp() if low else noise).to(tensor.dtype)
    return new


def _counts_up(tensor: Tensor) -> bool:
    """Return whether a tensor holds the positions of a sequence."""
    if tensor.dtype != torch.long or not tensor.ndim or tensor.shape[-1] < 2:
        return False
    return bool((tensor == torch.arange(tensor.shape[-1], device=tensor.device)).all())


def _holds_indices(name: str, tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return False
    return tensor.numel() > 0 and "mask" not in name and not _counts_up(tensor)


def _drawn(like: Tensor, low: int, high: int) -> Tensor:
    high = min(high, torch.iinfo(like.dtype).max, 2**62)
    return torch.randint(min(low, high), high + 1, like.shape, device=like.device).to(like.dtype)
