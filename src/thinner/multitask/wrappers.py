"""Modules that go around a user's model, and the parts that methods add to it."""

import inspect
from functools import partial
from typing import Any, ClassVar, Self

import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.state import device_of, dtype_of
from thinner.training.optimizer import FRESH_RATE


def take_arguments_of(wrapper: nn.Module, model: nn.Module) -> None:
    """Give `wrapper.forward` the model's signature, which decides what the items of a batch mean."""
    forward: Any = partial(type(wrapper).forward, wrapper)
    forward.__signature__ = inspect.Signature(
        [p.replace(annotation=p.empty) for p in inspect.signature(model.forward).parameters.values()]
    )
    vars(wrapper)["forward"] = forward


class Headed(nn.Module):
    """A backbone, and a head that reads what it returns."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head, self.training = backbone, head, backbone.training
        take_arguments_of(self, backbone)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.head(self.backbone(*args, **kwargs))


class Around(nn.Module):
    """Runs a task's `model` with more going on between its modules. No plain model does the same."""

    model: nn.Module


class Added(nn.Module):
    """A part that is not the backbone's."""

    rate: ClassVar[float | None] = FRESH_RATE
    """Its learning rate. None follows the run's."""

    def placed(self, model: nn.Module) -> Self:
        """Moved to the model's device and dtype."""
        return self.to(device_of(model), dtype_of(model))


def conv_norm(dims: int, inputs: int, outputs: int, kernel: int = 1) -> nn.Sequential:
    """A convolution over so many axes of positions, which keeps their lengths, and a BatchNorm."""
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[dims - 1]
    return nn.Sequential(conv(inputs, outputs, kernel, padding=kernel // 2, bias=False), norm(outputs))


def pool(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Average (samples, channels, *positions) down to `size`."""
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="area")
