"""The interface of a search method: from the trials so far it picks parents, and mutates their children."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from pydantic import BaseModel, Field
from torch import nn

from thinner.calibration.metrics import Score
from thinner.core.errors import ThinnerError
from thinner.core.pareto import unbeaten
from thinner.graph import Graph
from thinner.morphism.base import Morphism, MorphSite, usable
from thinner.training.options import Options

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ChildProposal(NamedTuple):
    """A parent's number and a seed, from which any process can build the same child."""

    parent: int
    seed: int


class Size(NamedTuple):
    """What can be counted without training or timing a model."""

    parameters: int
    macs: int


class TrialTiming(BaseModel):
    """One call on the example, timed in turn with the original."""

    milliseconds: Positive
    speedup: Positive
    low: Positive
    high: Positive
    """The ends of the speed-up's 95% interval."""


class SearchTrial(BaseModel):
    """A model that was trained and scored, or an attempt that failed. The original has number 0."""

    number: int
    parent: int | None = None
    changes: list[str] = []
    """What was done to the parent."""
    error: str = ""
    score: Score = Score(name="", value=0)
    size: Size = Size(0, 0)
    architecture: str = ""
    """Its key in the table of times."""
    timing: TrialTiming | None = None
    seconds: float = 0
    """How long it took to make."""

    @property
    def loss(self) -> float:
        """The score, with the sign that makes lower better."""
        return -self.score.value if self.score.higher_is_better else self.score.value

    @property
    def objectives(self) -> tuple[float, float, float]:
        """Loss, parameters and time."""
        return self.loss, self.size.parameters, 1 / self.timing.speedup if self.timing else np.inf


def pareto_front(trials: Sequence[SearchTrial]) -> list[SearchTrial]:
    """Return the trials that no other dominates. Of equal ones, the first stays."""
    return unbeaten((trial for trial in trials if not trial.error), lambda trial: trial.objectives)


Sizes: TypeAlias = Callable[[Sequence[ChildProposal]], list[Size | None]]
"""Builds children without training them. None stands for one that cannot be built."""
Choose: TypeAlias = Callable[[Morphism, list[MorphSite]], list[MorphSite]]
"""Picks where an operator goes, of the sites at which it applies."""


@dataclass
class Child:
    """A model that is being mutated from its parent. `analyze` gives a model's graph.

    `apply_morphism(operator, graph, sites)` gives the changed model, fitted to data or only sketched.
    """

    model: nn.Module
    analyze: Callable[[nn.Module], Graph]
    apply_morphism: Callable[[Morphism, Graph, list[MorphSite]], nn.Module]
    changes: list[str] = field(default_factory=list)
    exact: bool = True
    """Whether it still has its parent's function."""

    def mutate(self, operators: Mapping[str, Morphism], choose: Choose) -> None:
        """Apply a random operator, of those that work at the sites that `choose` picks."""
        graph = self.analyze(self.model)
        for label, operator in random.sample(list(operators.items()), len(operators)):
            sites = usable(operator.sites(graph))
            if sites:
                sites = choose(operator, [site for site in sites if not site.risky] or sites)
            if not sites:
                continue
            model = self.apply_morphism(operator, graph, sites)
            if names := [site.name for site in usable(sites)]:
                self.model, self.exact = model, self.exact and operator.exact
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                self.changes.append(f"{label} {names[0]!r}{others}")
                return
        raise ThinnerError("No morphism applies to the model. thinner.analyze shows what is frozen, and why.")


class Searcher(Options):
    """A way to search among architectures. The fields are the method's options."""

    def check(self, original: nn.Module) -> None:
        """Refuse a model that the method cannot work on."""

    def propose(
        self, trials: Sequence[SearchTrial], sizes: Sizes, generator: np.random.Generator
    ) -> list[ChildProposal]:
        """Return the next generation, which is never empty, given the trials that succeeded."""
        raise NotImplementedError

    def mutate(self, child: Child, original: nn.Module) -> None:
        """Change the child. What it draws at random, it draws from the global generators."""
        raise NotImplementedError


def children_of(parents: Sequence[SearchTrial], generator: np.random.Generator) -> list[ChildProposal]:
    """Propose one child for each parent, with a random seed."""
    return [ChildProposal(parent.number, int(generator.integers(2**31))) for parent in parents]
