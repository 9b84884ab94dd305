"""One-shot methods that look at the whole model at once."""

from torch import nn

from thinner.core.state import clone
from thinner.registry import register
from thinner.sparsity.distribution import Distribution
from thinner.sparsity.goal import Goal
from thinner.sparsity.method import OneShot
from thinner.sparsity.scores import Score
from thinner.transforms.zeros.weights import Counts, weight_of


@register(
    "admm",
    "sparsity",
    paper="ALPS: Improved Optimization for Highly Sparse One-Shot Pruning (Meng et al., 2024)",
    needs=("data",),
)
class Admm(OneShot):
    """Choose each layer's zeros and its remaining weights together, for the least damage to the output.

    Alternating directions under a growing penalty find the mask, and conjugate gradients the weights. The
    paper minimises each layer's own squared error at one sparsity for all. Here the damage is
    trace(G D A D^T), the layers share the weights by it, and each first makes up for errors that reach it.
    """

    distribution: Distribution = "damage"
    refit: bool = True
    """Whether a layer makes up for those before it."""

    def apply(self, goal: Goal) -> tuple[nn.Module, Counts]:
        counts = goal.counts(self.distribution, goal.scores("magnitude"))
        return goal.solver.solve(counts, refitted=self.refit), counts


@register("magnitude", "sparsity", paper="Learning both Weights and Connections (Han et al., 2015)")
class Magnitude(OneShot):
    """Zero the smallest weights of the whole model, and change no other.

    Another `score` gives SNIP (on an untrained model), Optimal Brain Damage, the choice that Optimal Brain
    Surgeon makes without its update, or a random mask.
    """

    distribution: Distribution = "global"
    score: Score = "magnitude"

    def apply(self, goal: Goal) -> tuple[nn.Module, Counts]:
        model, scores = clone(goal.evidence.model), goal.scores(self.score)
        counts = goal.counts(self.distribution, scores)
        for layer, count in counts.items():
            weight_of(layer, model).masked_fill_(~goal.pattern.keep(scores[layer], count), 0)
        return model, counts
