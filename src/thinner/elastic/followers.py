"""Finding the attributes that follow the widths, such as a convolution's `groups` or a count of heads.

A few trial cuts are made and verified. Each size that they change must be in proportion to one axis.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from torch import nn

from thinner.graph import Axis, Cut, Graph, Group, Reason
from thinner.graph.coupling import owner
from thinner.graph.edits import cut_safely, plan_of
from thinner.graph.edits.primitives import SetSize, as_size

Choices: TypeAlias = Mapping[Group, Sequence[int]]
"""The widths that each group can take, largest first."""
Followers: TypeAlias = dict[tuple[str, str], list[Axis | None]]
"""For a module's attribute, the axis that each of its numbers follows."""

_FEWEST_TRIALS, _MOST_TRIALS = 2, 8


class TrialCut(NamedTuple):
    """A verified cut of the trailing units, and the sizes that it set."""

    model: nn.Module
    cut: Cut
    sizes: dict[tuple[str, str], list[int]]


def find_followers(graph: Graph, choices: Choices) -> tuple[Followers, TrialCut]:
    """Return the attributes that follow the widths, and the last trial cut.

    A group is frozen if it needs a shim, or if it changes a size that follows no axis.
    """
    random, trials = np.random.default_rng(0), list[TrialCut]()
    while True:
        # Later trials leave some groups whole, which tells apart even those that have two widths.
        skip = 1 if len(trials) < _FEWEST_TRIALS else 0
        trials.append(_try(graph, {g: random.choice(sizes[skip:]) for g, sizes in choices.items()}))
        options = {key: _options(graph, key, trials) for trial in trials for key in trial.sizes}
        unsure = [key for key, found in options.items() if any(len(axes) != 1 for axes in found)]
        lost = [key for key in unsure if len(trials) >= _MOST_TRIALS or not all(options[key])]
        for module, attribute in lost:
            for group in {
                group for axes in _axes(graph, module) for a in axes for group in graph.groups_on(a)
            }:
                group.frozen = group.frozen or Reason(f"{attribute} follows no one width", module=module)
        if lost:
            trials.clear()
        elif len(trials) >= _FEWEST_TRIALS and not unsure:
            return {key: [axes[0] for axes in found] for key, found in options.items()}, trials[-1]


def _try(graph: Graph, widths: Mapping[Group, int]) -> TrialCut:
    def choose() -> Cut:
        return Cut(
            graph, {group: np.arange(n, group.width) for group, n in widths.items() if not group.frozen}
        )

    model, cut = cut_safely(graph, choose, shims=False)
    edits = plan_of(model).edits[len(plan_of(graph.model).edits) :]
    return TrialCut(
        model, cut, {(e.module, e.attribute): _numbers(e.new) for e in edits if isinstance(e, SetSize)}
    )


def _options(graph: Graph, key: tuple[str, str], trials: list[TrialCut]) -> list[list[Axis | None]]:
    """For each number in an attribute, find the distinct axes that kept its share in every trial."""
    olds = _numbers(as_size(getattr(graph.model.get_submodule(key[0]), key[1])))

    def fitting(index: int) -> list[Axis | None]:
        old, news = olds[index], [(trial.cut, trial.sizes.get(key, olds)[index]) for trial in trials]
        if all(new == old for _, new in news):
            return [None]
        for axes in _axes(graph, key[0]):
            found = [axis for axis in axes if all(cut.length(axis) * old == n * len(axis) for cut, n in news)]
            if found:
                return list({_slopes(graph, axis): axis for axis in found}.values())
        return []

    return list(map(fitting, range(len(olds))))


def _axes(graph: Graph, module: str) -> Iterator[list[Axis]]:
    """Yield candidate axes: of the module's tensors, of all that its code sees, and of each group's part."""
    yield [axis for name, axes in graph.tensors.items() if owner(name) == module for axis in axes]
    calls = [(trace, call) for trace in graph.traces for call in trace.calls if call.module == module]
    seen = [axis for trace, call in calls for value in trace.visible(call) for axis in graph.axes[value]]
    yield seen
    members = (group.members[0] for group in dict.fromkeys(g for a in seen for g in graph.groups_on(a)))
    yield [graph.tensors[m.tensor][m.axis][m.positions[:, 0]] for m in members]


def _slopes(graph: Graph, axis: Axis) -> frozenset[tuple[Group, float]]:
    return frozenset((g, round(k / len(axis), 12)) for g, k in graph.groups_on(axis).items() if not g.frozen)


def _numbers(size: int | list[int] | None) -> list[int]:
    return [size] if isinstance(size, int) else size or []
