"""Shrinking a convolution's kernel about its centre, as from 7x7 to 5x5."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from thinner.graph import Cut, Graph, Group, Op
from thinner.graph.costs import Energy, Widths
from thinner.graph.edits import Factor, apply_edits
from thinner.graph.edits.adaptive import MOST_TAPS
from thinner.graph.edits.growing import Branch
from thinner.graph.edits.plan import Edit
from thinner.graph.edits.primitives import SetSize, Slice
from thinner.nn.switch import centre, padding_for
from thinner.transforms.config import SlicedModel
from thinner.transforms.transform import TRANSFORMS, SizeGrid, Transform


@dataclass(frozen=True)
class Conv:
    """A convolution whose kernel can shrink."""

    name: str
    sizes: tuple[int, ...] = field(compare=False)
    """The sizes that the kernel may have, largest first."""
    dimensions: int


class KernelSizes(NamedTuple):
    """One size for all of a convolution's filters, or one for each unit of `group`, the most useful first."""

    sizes: tuple[int, ...]
    group: Group | None = None

    def at(self, widths: Widths) -> np.ndarray:
        """Return the sizes of the filters that stay at these widths."""
        return np.array(self.sizes[: widths.get(self.group)])


class KernelSize(Transform[Conv, KernelSizes]):
    """Keeps the centre of a kernel. Filters of several sizes become convolutions side by side."""

    name = "kernels"

    def find_parts(self, graph: Graph) -> list[Conv]:
        return find_convs(graph, 1)

    def options(self, part: Conv, grid: SizeGrid) -> list[KernelSizes]:
        """Offer each smaller size, but none for energy, which is far from in proportion to the area."""
        return [] if isinstance(grid.cost, Energy) else [KernelSizes((size,)) for size in part.sizes[1:]]

    def touched(self, part: Conv, graph: Graph) -> Collection[Op | str]:
        weight = f"{part.name}.weight"
        return [weight, *graph.traces[0].tensors[weight].readers]

    def cost_share(self, part: Conv, option: KernelSizes, widths: Widths) -> float:
        return ((option.at(widths) / part.sizes[0]) ** part.dimensions).mean()

    def adjusted(self, part: Conv, option: KernelSizes, cut: Cut) -> KernelSizes | None:
        sizes = option.at({group: group.width - len(gone) for group, gone in cut.removed.items()})
        return KernelSizes(tuple(sorted(sizes.tolist()))) if sizes.min() < part.sizes[0] else None

    def apply(self, sliced: SlicedModel, part: Conv, option: KernelSizes) -> None:
        old: Any = sliced.model.get_submodule(part.name)
        counts = Counter(option.sizes)
        if len(counts) == 1:
            apply_edits(sliced.model, cropping(part.name, old, option.sizes[0]))
        else:
            _split_by_size(sliced.model, part, counts)

    def describe(self, part: Conv, option: KernelSizes) -> tuple[str, int, int]:
        areas = [size**part.dimensions for size in option.sizes]
        return "kernel area", part.sizes[0] ** part.dimensions, sum(areas) // len(areas)


TRANSFORMS.add(KernelSize.name, KernelSize)


def find_convs(graph: Graph, least: int) -> list[Conv]:
    """Return the plain convolutions with an odd, square kernel larger than `least`, and padding to lose."""
    found = []
    for name, conv in graph.model.named_modules():
        weight = graph.traces[0].tensors.get(f"{name}.weight")
        if (
            type(conv) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
            or not weight
            or weight.name in graph.protected
        ):
            continue
        size, dimensions = weight.shape[-1], weight.ndim - 2
        is_plain = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        is_private = all(op.module == name for op in weight.readers)
        is_odd_square = set(weight.shape[2:]) == {size} and size % 2 == 1
        if is_plain and is_private and is_odd_square and size**dimensions <= MOST_TAPS:
            sizes = tuple(n for n in range(size, least - 1, -2) if min(padding_for(conv, n)) >= 0)
            if len(sizes) > 1:
                found.append(Conv(name, sizes, dimensions))
    return found


def cropping(name: str, conv: Any, size: int) -> list[Edit]:
    """Return the edits that leave a convolution the centre of its kernel."""
    kernel = list(conv.kernel_size)
    margin = (kernel[0] - size) // 2
    if not margin:
        return []
    axes = [(f"{name}.weight", 2 + axis) for axis in range(len(kernel))]
    return [
        Slice(axes=axes, keep=[*range(margin, margin + size)]),
        SetSize(module=name, attribute="padding", old=list(conv.padding), new=list(padding_for(conv, size))),
        SetSize(module=name, attribute="kernel_size", old=kernel, new=[size] * len(kernel)),
    ]


def _split_by_size(model: nn.Module, conv: Conv, counts: Counter[int]) -> None:
    old: Any = model.get_submodule(conv.name)
    same = {
        "inputs": old.in_channels,
        "bias": old.bias is not None,
        "stride": old.stride,
        "dilation": old.dilation,
    }
    factors = [
        Factor(outputs=count, kernel=[size] * conv.dimensions, padding=list(padding_for(old, size)), **same)
        for size, count in counts.items()
    ]
    apply_edits(model, [Branch(module=conv.name, parts=factors)])
    new: Any = model.get_submodule(conv.name)
    for key, whole in old.named_parameters():
        rows = whole.detach().split(list(counts.values()))
        for layer, size, part in zip(new.layers, counts, rows, strict=True):
            layer.get_parameter(key).detach().copy_(centre(part, size) if key == "weight" else part)
