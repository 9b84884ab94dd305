"""Laying images out channels last, in which convolutions run up to three times as fast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.batches import Batch
from thinner.core.nests import tensors_in
from thinner.core.outputs import outputs_on
from thinner.core.weights import device_of

_LANES = 16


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
        with _RefusingUnsafe():
            output = outputs_on(model, [channels_last(example.to(device_of(model)))])
    except RuntimeError:
        return False
    return not plain_outputs or all(tensor.is_contiguous() for tensor in tensors_in(output))


def is_unsafe_channels_last(weight: Tensor, stride: Any) -> bool:
    """Tell whether a convolution is strided and 1x1 on few channels.

    In that layout, oneDNN writes past its buffer as it takes the gradient of such a weight.
    """
    is_strided = bool((torch.tensor(stride) > 1).any())
    return weight.is_cpu and is_strided and weight.shape[2:] == (1, 1) and weight.shape[1] < _LANES


class _RefusingUnsafe(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.conv2d:
            given = dict(zip(("input", "weight", "bias", "stride"), args, strict=False)) | (kwargs or {})
            if is_unsafe_channels_last(given["weight"], given.get("stride", 1)):
                raise RuntimeError("this convolution cannot be trained channels last")
        return function(*args, **kwargs or {})


def _is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_floating_point()
