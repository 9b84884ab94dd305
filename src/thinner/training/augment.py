"""Making new inputs out of a batch that training has seen before, for a model that copies another.

The teacher answers the new inputs too, so no label can go wrong. They only have to resemble the data.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.core.batches import Batch

_SHORTEST = 16
_LEAST_SIDE = 0.6
"""A crop keeps at least this share of each side."""
_MIXED = 0.5
"""The share of the samples that get a patch of another."""


def augmented(batch: Batch) -> Batch:
    """Return a batch of varied images or signals, without labels. Any other batch is returned as it is.

    Colour images are cropped and flipped, and other signals are shifted in time. Some of either then get a
    patch of another sample, as in CutMix (Yun et al., 2019).

    >>> augmented(Batch((torch.rand(4, 3, 32, 32),))).shapes
    '[4, 3, 32, 32]'
    """
    x, *others = batch.tensors
    is_signal = x.is_floating_point() and x.ndim in (3, 4) and x.shape[-1] >= _SHORTEST
    if batch.images or not is_signal or not all(map(_is_full_mask, others)):
        return batch
    if x.ndim == 4 and x.shape[1] == 3 and x.shape[2] >= _SHORTEST:
        new = _mixed(_cropped_and_flipped(x), axes=(2, 3))
    else:
        time = max(range(x.ndim - 2, x.ndim), key=lambda axis: x.shape[axis])
        new = _mixed(x.roll(int(torch.randint(x.shape[time] // 8, ())), time), axes=(time,))
    return replace(batch.map(lambda tensor: new if tensor is x else tensor), labels=None)


def _is_full_mask(tensor: Tensor) -> bool:
    """Return whether another input would still go with the varied one."""
    return not tensor.is_floating_point() and bool((tensor == 1).all())


def _cropped_and_flipped(images: Tensor) -> Tensor:
    count = len(images)
    sides = (torch.empty(count, 1).uniform_(_LEAST_SIDE, 1) + 0.1 * torch.randn(count, 2)).clamp(
        _LEAST_SIDE, 1
    )
    centres = (1 - sides) * torch.empty(count, 2).uniform_(-1, 1)
    sides[:, 0] *= torch.randint(2, (count,)) * 2 - 1
    matrices = torch.cat([sides.diag_embed(), centres[:, :, None]], 2).to(images.device)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False).to(images.dtype)


def _mixed(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    inside = torch.rand(len(x), *[1] * (x.ndim - 1)) < _MIXED
    for axis in axes:
        places = torch.linspace(0, 1, x.shape[axis]).view(-1, *[1] * (x.ndim - 1 - axis))
        centres, widths = torch.rand(2, len(x), *[1] * (x.ndim - 1))
        inside = inside & ((places - centres).abs() < 0.2 + 0.3 * widths)
    return torch.where(inside.to(x.device), x.roll(1, 0), x)
