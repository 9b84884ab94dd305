"""The interface of a kernel, and torch's own kernels for the layers on which they are faster."""

from abc import ABC, abstractmethod
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.core.torch_private import onednn_convolve, onednn_reorder
from thinner.kernels.images import Image, StepWindow
from thinner.kernels.layer import SparseLayer
from thinner.nn.sparse import Step

if TYPE_CHECKING:
    from thinner.kernels.codegen.schedule import JobSchedule


class StepKernel(ABC):
    """A way to run one layer. It keeps the weights in its own form, for inputs of any shape."""

    def __init__(self, layer: SparseLayer) -> None:
        self.layer, self.window = layer, StepWindow.of(layer.step)

    @staticmethod
    def takes(step: Step) -> bool:
        """Return whether the kernel can run a step."""
        return True

    @abstractmethod
    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        """Add the layer's jobs to a schedule, and return their result."""


class Dense(StepKernel):
    """A matrix product, or a convolution with the channels last."""

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        rows, columns = layer.step.padding
        self.pads = layer.step.border != "constant" or rows[0] != rows[1] or columns[0] != columns[1]
        self.padding = [0, 0] if self.pads else [rows[0], columns[0]]

    @staticmethod
    def takes(step: Step) -> bool:
        return bool(step.layer) and not step.pools

    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        inputs = (x, residual) if residual else (x,)
        return schedule.in_torch(self._run, self.layer.step.outputs, self.window.made(x.grid.shape), *inputs)

    @cached_property
    def weight(self) -> Tensor:
        return self.layer.weight().contiguous(memory_format=torch.channels_last)

    def _run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self._product(self.layer.padded(x) if self.pads else x)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if self.layer.step.activation == "relu" else self.layer.activate(y)

    def _product(self, x: Tensor) -> Tensor:
        step, bias = self.layer.step, self.layer.bias
        if self.window.is_pointwise and step.groups == 1:
            return F.linear(x.permute(0, 2, 3, 1), self.weight.flatten(1), bias).permute(0, 3, 1, 2)
        return F.conv2d(x, self.weight, bias, step.stride, self.padding, step.dilation, step.groups)


class OneDnn(Dense):
    """oneDNN's convolution, on weights that are reordered once."""

    @staticmethod
    def takes(step: Step) -> bool:
        return Dense.takes(step) and _has_onednn()

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        step = layer.step
        self.geometry = self.padding, step.stride, step.dilation, step.groups
        self.reordered: Any = None

    def _product(self, x: Tensor) -> Tensor:
        if self.reordered is None:
            self.reordered = onednn_reorder(self.layer.weight(), self.geometry, x.shape)
        x = x.contiguous(memory_format=torch.channels_last)
        return onednn_convolve(x, self.reordered, self.layer.bias, self.geometry)


@cache
def _has_onednn() -> bool:
    """Return whether oneDNN works here. Its ops are private to torch, so they are tried."""
    try:
        one = torch.ones(1, 1, 1, 1, dtype=torch.float32)
        return OneDnn(SparseLayer.identity(1))._product(one).item() == 1
    except (AttributeError, RuntimeError):
        return False
