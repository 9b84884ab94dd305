"""Feeding images with the channels innermost in memory, which convolutions run faster on."""

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.state import evaluating
from thinner.core.weights import device_of


def channels_last(batch: Batch) -> Batch:
    """Lay out a batch's images channels last."""
    return batch.map(lambda t: t.contiguous(memory_format=torch.channels_last) if _is_image(t) else t)


def takes_channels_last(model: nn.Module, example: Batch) -> bool:
    """Tell whether there are images and the model runs on them in that layout, which `view` may prevent."""
    if not any(map(_is_image, example.tensors)):
        return False
    try:
        with evaluating(model):
            channels_last(example.to(device_of(model)).map(Tensor.clone)).feed(model)
    except RuntimeError:
        return False
    return True


def _is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_floating_point()
