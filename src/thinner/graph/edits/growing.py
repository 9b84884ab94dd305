"""The edits that add to a model. Each states its `size` in new values, which a saved plan's limits bound."""

import copy
import math
from collections import OrderedDict
from itertools import count
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.core.torch_private import child_table, conv_padding, set_conv_padding
from thinner.core.weights import named_tensors
from thinner.graph.edits.base import Factor, Reach, Strict, replace_modules, tensor_at
from thinner.nn.paths import Branches, Residual


class Repeat(Strict):
    """Lengthen axes of one length by taking some of their positions several times."""

    edit: Literal["repeat"] = "repeat"
    axes: list[tuple[str, NonNegativeInt]]
    take: list[NonNegativeInt]
    size: NonNegativeInt

    def apply(self, model: nn.Module) -> None:
        _check_size(self, values_gained(model, self.axes, len(self.take)))
        for name, axis in self.axes:
            tensor = tensor_at(model, name)
            tensor.data = tensor.data.index_select(axis, torch.tensor(self.take, device=tensor.device))
            tensor.grad = None


class Enlarge(Strict):
    """Put a margin of zeros around a convolution's kernel, and pad its input to match."""

    edit: Literal["enlarge"] = "enlarge"
    module: str
    margins: list[Reach] = Field(min_length=1, max_length=3)
    size: NonNegativeInt

    def apply(self, model: nn.Module) -> None:
        layer: Any = model.get_submodule(self.module)
        kernel = tuple(k + 2 * p for k, p in zip(layer.weight.shape[2:], self.margins, strict=True))
        _check_size(self, math.prod((*layer.weight.shape[:2], *kernel)) - layer.weight.numel())
        layer.weight.data = F.pad(layer.weight.data, _both_sides(self.margins))
        layer.weight.grad, layer.kernel_size = None, kernel
        more = [margin * gap for margin, gap in zip(self.margins, layer.dilation, strict=True)]
        sides = zip(conv_padding(layer), _both_sides(more), strict=True)
        set_conv_padding(layer, [old + new for old, new in sides])


class Row(Strict):
    """Layers in a row, perhaps beside a skip connection. A norm is the BatchNorm of the layer before it."""

    layers: list[Factor | Literal["norm", "relu"]] = Field(min_length=1, max_length=16)
    skip: bool = False

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers if isinstance(layer, Factor))

    def build(self, like: nn.Module) -> nn.Sequential:
        """Make the layers with their weights unset, in the dtype, device and mode of another module."""
        weight, factor = next(like.parameters(), None), self.layers[0]
        if weight is None or isinstance(factor, str):
            raise ThinnerError("new layers start with a product, and go beside a module that has weights")
        where: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
        row = Residual() if self.skip else nn.Sequential()
        for layer in self.layers:
            if isinstance(layer, Factor):
                factor = layer
                row.append(factor.build(**where))
            else:
                norm = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(factor.kernel)]
                row.append(norm(factor.outputs, **where) if layer == "norm" else nn.ReLU())
        return row.requires_grad_(weight.requires_grad).train(like.training)


class Insert(Strict):
    """Run new layers before a module. They become its child "inserted", and it becomes "layer"."""

    edit: Literal["insert"] = "insert"
    module: str
    row: Row

    @property
    def size(self) -> int:
        return self.row.size

    def apply(self, model: nn.Module) -> None:
        old = model.get_submodule(self.module)
        new = nn.Sequential(OrderedDict(inserted=self.row.build(old), layer=old))
        new.training = old.training
        replace_modules(model, {old: new})


class Branch(Strict):
    """Replace a layer by parallel ones whose weights are yet to be set."""

    edit: Literal["branch"] = "branch"
    module: str
    parts: list[Factor] = Field(min_length=2, max_length=16)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def apply(self, model: nn.Module) -> None:
        old = model.get_submodule(self.module)
        layers = [Row(layers=[part]).build(old)[0] for part in self.parts]
        replace_modules(model, {old: Branches(layers, -1 - len(self.parts[0].kernel)).train(old.training)})


class Append(Strict):
    """Add a block to the end of a list of modules: a copy of the item that has this key, or new layers."""

    edit: Literal["append"] = "append"
    module: str
    block: Annotated[str, Field(pattern=r"^[^.]+$")] | Row
    size: NonNegativeInt

    @classmethod
    def of(cls, model: nn.Module, module: str, block: str | Row) -> Self:
        """Return the edit for the model as it is now, with its `size` worked out."""
        return cls(module=module, block=block, size=_size_of(model.get_submodule(module), block))

    def apply(self, model: nn.Module) -> None:
        holder = model.get_submodule(self.module)
        if not isinstance(holder, nn.ModuleList | nn.Sequential):
            raise ThinnerError(f"{self.module} is no list of modules")
        block = self.block
        _check_size(self, _size_of(holder, block))
        new = block.build(holder) if isinstance(block, Row) else copy.deepcopy(holder.get_submodule(block))
        holder.add_module(next(str(i) for i in count(len(holder)) if str(i) not in child_table(holder)), new)


Growing = Repeat | Enlarge | Insert | Branch | Append


def values_gained(model: nn.Module, axes: list[tuple[str, int]], length: int) -> int:
    """Return how many values the tensors gain if these axes grow to a length."""
    shapes: dict[Tensor, list[int]] = {}
    for name, axis in axes:
        tensor = tensor_at(model, name)
        shape = shapes.setdefault(tensor, list(tensor.shape))
        if length <= shape[axis]:
            raise ThinnerError(f"{name} is {shape}, and cannot grow to {length}")
        shape[axis] = length
    return sum(math.prod(shape) - tensor.numel() for tensor, shape in shapes.items())


def _size_of(holder: nn.Module, block: str | Row) -> int:
    """Count a new block's values and its modules, lest copies of copies multiply those for nothing."""
    if isinstance(block, Row):
        return block.size
    item = holder.get_submodule(block)
    return sum(map(Tensor.numel, named_tensors(item).values())) + len(list(item.modules()))


def _check_size(edit: Growing, size: int) -> None:
    if size > edit.size:
        raise ThinnerError(f"the edit {edit.edit!r} adds {size:,} values, where it states {edit.size:,}")


def _both_sides(amounts: list[int]) -> list[int]:
    """Return an amount for each axis in the form that `F.pad` takes."""
    return [amount for amount in reversed(amounts) for _ in range(2)]
