"""Clustering the slices of a weight, and training the slices of each cluster as one."""

import warnings

import torch
from sklearn.cluster import affinity_propagation
from torch import Tensor

from thinner.core.weights import at_least_float32
from thinner.optim.proximal import ratio
from thinner.training import Hook, Run


class SliceClusters:
    """Clusters along one axis of a tensor. `leaders` gives each position its cluster's representative."""

    def __init__(self, tensor: Tensor, axis: int, leaders: Tensor) -> None:
        self.tensor, self.axis, self.leaders = tensor, axis, leaders.to(tensor.device)
        self._sizes = self.leaders.bincount()[self.leaders].view(-1, *[1] * (tensor.ndim - axis - 1))

    def sums(self, x: Tensor) -> Tensor:
        """Put each cluster's sum of the slices of `x` in its leader's place, and zeros elsewhere."""
        x = at_least_float32(x.detach())
        return torch.zeros_like(x).index_add_(self.axis, self.leaders, x)

    def means(self, x: Tensor) -> Tensor:
        """Replace each slice of `x` by its cluster's mean."""
        return (self.sums(x).index_select(self.axis, self.leaders) / self._sizes).to(x.dtype)

    def pull(self, share: float) -> None:
        """Close a share of each slice's gap to its cluster's mean. With 1, they end equal bit for bit."""
        tensor, means = self.tensor.detach(), self.means(self.tensor)
        tensor.copy_(means if share >= 1 else tensor.lerp(means, share))

    def share_gradient(self) -> None:
        """Give each slice the mean gradient of its cluster."""
        if (gradient := self.tensor.grad) is not None and not gradient.is_sparse:
            gradient.copy_(self.means(gradient))


class Tied(Hook):
    """A hook that trains as one the rows, or the columns, of a weight that start out equal."""

    def setup(self, run: Run) -> None:
        weights = [p for p in run.model.parameters() if p.ndim > 1 and p.requires_grad]
        found = [(weight, axis, _equals(weight, axis)) for weight in weights for axis in (0, 1)]
        self.clusters = [SliceClusters(*tie) for tie in found if len(tie[2].unique()) < len(tie[2])]

    def after_backward(self) -> None:
        for clusters in self.clusters:
            clusters.share_gradient()

    def after_step(self) -> None:
        for clusters in self.clusters:
            clusters.pull(1)


def exemplars(weight: Tensor, axis: int, chosen: Tensor, preference: float) -> Tensor:
    """Find each position's leader by affinity propagation among the chosen slices. Others stand alone."""
    leaders, at = torch.arange(len(chosen)), chosen.nonzero()[:, 0].cpu()
    rows = _rows(weight, axis)[at].double()
    products = rows @ rows.T
    squares = products.diagonal()
    similar = ratio(products, torch.maximum(squares[:, None], squares)).fill_diagonal_(-1)
    near = similar.amax(1) > preference  # any other slice is best off as its own exemplar
    if near.any():
        with warnings.catch_warnings(action="ignore"):
            centres, labels = affinity_propagation(
                similar[near][:, near].numpy(), preference=preference, damping=0.8, random_state=0
            )
        if len(centres):  # it has converged
            leaders[at[near]] = at[near][torch.as_tensor(centres)[labels]]
    return leaders


def first_with_label(labels: Tensor) -> Tensor:
    """Give each position the first position that has the same label."""
    positions = torch.arange(len(labels))
    return positions.scatter_reduce(0, labels, positions, "amin", include_self=False)[labels]


def _equals(weight: Tensor, axis: int) -> Tensor:
    """Find each slice's first equal. Constant slices, such as zeros, are equal by chance and stand alone."""
    rows = _rows(weight, axis)
    first = first_with_label(rows.unique(dim=0, return_inverse=True)[1])
    return first.where(rows.ne(rows[:, :1]).any(1), torch.arange(len(rows)))


def _rows(weight: Tensor, axis: int) -> Tensor:
    return weight.detach().movedim(axis, 0).flatten(1).cpu()
