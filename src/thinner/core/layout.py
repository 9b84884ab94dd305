"""Laying images out channels last, in which convolutions run up to three times as fast."""

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.nests import tensors_in
from thinner.core.outputs import outputs_on
from thinner.core.weights import device_of


def channels_last(batch: Batch) -> Batch:
    """Lay out a batch's images channels last."""
    return batch.map(lambda t: t.contiguous(memory_format=torch.channels_last) if _is_image(t) else t)


def takes_channels_last(model: nn.Module, example: Batch, *, plain_outputs: bool = False) -> bool:
    """Tell whether there are images and the model runs on them in that layout, which `view` may prevent.

    With `plain_outputs`, the layout must not reach the outputs either.
    """
    if not any(map(_is_image, example.tensors)):
        return False
    try:
        output = outputs_on(model, [channels_last(example.to(device_of(model)))])
    except RuntimeError:
        return False
    return not plain_outputs or all(tensor.is_contiguous() for tensor in tensors_in(output))


def _is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_floating_point()
