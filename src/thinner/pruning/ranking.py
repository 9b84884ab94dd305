"""From scores to a choice of units: how many each group loses, over one round or several."""

from collections import Counter
from collections.abc import Hashable, Mapping
from math import gcd
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from thinner.graph import Cut, Graph, Group
from thinner.pruning.units import places_read

Ranking: TypeAlias = Literal["group", "global"]


class Quota:
    """The count of removals against the widths in the first graph, so that rounds add up to one ratio."""

    def __init__(self, first: Graph, ranking: Ranking, round_to: int) -> None:
        self.ranking = ranking
        self.widths = {_identity(group): group.width for group in first.free}
        self.lost: Counter[Hashable] = Counter()
        self.multiples = _multiples(first, round_to) if round_to > 1 else {}

    def choose(self, graph: Graph, scores: Mapping[Group, Tensor], ratio: float) -> Cut:
        """Return the cut of the lowest units that leaves `ratio` of the first widths gone."""
        scores = {group: scores[group] for group in graph.free if _identity(group) in self.widths}
        counts = self._globally(scores, ratio) if self.ranking == "global" else self._by_group(scores, ratio)
        orders = {group: values.argsort(stable=True).numpy() for group, values in scores.items()}
        return Cut(graph, {group: orders[group][: self._rounded(group, n)] for group, n in counts.items()})

    def spend(self, cut: Cut) -> None:
        self.lost.update({_identity(group): len(units) for group, units in cut.removed.items()})

    def _by_group(self, scores: Mapping[Group, Tensor], ratio: float) -> dict[Group, int]:
        keys = {group: _identity(group) for group in scores}
        return {group: round(ratio * self.widths[key]) - self.lost[key] for group, key in keys.items()}

    def _globally(self, scores: Mapping[Group, Tensor], ratio: float) -> dict[Group, int]:
        if not scores:
            return {}
        total = sum(self.widths[key] for key in {*map(_identity, scores), *self.lost})
        count = max(round(ratio * total) - self.lost.total(), 0)
        candidates = [values.sort().values[:-1] for values in scores.values()]  # the best of each stays
        owners = torch.cat([torch.full((len(row),), index) for index, row in enumerate(candidates)])
        # Equal scores are taken from all groups in proportion.
        quantiles = torch.cat([torch.arange(1, len(row) + 1) / (len(row) + 1) for row in candidates])
        evenly = quantiles.argsort(stable=True)
        lowest = evenly[torch.cat(candidates)[evenly].argsort(stable=True)[:count]]
        return dict(zip(scores, owners[lowest].bincount(minlength=len(scores)).tolist(), strict=True))

    def _rounded(self, group: Group, count: int) -> int:
        """Round a count of removals so that a multiple is left. A group too narrow for one stays whole."""
        multiple = self.multiples.get(_identity(group), 1)
        most = group.width // multiple
        if count <= 0 or not most:
            return 0
        nearest = (2 * (group.width - count) + multiple) // (2 * multiple)
        return group.width - multiple * min(max(nearest, 1), most)


def _identity(group: Group) -> Hashable:
    """Return a key for a group that stays the same when it is cut, as its name may not."""
    return tuple((member.tensor, member.axis, member.positions.shape[1]) for member in group.members)


def _multiples(graph: Graph, channels: int) -> dict[Hashable, int]:
    """Return the fewest units that make a multiple of `channels`, both where they are made and where read."""
    return {
        _identity(group): channels // gcd(channels, group.step, *(at.shape[1] for _, at in places))
        for group, places in places_read(graph).items()
    }
