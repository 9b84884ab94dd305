"""Looking at what layers read and make, wherever the model's code calls them, and which read a group."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight
from torch.overrides import TorchFunctionMode

from thinner.core.weights import at_least_float32
from thinner.graph import Graph, Group
from thinner.graph.layers import Layer, Window

Tap: TypeAlias = Callable[[Layer, Tensor, Callable[[], Tensor]], Tensor]
"""Takes a layer, its input and a function that computes its output, and returns the output to use."""

_PRODUCTS = frozenset({"linear", "conv1d", "conv2d", "conv3d", "addmm", "matmul", "__matmul__", "embedding"})


class Taps(TorchFunctionMode):
    """A context in which every product with one of the layers' weights goes through `tap`."""

    def __init__(self, model: nn.Module, layers: Iterable[Layer], tap: Tap) -> None:
        super().__init__()
        self.layers = {id(model.get_parameter(layer.weight)): layer for layer in layers}
        self.tap = tap

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _PRODUCTS:
            operands = [*args, *kwargs.values()]
            for i, operand in enumerate(operands[1:3], start=1):
                if layer := self.layers.get(id(operand)):
                    return self.tap(layer, operands[i - 1], lambda: function(*args, **kwargs))
        return function(*args, **kwargs)


def positions(layer: Layer, y: Tensor) -> int:
    """Count the positions, over all samples, at which the layer made its output `y`."""
    return y.numel() // y.shape[1 if layer.window.kernel else -1]


def choose_rows(count: int, about: float, mask: Tensor | None, generator: torch.Generator) -> Tensor:
    """Pick `about` so many of `count` positions at random. A `mask` of as many leaves out the padding."""
    real = mask.flatten().nonzero()[:, 0].cpu() if mask is not None and mask.numel() == count else None
    available = count if real is None else len(real)
    wanted = max(1, round(about))
    if wanted >= available:
        rows = torch.arange(available)
    else:  # one from each of `wanted` equal stretches
        offsets = torch.rand(wanted, generator=generator, dtype=torch.float64)
        rows = ((torch.arange(wanted) + offsets) * (available / wanted)).long().clamp_(max=available - 1)
    return rows if real is None else real[rows]


class Windowed(Protocol):
    """Any layer that has a geometry."""

    @property
    def window(self) -> Window: ...


def input_rows(layer: Windowed, x: Tensor, rows: Tensor) -> Tensor:
    """Return what the layer reads at some output positions, as (rows, inputs x area) in float32 or more."""
    kernel, stride, padding, dilation = layer.window
    x = x.detach()
    if any(padding):
        x = F.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), start=2):
        x = x.unfold(dim, gap * (size - 1) + 1, step)[..., ::gap]
    return _gather(x, rows, len(kernel))


def output_rows(layer: Windowed, y: Tensor, rows: Tensor) -> Tensor:
    """Return the layer's output, or a tensor like it, at these positions: shape (rows, outputs)."""
    return _gather(y.detach(), rows, len(layer.window.kernel))


def pooled_rows(layer: Layer, x: Tensor, maps: Tensor) -> Tensor:
    """Sum each sample's inputs over the positions, under each of its maps: (samples x maps, inputs x area).

    `maps` has the shape (samples, maps, *positions). For a convolution, the sums are the gradient of the
    weight of one that has a group for each sample.
    """
    kernel, stride, padding, dilation = layer.window
    x = x.detach().to(maps.dtype)
    if prod((*kernel, *stride)) == 1 and not any(padding):
        rows = x.flatten(2).mT if kernel else x.reshape(len(maps), -1, x.shape[-1])
        return (maps.flatten(2) @ rows).flatten(0, 1)
    gradient = (conv1d_weight, conv2d_weight, conv3d_weight)[len(kernel) - 1]
    shape = (maps.shape[0] * maps.shape[1], x.shape[1], *kernel)
    all_inputs, all_maps = x.flatten(0, 1)[None], maps.flatten(0, 1)[None]
    return gradient(all_inputs, shape, all_maps, stride, padding, dilation, groups=len(x)).flatten(1)


def _gather(x: Tensor, rows: Tensor, spatial: int) -> Tensor:
    rows = rows.to(x.device)
    if spatial:
        shape = (len(x), *x.shape[2 : 2 + spatial])
        places = [rows // prod(shape[i + 1 :]) % size for i, size in enumerate(shape)]
        picked = x.movedim(1, 1 + spatial)[tuple(places)].flatten(1)
    else:
        picked = x.reshape(-1, x.shape[-1])[rows]
    return at_least_float32(picked)


class Consumer(NamedTuple):
    """A layer that reads a group."""

    layer: Layer
    columns: Tensor
    """Shape (width, k): the columns of the layer's matrix that each unit feeds."""


def consumers(graph: Graph, layers: Iterable[Layer]) -> dict[Group, list[Consumer]]:
    """Return the consumers of each free group whose channels, in eval mode, reach nothing but `layers`."""
    layer_of = {op: layer for layer in layers for op in layer.ops}
    evaluated = set(graph.traces[0].ops)
    found = {}
    for group in graph.free:
        readers = list(dict.fromkeys(layer_of.get(op) for op, _ in group.sinks if op in evaluated))
        places = {layer: graph.positions(group, layer.inputs) for layer in readers if layer}
        if readers and None not in readers and all(at is not None for at in places.values()):
            found[group] = [
                Consumer(layer, columns_of(layer, torch.as_tensor(at))) for layer, at in places.items()
            ]
    return found


def columns_of(layer: Layer, channels: Tensor) -> Tensor:
    """Spread input channels, along the last axis, to the matrix columns that they feed."""
    return (channels[..., None] * layer.area + torch.arange(layer.area)).flatten(-2)
