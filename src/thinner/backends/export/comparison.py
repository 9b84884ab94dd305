"""Comparing an exported file's outputs with the model's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from thinner.backends.export.capture import FlatModel, input_names
from thinner.backends.export.formats import Runner
from thinner.backends.export.guards import Shapes
from thinner.backends.export.values import variations
from thinner.core.batches import Batch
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


class MismatchError(ThinnerError):
    """Raised when the file fails, or differs from the model."""


class Reference:
    """The model that a file is compared with, and a source of inputs that it takes."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self.model, self.example, self.flat = model, example, FlatModel(model, example)
        self.inputs = dict(zip(input_names(model, example), example.tensors, strict=True))
        self.shapes = shapes_of(example)

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Run the model without changing it, and return its output tensors by name."""
        with sandbox(self.model), seeded(0):
            return {name: tensor.clone() for name, tensor in walk(batch.attempt(self.model))}

    def fresh(self, shapes: Shapes) -> tuple[Batch, list[Tensor]] | None:
        """Return new inputs of these shapes with the model's outputs, or None if it rejects them."""
        for tensors in variations(self.inputs, shapes):
            batch = self.flat.batch_of(tensors)
            with suppress(DataError):
                if self._on_cpu is not self.model:
                    batch.to(torch.device("cpu")).attempt(self._on_cpu)
                return batch, list(self.outputs(batch).values())
        return None

    def conformed(self, sample: Batch) -> Batch:
        """Return a sample with its tensors passed as the example's are."""
        given = dict(zip(input_names(self.model, sample), sample.tensors, strict=True))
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
    errors: dict[str, float] = field(default_factory=dict)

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
    """Return the shape of each tensor of a batch."""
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
