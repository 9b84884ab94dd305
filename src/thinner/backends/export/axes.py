"""Choosing the axes of the inputs to leave free: those that the user states, and as many others as hold."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from thinner.core.errors import ThinnerError, suggest

Axis: TypeAlias = tuple[int, int]
"""The position of an input, and one of its axes."""
Axes: TypeAlias = frozenset[Axis]
StatedAxes: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]] | None
"""Axes of every input that has them, or of each input by name."""


@dataclass(frozen=True)
class AxisChoices:
    """The axes that must be free, and the sets of further ones to try, in order."""

    required: Axes
    optional: list[Axes]
    ones: Axes
    """The axes of length 1, which are traced with a length of 2 if they are free."""

    @classmethod
    def of(
        cls, inputs: Mapping[str, Tensor], free: StatedAxes, fixed: StatedAxes, *, batched: bool
    ) -> "AxisChoices":
        """Read the user's options. An axis of length 1 is free only if it is stated or is the batch's."""
        required, barred = _read("free_axes", free, inputs), _read("fixed_axes", fixed, inputs)
        if both := required & barred:
            raise ThinnerError(f"{describe(both, list(inputs))} is both free and fixed. State it once.")
        tensors = list(inputs.values())
        lengths = {(i, axis): n for i, tensor in enumerate(tensors) for axis, n in enumerate(tensor.shape)}
        rows = next(iter(lengths.values()), None)
        batch = {(i, axis) for (i, axis), n in lengths.items() if batched and axis == 0 and n == rows}
        others = {axis for axis, n in lengths.items() if n > 1} - batch
        tokens = {(i, axis) for i, axis in others if not tensors[i].is_floating_point()}
        levels = [batch | others, batch | tokens, batch, others, set()]
        ones = frozenset(axis for axis, n in lengths.items() if n == 1)
        return cls(required, [frozenset(level - barred - required) for level in levels], ones)

    def next(self, tried: Collection[Axes], fixed_by_code: Axes) -> Axes | None:
        """Return the next set that has not been tried, less the axes that the model's code fixes."""
        spent = {axes - (fixed_by_code - self.ones) for axes in tried}
        candidates = (axes - fixed_by_code for axes in self.optional)
        return next((axes for axes in candidates if axes not in spent), None)


def _read(option: str, stated: StatedAxes, inputs: Mapping[str, Tensor]) -> Axes:
    if stated is None:
        return frozenset()
    groups = (
        [([name], axes) for name, axes in stated.items()]
        if isinstance(stated, Mapping)
        else [(list(inputs), stated)]
    )
    found = set()
    for names, axes in groups:
        if names[0] not in inputs:
            raise ThinnerError(f"{option} names no input: {names[0]!r}.{suggest(str(names[0]), inputs)}")
        if not isinstance(axes, list | tuple | range) or any(type(axis) is not int for axis in axes):
            raise ThinnerError(
                f"{option} is a list of axes, such as [2, 3], or such a list for each input, such as "
                f"{{{names[0]!r}: [0]}}; got {stated!r}."
            )
        for axis in axes:
            owners = [name for name in names if -inputs[name].ndim <= axis < inputs[name].ndim]
            if not owners:
                shapes = ", ".join(f"{name} is {list(inputs[name].shape)}" for name in names)
                raise ThinnerError(f"{option} names axis {axis}, but {shapes}. Axes count from 0.")
            found |= {(list(inputs).index(name), axis % inputs[name].ndim) for name in owners}
    return frozenset(found)


def describe(axes: Collection[Axis], names: Sequence[str]) -> str:
    """Name axes as a user would write their lengths, such as x.shape[0]."""
    return ", ".join(f"{names[index]}.shape[{axis}]" for index, axis in sorted(axes))
