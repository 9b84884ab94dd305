"""Lossless codings that make a tensor with many zeros, or with repeated slices, smaller on disk.

A coding splits a tensor into a key and a smaller tensor, to which a further coding may apply. Values are
compared by their bits. A packed tensor is stored as what is left at the end, under its own name, and each
key, under NAME.0, NAME.1 and so on.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Annotated, Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from thinner.graph.edits.base import Strict

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OVERHEAD, _WORTHWHILE = 256, 0.9
"""A coding is used if it leaves this share of the bytes, counting so many for describing it."""

Split: TypeAlias = tuple[Tensor, Tensor]
"""A key, and the rest."""


class ZeroMask(Strict):
    """One bit for each position, set where it is not zero, and the values there."""

    coding: Literal["zeros"] = "zeros"
    negative: bool = False
    """Whether the zero is -0.0, which multiplying by a mask leaves of a negative weight."""

    def split(self, tensor: Tensor) -> Split | None:
        present = _bits(tensor) != _bits(self._zero(tensor))
        if not _pays(tensor, tensor.numel() / 8, int(present.count_nonzero())):
            return None
        return torch.from_numpy(np.packbits(present.numpy())), tensor[present]

    def rest_shape(self, shape: list[int], key: Tensor) -> list[int]:
        return [int(self._present(shape, key).count_nonzero())]

    def join(self, shape: list[int], key: Tensor, rest: Tensor) -> Tensor:
        bits = _bits(self._zero(rest)).expand(shape)
        return bits.masked_scatter(self._present(shape, key), _bits(rest)).view(rest.dtype)

    def _zero(self, like: Tensor) -> Tensor:
        return like.new_tensor(-0.0 if self.negative else 0.0)

    def _present(self, shape: list[int], key: Tensor) -> Tensor:
        if key.dtype != torch.uint8 or key.shape != ((prod(shape) + 7) // 8,):
            raise ValueError("its bitmap does not fit its shape")
        return torch.from_numpy(np.unpackbits(key.numpy(), count=prod(shape))).bool().view(shape)


class Repeats(Strict):
    """The distinct slices along an axis, and for each position which of them it holds."""

    coding: Literal["repeats"] = "repeats"
    axis: Literal[0, 1]

    def split(self, tensor: Tensor) -> Split | None:
        if tensor.ndim < 2:
            return None
        slices = _bits(tensor).movedim(self.axis, 0)
        length, size = len(slices), slices[0].numel()
        sums = slices.sum(list(range(1, tensor.ndim)), dtype=slices.dtype)  # quick, and equal for equals
        if not _pays(tensor, 4 * length, len(sums.unique()) * size):
            return None
        rows = slices.reshape(length, size).contiguous().numpy().view(f"V{size * tensor.element_size()}")
        _, firsts, which = np.unique(rows[:, 0], return_index=True, return_inverse=True)
        if not _pays(tensor, 4 * length, len(firsts) * size):
            return None
        return torch.from_numpy(which).int(), tensor.index_select(self.axis, torch.from_numpy(firsts))

    def rest_shape(self, shape: list[int], key: Tensor) -> list[int]:
        if len(shape) < 2 or key.dtype != torch.int32 or key.shape != (shape[self.axis],):
            raise ValueError("its index does not fit its shape")
        if not len(key) or key.min() < 0 or key.max() >= len(key):
            raise ValueError("its index is out of range")
        return [*shape[: self.axis], int(key.max()) + 1, *shape[self.axis + 1 :]]

    def join(self, shape: list[int], key: Tensor, rest: Tensor) -> Tensor:
        return rest.index_select(self.axis, key)


Coding: TypeAlias = Annotated[ZeroMask | Repeats, Field(discriminator="coding")]
_CODINGS: tuple[Coding, ...] = (Repeats(axis=0), Repeats(axis=1), ZeroMask(), ZeroMask(negative=True))


class Packing(Strict):
    """How one tensor is stored."""

    shape: list[NonNegativeInt] = Field(max_length=64)
    codings: list[Coding] = Field(min_length=1, max_length=len(_CODINGS))

    def names(self, name: str) -> list[str]:
        """Return the stored tensors: each coding's key, then the rest."""
        return [*(f"{name}.{index}" for index in range(len(self.codings))), name]

    def unpack(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        """Rebuild the tensor, making nothing larger than `shape`. Parts that disagree raise a ValueError."""
        if missing := [part for part in self.names(name) if part not in stored]:
            raise ValueError(f"{missing[0]!r} is missing")
        *keys, tensor = (stored[part] for part in self.names(name))
        shapes = [self.shape]
        for coding, key in zip(self.codings, keys, strict=True):
            shapes.append(coding.rest_shape(shapes[-1], key))
        if list(tensor.shape) != shapes.pop() or not tensor.is_floating_point():
            raise ValueError("its values do not fit its keys")
        for coding, shape, key in reversed(list(zip(self.codings, shapes, keys, strict=True))):
            tensor = coding.join(shape, key, tensor)
        return tensor


def pack(name: str, tensor: Tensor) -> tuple[Packing | None, dict[str, Tensor]]:
    """Return the smallest coding of a contiguous CPU tensor, if any pays, and the tensors to store."""
    codable = tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel() and tensor.element_size() > 1
    ways = _ways(tensor, _CODINGS) if codable else [([], [tensor])]
    codings, parts = min(ways, key=lambda way: sum(part.nbytes + _OVERHEAD for part in way[1]))
    if not codings:
        return None, {name: tensor}
    packing = Packing(shape=list(tensor.shape), codings=codings)
    return packing, dict(zip(packing.names(name), parts, strict=True))


def _ways(tensor: Tensor, codings: tuple[Coding, ...]) -> Iterator[tuple[list[Coding], list[Tensor]]]:
    """Yield each choice among the codings in which every one pays, with the tensors that it stores."""
    yield [], [tensor]
    for index, coding in enumerate(codings):
        if split := coding.split(tensor):
            for further, parts in _ways(split[1], codings[index + 1 :]):
                yield [coding, *further], [split[0], *parts]


def _pays(tensor: Tensor, key_bytes: float, values: int) -> bool:
    return _OVERHEAD + key_bytes + values * tensor.element_size() < _WORTHWHILE * tensor.nbytes


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()])
