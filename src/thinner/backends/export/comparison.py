"""Comparing an exported file with its model: on the example, on made-up values, and at other sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import sympy
import torch
from torch import Tensor, nn

from thinner.backends.export.capture import FlatModel, named_inputs, resampled
from thinner.backends.export.formats import Runner
from thinner.backends.export.guards import Guards, Shapes, Sizes, evaluate
from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError, ThinnerError, brief
from thinner.core.nests import walk
from thinner.core.outputs import relative_error
from thinner.core.state import copy_on, sandbox, seeded
from thinner.core.weights import device_of

_TOLERANCE = 1e-3
"""The relative error allowed, or ten roundings where the precision is lower."""
_NUDGE = 1e-5
"""The relative change of the inputs that stands for another order of rounding."""
_NUDGES = 3
_WIDER = 8
"""The number of values that are tried for indices that are all the same in the example."""
_SCALES = (2 / 3, 4 / 3, 1)
"""The lengths that are tried, as multiples of the example's. The last gives one next to it."""


class MismatchError(ThinnerError):
    """Raised when the file fails, or differs from the model."""


class Reference:
    """The model that a file is compared with, and a source of inputs that it takes."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self.model, self.example, self.flat = model, example, FlatModel(model, example)
        self.inputs = named_inputs(model, example)
        self.shapes = shapes_of(example)

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Run the model without changing it, and return its output tensors by name."""
        with sandbox(self.model), seeded(0):
            return {name: tensor.clone() for name, tensor in walk(batch.attempt(self.model))}

    def fresh(self, shapes: Shapes) -> tuple[Batch, list[Tensor]] | None:
        """Return new inputs of these shapes with the model's outputs, or None if it rejects them."""
        for tensors in _variations(self.inputs, shapes):
            batch = self.flat.batch_of(tensors)
            with suppress(DataError):
                if self._on_cpu is not self.model:
                    batch.to(torch.device("cpu")).attempt(self._on_cpu)
                return batch, list(self.outputs(batch).values())
        return None

    def conformed(self, sample: Batch) -> Batch:
        """Return a sample with its tensors passed as the example's are."""
        given = named_inputs(self.model, sample)
        if missing := [name for name in self.inputs if name not in given]:
            raise DataError(
                f"The example has {missing[0]!r}, but a batch of the data has only {list(given)}. "
                "Give the example and the data the same arguments."
            )
        return self.flat.batch_of([given[name].to(tensor) for name, tensor in self.inputs.items()])

    @cached_property
    def _on_cpu(self) -> nn.Module:
        """The model to try made-up indices on first: on a GPU, one out of range is fatal to the process."""
        indexed = any(not tensor.is_floating_point() for tensor in self.inputs.values())
        return copy_on(self.model, torch.device("cpu") if indexed else device_of(self.model))


@dataclass
class Comparison:
    """One file, and its error on each shape on which it has matched the model."""

    reference: Reference
    run: Runner
    errors: dict[str, float]

    def check(self, batch: Batch, want: Sequence[Tensor] | None = None) -> bool:
        """Raise unless the file matches on a batch. Return False if the model is too unsteady to tell.

        A model is unsteady where rounding alone changes its answer. If only the order changes, as between
        two boxes of equal score, the file must give the same values in some order.
        """
        want = want or list(self.reference.outputs(batch).values())
        try:
            got = self.run(batch.map(Tensor.clone).tensors)
        except Exception as error:
            raise MismatchError(f"The exported file fails on {batch.shapes} ({brief(error)})") from error
        error_size, is_within = _distance(got, want, batch)
        if not is_within:
            if not any(error_size < 3 * self._unsteadiness(batch, want) for _ in range(_NUDGES)):
                raise MismatchError(
                    f"The exported file differs from the model by {error_size:.1g} on {batch.shapes}"
                )
            error_size, is_within = _distance(_sorted(got), _sorted(want), Batch())
        if is_within:
            self.errors[batch.shapes] = max(error_size, self.errors.get(batch.shapes, 0.0))
        return is_within

    def _unsteadiness(self, batch: Batch, want: Sequence[Tensor]) -> float:
        """Return how far the model's outputs move when its inputs change by little more than rounding."""
        nudged = batch.map(lambda t: t * (1 + _NUDGE * torch.randn_like(t)) if t.is_floating_point() else t)
        try:
            return _distance(list(self.reference.outputs(nudged).values()), want, batch)[0]
        except DataError:
            return 0.0

    def check_fresh(self, shapes: Shapes) -> bool:
        """Check the file on new values of these shapes. Return False if the model rejects them."""
        found = self.reference.fresh(shapes)
        return found is not None and self.check(*found)

    def check_refused(self, shapes: Shapes) -> None:
        """Raise if the file answers inputs of these shapes, which its guards should refuse."""
        found = self.reference.fresh(shapes)
        if not found:
            return
        try:
            self.run(found[0].tensors)
        except Exception:
            return
        raise MismatchError(f"The exported file ignores its conditions on {found[0].shapes}")


def shapes_of(batch: Batch) -> list[list[int]]:
    return [list(tensor.shape) for tensor in batch.tensors]


def _sorted(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor if tensor.is_complex() else tensor.flatten().sort()[0] for tensor in tensors]


def _distance(got: Sequence[Tensor], want: Sequence[Tensor], batch: Batch) -> tuple[float, bool]:
    """Return the largest error of an output outside padding, and whether each is within its tolerance.

    The error of whole numbers, which may be indices, is the share of them that differ.
    """
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in want]:
        return 1.0, False
    mask, errors, is_within = batch.output_mask, [0.0], True
    for ours, theirs in zip(got, want, strict=True):
        ours, counted, tolerance = ours.to(theirs.device), theirs.isfinite(), _TOLERANCE
        if mask is not None and theirs.ndim > 2 and theirs.shape[:2] == mask.shape:
            counted[~mask] = False
        if theirs.is_floating_point():
            tolerance = max(tolerance, 10 * torch.finfo(theirs.dtype).eps)
            error = relative_error(ours[counted].double(), theirs[counted].double()).sqrt().nan_to_num(1.0)
        elif theirs.is_complex():
            error = (ours - theirs).norm() / theirs.norm().clamp(min=1e-15)
        else:
            error = (ours != theirs)[counted].sum() / counted.sum().clamp(min=1)
        errors.append(float(error))
        is_within &= errors[-1] <= tolerance
    return max(errors), is_within


def _variations(inputs: Mapping[str, Tensor], shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
    """Yield inputs of these shapes with fresh values, each more cautious with integers than the last.

    Integers may be tokens, indices or lengths, so they are drawn from a wider range, drawn from their own,
    kept, and at last shrunk as the axes have.
    """
    kept = list(map(_like, inputs, inputs.values(), shapes))
    loose = {i: tensor for i, (name, tensor) in enumerate(inputs.items()) if _holds_indices(name, tensor)}
    if not loose:
        yield kept
        return
    bounds = {i: (int(tensor.min()), int(tensor.max())) for i, tensor in loose.items()}
    wider = {i: (low, high if high > low else low + _WIDER) for i, (low, high) in bounds.items()}
    for ranges in [bounds] if wider == bounds else [wider, bounds]:
        yield [_drawn(t, *ranges[i]) if i in loose else t for i, t in enumerate(kept)]
    yield kept
    lengths = zip(chain(*(tensor.shape for tensor in inputs.values())), chain(*shapes), strict=True)
    ratio = min((new / old for old, new in lengths if old), default=1)
    if ratio < 1:
        yield [_shrunk(t, ratio) if i in loose else t for i, t in enumerate(kept)]


def _shrunk(indices: Tensor, ratio: float) -> Tensor:
    return torch.where(indices > 1, (indices * ratio).clamp(min=1).to(indices.dtype), indices)


def _like(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return noise in the tensor's range for numbers, padding for an attention mask, or else its values."""
    new = resampled(tensor, shape)
    if name.endswith(MASK) and new.ndim == 2 and new.all():
        new[-1, max(1, shape[1] * 3 // 4) :] = 0
    elif _counts_up(tensor):
        new[...] = torch.arange(shape[-1])
    elif tensor.is_floating_point() and tensor.numel() and "mask" not in name:
        values = tensor.float()
        low, high = values.aminmax()
        noise = torch.randn_like(new, dtype=torch.float32)
        if low < high:
            return (values.mean() + values.std() * noise).clamp(low, high).to(tensor.dtype)
        return (low * (noise / 4).exp() if low else noise).to(tensor.dtype)
    return new


def _counts_up(tensor: Tensor) -> bool:
    """Return whether a tensor holds the positions of a sequence."""
    if tensor.dtype != torch.long or not tensor.ndim or tensor.shape[-1] < 2:
        return False
    return bool((tensor == torch.arange(tensor.shape[-1], device=tensor.device)).all())


def _holds_indices(name: str, tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return False
    return tensor.numel() > 0 and "mask" not in name and not _counts_up(tensor)


def _drawn(like: Tensor, low: int, high: int) -> Tensor:
    high = min(high, torch.iinfo(like.dtype).max, 2**62)
    return torch.randint(min(low, high), high + 1, like.shape, device=like.device).to(like.dtype)


class SizeTrials:
    """Runs a draft without guards at other sizes than the example's, and corrects `guards` by the results."""

    def __init__(self, guards: Guards, comparison: Comparison) -> None:
        self.guards, self.comparison = guards, comparison
        self.start = guards.sizes_of(comparison.reference.shapes)
        self.matched: dict[tuple[int, ...], bool] = {}

    def settle_doubts(self) -> None:
        """Drop each doubtful guard past which the file is seen to match the model, and keep the others."""
        smallest = self.start
        for doubt in sorted(self.guards.doubtful, key=lambda doubt: len(doubt.free_symbols)):
            beyond = self._beyond(doubt, self.start) or self._beyond(doubt, smallest)
            if beyond and all(self._matches_past(doubt, sizes) for sizes in beyond):
                smallest = {s: min(n, *(sizes[s] for sizes in beyond)) for s, n in smallest.items()}
            else:
                self.guards = replace(self.guards, conditions=[*self.guards.conditions, doubt])
        self.guards = replace(self.guards, doubtful=[])

    def check_both_sides(self) -> None:
        """Compare at sizes around the example's, and fix each axis for which the model takes no other.

        The axes move together, or one at a time if the model rejects that. A model that rejects all those
        sizes may still take half or double.
        """
        unmoved = dict(self.start)

        def move(targets: Sizes) -> bool:
            sizes = self._matching(self._nearest(targets), lambda option: option != self.start)
            for symbol in [symbol for symbol in unmoved if sizes and sizes[symbol] != self.start[symbol]]:
                del unmoved[symbol]
            return sizes is not None

        for turn, scale in enumerate(_SCALES):
            targets = {
                symbol: _target(length, scale, odd=(turn + position) % 2 == 1)
                for position, (symbol, length) in enumerate(self.start.items())
            }
            if not move(targets):
                for symbol, target in targets.items():
                    move({symbol: target})
        for symbol, length in list(unmoved.items()):
            move({symbol: length // 2})
            move({symbol: length * 2})
        self.guards = self.guards.fixing(unmoved)

    def _matching(self, sizes: Sizes, is_wanted: Callable[[Sizes], bool]) -> Sizes | None:
        """Return these sizes if the file matches there, or None if the model rejects them. A mismatch raises.

        Lengths that are equal in the example may have to stay equal, so that is tried next.
        """
        moved = {self.start[symbol]: n for symbol, n in reversed(sizes.items()) if n != self.start[symbol]}
        together = {symbol: moved.get(length, length) for symbol, length in self.start.items()}
        for option in (sizes, together):
            if is_wanted(option) and self.guards.hold(option):
                key = tuple(option.values())
                if key not in self.matched:
                    self.matched[key] = self.comparison.check_fresh(self.guards.shapes_at(option))
                if self.matched[key]:
                    return option
        return None

    def _matches_past(self, doubt: sympy.Basic, sizes: Sizes) -> bool:
        try:
            return self._matching(sizes, lambda option: not evaluate(doubt, option)) is not None
        except MismatchError:
            return False

    def _beyond(self, doubt: sympy.Basic, start: Sizes) -> list[Sizes]:
        """Find sizes that break this guard but no sure one: along each symbol the nearest, and one beyond."""

        def breaking(symbol: sympy.Symbol, target: int) -> Sizes | None:
            options = self.guards.near(start, symbol, target)
            return next((new for new in options if not evaluate(doubt, new) and self.guards.hold(new)), None)

        found = []
        for symbol, length in start.items():
            if symbol in doubt.free_symbols and (nearest := breaking(symbol, length)):
                edge = nearest[symbol]
                found += [nearest, breaking(symbol, edge * 3 // 2 + 1 if edge > length else edge * 2 // 3)]
        return [sizes for sizes in found if sizes]

    def _nearest(self, targets: Sizes) -> Sizes:
        """Return the admitted sizes that are nearest to the targets, and not the example's if possible."""
        sizes = self.start
        for symbol, target in targets.items():
            admitted = filter(self.guards.hold, self.guards.near(sizes, symbol, target))
            sizes = next((new for new in admitted if new[symbol] != self.start[symbol]), sizes)
        return sizes


def _target(length: int, scale: float, *, odd: bool) -> int:
    target = round(length * scale)
    return target + 1 if target % 2 != odd or target == length else target
