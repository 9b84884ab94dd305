"""Neuro-cell evolution: a search for a better version of the block that a model repeats."""

import random
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
from pydantic import Field
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.morphism.base import MorphSite
from thinner.morphism.exact import NEURO_CELL, InsertSkip, Net2Deeper, Net2Wider, SplitInBranches, WidenKernel
from thinner.registry import register
from thinner.search.searcher import Child, ChildProposal, Searcher, SearchTrial, Sizes, children_of


@register("neuro-cell", "search", paper=NEURO_CELL, needs=("data", "labels", "steps"))
class NeuroCell(Searcher):
    """Evolve one repeated cell by tournaments, function-preserving mutations and brief training.

    The first `population` children are the original's. After that, a parent is the best of a random
    `tournament` share of all models so far, and of at least two. A mutation inserts a dense or separable
    layer, adds a skip, splits a layer in branches, enlarges a kernel, or widens by 1.2 to 2.

    The paper starts from a template. Here the cells are your model's: the modules that match `cell`, or else
    the repeated kind that holds the most layers. A mutation goes to the same place in each that can take it.
    Children come `children` at a time, so that processes can share them.
    """

    population: int = Field(default=8, ge=1)
    children: int = Field(default=4, ge=1)
    tournament: float = Field(default=0.15, gt=0, le=1)
    cell: str | None = None

    def check(self, original: nn.Module) -> None:
        if not find_cells(original, self.cell):
            problem = f"No module matches cell={self.cell!r}" if self.cell else "No kind of module repeats"
            raise ThinnerError(f"{problem}. Name the cells by a pattern, or choose method='lemonade'.")

    def propose(
        self, trials: Sequence[SearchTrial], sizes: Sizes, generator: np.random.Generator
    ) -> list[ChildProposal]:
        if len(trials) == 1:
            return children_of([trials[0]] * self.population, generator)
        count = max(2, round(self.tournament * len(trials)))
        rounds = (generator.choice(len(trials), count, replace=False) for _ in range(self.children))
        winners = [min((trials[index] for index in drawn), key=lambda t: t.loss) for drawn in rounds]
        return children_of(winners, generator)

    def mutate(self, child: Child, original: nn.Module) -> None:
        factor = round(random.uniform(1.2, 2), 1)
        operators = {
            "insert a layer before": Net2Deeper(),
            "insert a separable layer before": Net2Deeper(separable=True, kernel=3),
            "add a skip before": InsertSkip(),
            "branch": SplitInBranches(),
            "enlarge the kernel of": WidenKernel(),
            f"widen by {factor}": Net2Wider(factor=factor),
        }
        cells = find_cells(original, self.cell)
        child.mutate(operators, lambda _, sites: _one_place_in(cells, sites))


def find_cells(model: nn.Module, pattern: str | None = None) -> list[str]:
    """Name the outermost modules that match, or else the repeated kind with the most layers.

    A bare layer counts half, so that it is the cell only where blocks hold little.
    """
    modules = {name: module for name, module in model.named_modules() if name and list(module.parameters())}
    if pattern:
        return _outermost([name for name in modules if fnmatchcase(name, pattern)])
    kinds: dict[object, list[str]] = defaultdict(list)
    for name, module in modules.items():
        is_list = type(module) in (nn.Sequential, nn.ModuleList)
        kinds[type(module), tuple(map(type, module.children())) if is_list else ()].append(name)

    def rank(names: list[str]) -> tuple[float, int]:
        layers = sum(p.ndim > 1 for name in names for p in modules[name].parameters())
        return layers * (1 if list(modules[names[0]].children()) else 0.5), len(names)

    return max((names for names in map(_outermost, kinds.values()) if len(names) > 1), key=rank, default=[])


def _outermost(names: list[str]) -> list[str]:
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


def _one_place_in(cells: list[str], sites: list[MorphSite]) -> list[MorphSite]:
    """Pick a place that most cells have, and return its site in each of them."""
    places: dict[str, dict[str, MorphSite]] = defaultdict(dict)
    for site in sites:
        for module in site.modules:
            for cell in (cell for cell in cells if f"{module}.".startswith(f"{cell}.")):
                places[module.removeprefix(cell)][cell] = site
    most = max(map(len, places.values()), default=0)
    common = [found for found in places.values() if 2 * len(found) > most]
    return list(dict.fromkeys(random.choice(common).values())) if common else []
