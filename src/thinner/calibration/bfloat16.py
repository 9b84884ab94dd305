"""Running a large model's products in bfloat16, for the passes whose results are only averaged."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.calibration.sample import Sample
from thinner.core.distributed import broadcast
from thinner.core.outputs import Outputs, outputs_on
from thinner.core.torch_private import tree_map_only
from thinner.core.weights import device_of
from thinner.graph.costs import count_macs

_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
_MACS_PER_VALUE, _FEWEST_ROWS = 128, 64
"""Converting pays from so many MACs for each value that a layer reads or writes, and so many rows."""
_LONG_PASS = 2**39
"""A pass over the sample with fewer MACs takes seconds as it is."""
_HARMLESS = 0.003
"""The damage that the lower precision may do, which is far under that of any cut worth making."""


class Bfloat16Products(TorchFunctionMode):
    """A context in which large layers multiply in bfloat16. Unlike autocast, it hands float32 on."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _PRODUCTS and len(args) > 1 and _is_large(*args[:2]):
            args, kwargs = tree_map_only(Tensor, Tensor.bfloat16, (args, kwargs))
            return function(*args, **kwargs or {}).float()
        return function(*args, **kwargs or {})


def bfloat16_pays(model: nn.Module, sample: Sample, outputs: Outputs) -> bool:
    """Return whether the processor has bfloat16, a pass is long, and the model's outputs hardly change."""
    has_it = device_of(model).type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return broadcast(has_it and _is_long(model, sample) and _damage(model, sample, outputs) <= _HARMLESS)


def _is_long(model: nn.Module, sample: Sample) -> bool:
    return count_macs(model, sample.example) / sample.example.size * sample.sizes[0] >= _LONG_PASS


def _damage(model: nn.Module, sample: Sample, outputs: Outputs) -> float:
    batch = sample.largest_batch
    want = outputs_on(model, [batch])[0]
    with Bfloat16Products():
        got = outputs_on(model, [batch])[0]
    return float(outputs.damage(outputs.select(got, batch), outputs.select(want, batch)))


def _is_large(x: Tensor, weight: Tensor) -> bool:
    if x.dtype != torch.float32 or x.is_nested or weight.ndim < 2 or weight.layout != torch.strided:
        return False
    outputs, inputs = weight.shape[:2]
    return weight.numel() >= _MACS_PER_VALUE * (inputs + outputs) and x.numel() >= _FEWEST_ROWS * inputs
