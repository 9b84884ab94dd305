"""Running a model on a smaller image, spectrogram or video, and bringing its outputs back to full size."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.forward import ForwardOverride, SizeOverride
from thinner.core.nests import tensors_in, walk
from thinner.core.torch_private import tree_map_only

_LINEAR = ("linear", "bilinear", "trilinear")


class Side(NamedTuple):
    """One axis, on which a length of `old` becomes `new`, after a central `crop` of it has been taken.

    Other lengths follow in proportion, in multiples of `step`. None falls under `least`, and none grows.

    >>> side = Side(old=224, new=160, crop=224, step=32, least=160)
    >>> side(448), side(192), side(96)
    (320, 160, 96)
    """

    old: int
    new: int
    crop: int
    step: int = 1
    least: int = 1

    def __call__(self, length: Any) -> Any:
        if self.new == self.old:
            return length
        unit = self.old * self.step
        scaled = (length * self.new + unit // 2) // unit * self.step
        return torch.sym_min(length, torch.sym_max(self.least, scaled))


class Stride(NamedTuple):
    """A map's side, which grows by `times` for every `over` that the input's side grows."""

    over: int
    offset: int = 0
    times: int = 1
    plus: int = 0

    def __call__(self, length: Any) -> Any:
        return (length + self.offset) // self.over * self.times + self.plus


class Map(NamedTuple):
    """An output that has a value for each position, on `axes`, with a stride for each side of the input.

    One axis for several sides holds them flattened, after `prefix` other entries such as a class token.
    The axes count from the end, so that they hold without a batch axis too.
    """

    output: str
    axes: tuple[int, ...]
    strides: tuple[Stride, ...]
    prefix: int = 0

    def restored(self, y: Tensor, full: Sequence[Any], small: Sequence[Any]) -> Tensor:
        """Return the output as it would be for an input of the `full` sides."""
        sides = [stride(length) for stride, length in zip(self.strides, full, strict=True)]
        last = tuple(range(-len(self.axes), 0))
        y = y.movedim(self.axes, last)
        if len(self.axes) == len(sides):
            return resampled(y, sides).movedim(last, self.axes)
        grid = [stride(length) for stride, length in zip(self.strides, small, strict=True)]
        rest = resampled(y[..., self.prefix :].unflatten(-1, grid), sides).flatten(-len(sides))
        return torch.cat([y[..., : self.prefix], rest], -1).movedim(last, self.axes)


class Coordinates(NamedTuple):
    """An output in pixels. For each side, `powers` says how each entry along `axis` grows with that side."""

    output: str
    axis: int
    powers: tuple[tuple[int, ...], ...]

    def restored(self, y: Tensor, full: Sequence[Any], small: Sequence[Any]) -> Tensor:
        """Return the output in the pixels of an input of the `full` sides."""
        scaled = y.movedim(self.axis, -1).float()
        for powers, before, after in zip(self.powers, full, small, strict=True):
            ratio = scaled.new_full((), before) / scaled.new_full((), after)
            scaled = scaled * ratio ** scaled.new_tensor(powers)
        return (scaled if y.is_floating_point() else scaled.round()).movedim(-1, self.axis).to(y.dtype)


class Resizing(SizeOverride):
    """Resizes a module's input on its last axes, and with it any other argument of those sides."""

    settings, does = ("sides",), "resizes its input"

    def __init__(self, module: nn.Module, sides: Iterable[Side]) -> None:
        super().__init__(module)
        self.sides = tuple(sides)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse_tracing()
        if full := sides_of((args, kwargs), len(self.sides)):
            args, kwargs = tree_map_only(Tensor, lambda x: self._resized(x, full), (args, kwargs))
        return super().__call__(*args, **kwargs)

    def _resized(self, x: Tensor, full: Sequence[Any]) -> Tensor:
        if x.ndim <= len(full) or x.shape[-len(full) :] != full:
            return x
        small = [side(length) for side, length in zip(self.sides, full, strict=True)]
        for axis, side in enumerate(self.sides, -len(full)):
            if side.crop < side.old:
                window = torch.sym_min(full[axis], small[axis] * side.crop // side.new)
                x = x.narrow(axis, (full[axis] - window) // 2, window)
        return x if all(side.crop == side.new for side in self.sides) else resampled(x, small)


class Restoring(ForwardOverride):
    """Gives a model whose input is resized the maps and the coordinates that go with the caller's input."""

    settings = ("sides", "outputs")

    def __init__(
        self, module: nn.Module, sides: Iterable[Side], outputs: Iterable[Map | Coordinates]
    ) -> None:
        super().__init__(module)
        self.sides, self.outputs = tuple(sides), tuple(outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        full, output = sides_of((args, kwargs), len(self.sides)), super().__call__(*args, **kwargs)
        if not full:
            return output
        small = [side(length) for side, length in zip(self.sides, full, strict=True)]
        found = dict(walk(output))
        restored = dict(found)
        for each in self.outputs:
            if each.output in found:
                restored[each.output] = each.restored(restored[each.output], full, small)
        new = {id(found[name]): y for name, y in restored.items() if y is not found[name]}
        return tree_map_only(Tensor, lambda y: new.get(id(y), y), output)


def sides_of(arguments: Any, count: int) -> Sequence[Any]:
    """Return the last lengths of the first floating-point argument that has so many, after a batch axis."""
    images = (x for x in tensors_in(arguments) if x.is_floating_point() and x.ndim > count)
    return next((x.shape[-count:] for x in images), ())


def resampled(x: Tensor, sides: Sequence[Any]) -> Tensor:
    """Resize the last axes: linearly or, for integers and truth values, by the nearest entry."""
    count = len(sides)
    planes = x if x.ndim == count + 2 else x.reshape(-1, 1, *x.shape[-count:])
    if x.is_floating_point():
        resized = F.interpolate(planes, list(sides), mode=_LINEAR[count - 1])
    else:
        resized = F.interpolate(planes.float(), list(sides)).to(x.dtype)
    return resized if x.ndim == count + 2 else resized.reshape(*x.shape[:-count], *sides)
