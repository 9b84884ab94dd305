"""LEMONADE: an evolutionary search for the whole Pareto front of quality and size."""

import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from torch import nn

from thinner.morphism.approximate import LEMONADE, ApproxMorph
from thinner.morphism.base import Morphism, MorphSite
from thinner.morphism.exact import InsertSkip, Net2Deeper, Net2Wider
from thinner.registry import register
from thinner.search.searcher import (
    Child,
    ChildProposal,
    Searcher,
    SearchTrial,
    Size,
    Sizes,
    children_of,
    pareto_front,
)

_NARROWEST = 0.05
"""The least bandwidth. Sizes within about this share of each other are neighbours."""


@register("lemonade", "search", paper=LEMONADE, needs=("data", "steps"))
class Lemonade(Searcher):
    """Evolve a Pareto front by morphisms, and spend the training where the front is sparse.

    Parents are drawn from the front with probability 1 / density, by a kernel estimate over the logarithms
    of parameters and MACs. Each gets one to `mutations` exact operators, or an approximate one, at random
    places. Of `proposals` such children, `children` are drawn in the same way, and only those are fitted and
    trained.

    Unlike the paper it starts from one model, yours, and passes over children that are more than `largest`
    times its size. A trained model may have nothing to gain from growth, so a grown child keeps its place in
    the draw only as often as earlier ones have reached the front. A child learns from its best ancestor,
    which need not be its parent. Pruning and separating go to a random number of layers at once, so that a
    deep model shrinks in as few generations as a shallow one.
    """

    children: int = Field(default=4, ge=1)
    proposals: int = Field(default=12, ge=1)
    mutations: int = Field(default=3, ge=1)
    largest: float = Field(default=1.5, gt=0)

    def propose(
        self, trials: Sequence[SearchTrial], sizes: Sizes, generator: np.random.Generator
    ) -> list[ChildProposal]:
        front = pareto_front(trials)
        known = [trial.size for trial in front]
        chances = softmax(rarity(known, known))
        drawn = generator.choice(len(front), max(self.proposals, self.children), p=chances)
        proposed = children_of([front[index] for index in drawn], generator)
        most = self.largest * np.array(trials[0].size)
        sized = zip(proposed, sizes(proposed), strict=True)
        unlike = {(p.parent, size): p for p, size in sized if size and all(size <= most)}
        fit = {p: size for (_, size), p in unlike.items()}
        if not fit:
            return proposed[:1]  # so that the cause is on record
        # The largest of log(weight) plus Gumbel noise are a draw by weight without replacement.
        keys = rarity(list(fit.values()), known) + generator.gumbel(size=len(fit))
        size_of = {trial.number: trial.size for trial in front}
        grown = np.array([size > size_of[p.parent] for p, size in fit.items()])
        last = grown & (generator.random(len(fit)) >= _worth_of_growth(trials, front))
        return [list(fit)[index] for index in np.lexsort((-keys, last))[: self.children]]

    def mutate(self, child: Child, original: nn.Module) -> None:
        share = random.choice((0.5, 0.25))
        growing = {
            "insert a layer before": Net2Deeper(),
            "double": Net2Wider(factor=2),
            "add a skip before": InsertSkip(),
        }
        shrinking = {
            "remove": ApproxMorph(how="remove"),
            f"prune {share:.0%} of": ApproxMorph(how="prune", share=share),
            "separate": ApproxMorph(how="separable"),
        }
        child.mutate(growing | shrinking, _draw_sites)
        for _ in range(random.randrange(self.mutations) if child.exact else 0):
            child.mutate(growing, _draw_sites)


def _worth_of_growth(trials: Sequence[SearchTrial], front: Sequence[SearchTrial]) -> float:
    """Estimate the chance that a grown child reaches the front, from the earlier ones and one success."""
    if trials[0].loss == 0 and not trials[0].score.higher_is_better:
        return 0  # nothing beats the original, as when the score is the damage
    size_of = {trial.number: trial.size for trial in trials}
    grown = [t for t in trials if t.parent is not None and t.size > size_of[t.parent]]
    return (1 + sum(trial in front for trial in grown)) / (1 + len(grown))


def _draw_sites(operator: Morphism, sites: list[MorphSite]) -> list[MorphSite]:
    thins = isinstance(operator, ApproxMorph) and operator.how != "remove"
    return sorted(random.sample(sites, random.randint(1, len(sites)) if thins else 1), key=sites.index)


def rarity(sizes: Sequence[Size], population: Sequence[Size]) -> NDArray[np.float64]:
    """Return log(1 / density) under a Gaussian kernel estimate with Scott's bandwidth, up to a constant."""
    points, centres = np.log1p(np.array(sizes, float)), np.log1p(np.array(population, float))
    bandwidth = np.maximum(centres.std(0) * len(centres) ** (-1 / 6), _NARROWEST)
    return -logsumexp(-cdist(points / bandwidth, centres / bandwidth, "sqeuclidean") / 2, axis=1)
