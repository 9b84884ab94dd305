"""Backward passes over the data, in eval mode, and what they say about each unit."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.progress import track
from thinner.core.state import differentiating, observing, seeded
from thinner.core.weights import at_least_float32, is_finite, named_tensors
from thinner.graph import Group, Member
from thinner.pruning.units import along

Objective: TypeAlias = Callable[[Batch], Tensor]
"""Runs the model on a batch and returns one number."""


def backward(
    model: nn.Module,
    names: Collection[str],
    batches: Sequence[Batch],
    objective: Objective,
    take: Callable[[dict[str, Tensor]], None],
) -> None:
    """Hand `take` each batch's gradients of the named tensors. The model is left as it was."""
    tensors = named_tensors(model)
    wanted = {name: tensors[name] for name in names}
    with torch.inference_mode(False), observing(model), seeded(0), differentiating(model, names):
        for batch in track(batches, "Taking gradients"):
            take(_gradients(objective, batch, wanted))


def _gradients(objective: Objective, batch: Batch, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.enable_grad():
        value = objective(batch.map(Tensor.clone))
    if not is_finite(value):
        raise DataError("The loss is NaN or infinite on some samples. Check the loss, or remove them.")
    if not value.requires_grad:
        raise DataError("No gradient reaches the loss. Remove no_grad or detach from it and from forward.")
    gradients = torch.autograd.grad(value, list(tensors.values()), materialize_grads=True)
    return dict(zip(tensors, gradients, strict=True))


def weighted_gradients(
    model: nn.Module,
    members: Mapping[Group, list[Member]],
    batches: Sequence[Batch],
    objective: Objective,
    each: Callable[[Tensor], Tensor] = lambda product: product,
) -> dict[Group, Tensor]:
    """Sum `each(weight * gradient)` over every unit's part of `members`, in the shape (batches, width)."""
    tensors = named_tensors(model)
    axes = {(member.tensor, member.axis) for row in members.values() for member in row}
    sums = defaultdict(list)

    def take(gradients: dict[str, Tensor]) -> None:
        for name, axis in axes:
            product = at_least_float32(tensors[name].detach()) * gradients[name]
            sums[name, axis].append(along(each(product), axis))

    backward(model, {name for name, _ in axes}, batches, objective, take)
    tables = {key: torch.stack(rows).cpu().double() for key, rows in sums.items()}

    def by_unit(member: Member) -> Tensor:
        return tables[member.tensor, member.axis][:, torch.as_tensor(member.positions)].sum(2)

    return {group: torch.stack(list(map(by_unit, row))).sum(0) for group, row in members.items()}
