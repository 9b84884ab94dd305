"""Finding the weights that were made sparse, whose zeros must stay when they are refitted or trained."""

from torch import Tensor, nn

_SPARSE = 0.05
"""A model is sparse if this share of one weight is scattered zeros. Rounding to eight bits leaves fewer."""
_DEAD = 1e-4
"""A row, a column or a kernel position is dead if none of it reaches this share of the largest weight."""


def sparse_weights(model: nn.Module) -> set[str]:
    """Name the weights whose zeros are to be kept. The mask of each is `weight != 0`.

    They are known by their values, so that a model stays sparse however it was made or stored. Dead channels,
    a kernel's margin, an identity and a layer that starts at zero do not make a model sparse.
    """
    weights = {name: p.detach() for name, p in model.named_parameters() if _is_trained_with_zeros(p)}
    # A layer that a morphism inserts is an identity, and widening it gives it values of both signs.
    older = (weight for name, weight in weights.items() if "inserted" not in name.split("."))
    return set(weights) if any(_scattered_zeros(weight) >= _SPARSE for weight in older) else set()


def share_of_zeros(model: nn.Module) -> float:
    """Return the share of zeros among all of the model's matrices and kernels."""
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return 1 - sum(int(w.count_nonzero()) for w in weights) / max(sum(w.numel() for w in weights), 1)


def _is_trained_with_zeros(weight: Tensor) -> bool:
    if weight.ndim < 2 or weight.is_meta or weight.is_sparse or not weight.is_floating_point():
        return False
    return bool(weight.count_nonzero() < weight.numel() and weight.min() < 0 < weight.max())


def _scattered_zeros(weight: Tensor) -> float:
    """Return the share of zeros outside the slices, along any axis, that are dead as a whole."""
    size = weight.abs()
    alive, zeros = size > _DEAD * size.max(), size == 0
    for axis in range(weight.ndim):
        kept = alive.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0]
        zeros = zeros.index_select(axis, kept)
    return int(zeros.count_nonzero()) / max(zeros.numel(), 1)
