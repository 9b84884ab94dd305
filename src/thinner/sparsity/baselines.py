"""The plain baselines that a sparse training method has to beat."""

from bisect import bisect_left
from math import prod
from typing import ClassVar, Literal

import numpy as np
from torch import nn

from thinner.core.errors import BudgetError, ThinnerError
from thinner.graph import Cut
from thinner.graph.edits import cut_safely
from thinner.pruning import score_groups
from thinner.registry import register
from thinner.sparsity.goal import Goal
from thinner.sparsity.gradual import Gradual
from thinner.sparsity.masks import Masks
from thinner.sparsity.method import SparsityMethod


@register(
    "sparse-baselines",
    "sparsity",
    paper="Parameter Efficient Training by Dynamic Sparse Reparameterization (Mostafa and Wang, 2019)",
    needs=("steps",),
)
class Baselines(Gradual):
    """Four plain ways to spend the same steps. All but the first end with the same number of weights.

    `kind` is "dense", the whole model; "thin", a dense model with narrower layers, as near to that number as
    whole channels allow; "static", one random mask; or "compressed", dense training and then rounds of
    pruning and retraining.
    """

    kind: Literal["dense", "thin", "static", "compressed"] = "static"

    span: ClassVar[tuple[float, float]] = (0.4, 0.8)
    updates: ClassVar[int] = 5

    def prepare(self, goal: Goal) -> tuple[nn.Module, SparsityMethod]:
        return (_thin(goal), Baselines(kind="dense")) if self.kind == "thin" else super().prepare(goal)

    def begin(self, masks: Masks, goal: Goal) -> None:
        if self.kind == "thin":
            raise ThinnerError("kind='thin' makes a new model, which a hook cannot. Use sparsify, or prune.")
        if self.kind == "static":
            scores = goal.scores("random")
            masks.select(scores, goal.counts(self.distribution, scores))
        self.after_update(masks, goal)

    def due(self, masks: Masks) -> float | None:
        return super().due(masks) if self.kind == "compressed" else None


def _thin(goal: Goal) -> nn.Module:
    """Remove the same share of every group's channels, those with the smallest weights."""
    graph = goal.evidence.graph
    scores = score_groups("l1-norm", goal.evidence, graph.free)
    orders = {group: found.argsort().numpy() for group, found in scores.items()}

    def weights(cut: Cut) -> int:
        return sum(prod(map(cut.length, graph.tensors[layer.weight])) for layer in goal.layers)

    def choose() -> Cut:
        # The units of all groups in one order, in which each group's are evenly spread.
        places = {group: np.arange(1, group.width) / group.width for group in graph.free}
        owners = np.repeat(np.arange(len(places)), [len(row) for row in places.values()])
        owners = owners[np.concatenate([[], *places.values()]).argsort(kind="stable")]

        def first(count: int) -> Cut:
            lost = np.bincount(owners[:count], minlength=len(places))
            return Cut(graph, {group: orders[group][:n] for group, n in zip(places, lost, strict=True)})

        count = bisect_left(range(len(owners)), True, key=lambda n: weights(first(n)) <= goal.total)
        cut = first(count)
        if weights(cut) > goal.total:
            raise BudgetError(
                f"The narrowest model has {weights(cut) / goal.size:.3f} of the weights. Lower the sparsity."
            )
        return cut

    return cut_safely(graph, choose)[0]
