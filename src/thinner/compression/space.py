"""The sizes that a menu offers and what each combination costs. It needs no data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import gcd
from typing import Any

import numpy as np

from thinner.compression.allocate import Array, Choice, Term, cost_of
from thinner.compression.config import CompressionConfig, Rank
from thinner.compression.parts import PrunableParts, Tie
from thinner.graph import Group
from thinner.graph.blocks import Block
from thinner.graph.cost.budgets import Charge, Cost
from thinner.graph.cost.counts import Length
from thinner.graph.cost.kernels import Kernel, Stage, kernels_along
from thinner.graph.edits.blocks import outermost
from thinner.graph.layers import Layer
from thinner.graph.tables import Table
from thinner.transforms.lowrank import Factorization

ROUND, FINEST = 16, 256
"""The usual grain, and the one for when that misses the budget by too much."""


class SearchSpace:
    """A list of widths for each group and of ranks for each layer. Option 0 leaves the part whole.

    Sizes go in steps of `round_to` or else of up to 16 channels, with at least `grain` steps to a part.
    """

    def __init__(self, menu: PrunableParts, cost: Cost, grain: int = ROUND) -> None:
        self.menu, self.cost, self.grain = menu, cost, grain
        free = {group for group in menu.groups if not group.frozen}
        tie_of = {group: tie for tie in menu.ties for group in tie.groups}
        ties = [tie_of.get(group) or Tie([group], lambda _: True) for group in menu.groups]
        ties = [tie for tie in ties if all(group in free for group in tie.groups)]
        self.leader = {group: tie.groups[0] for tie in ties for group in tie.groups}
        """For each group that can be cut, the one whose option it follows: itself, unless it is tied."""
        self.widths = {tie.groups[0]: self._widths(tie) for tie in {id(tie): tie for tie in ties}.values()}
        self.ranks = {layer: [None, *ranks] for layer in menu.factorable if (ranks := self._ranks(layer))}
        layer_of = {key: layer for layer in self.ranks for key in (layer.weight, *layer.ops)}
        parts: dict[Any, list[Charge]] = defaultdict(list)
        for charge in cost.charges:
            on = layer_of.get(charge.of) or frozenset(g for g in charge.groups if g in self.leader)
            parts[on, frozenset(block for block in menu.blocks if block.holds(charge.of))].append(charge)
        self._terms = [
            (
                self._layer_term(on, charges) if isinstance(on, Layer) else self._plain_term(on, charges),
                blocks,
            )
            for (on, blocks), charges in parts.items()
        ]

        self._own = {term.own: term for term, _ in self._terms}

    def terms(self, dropped: Sequence[Block] = ()) -> list[Term]:
        """The parts of the cost that remain without some blocks."""
        return [term for term, blocks in self._terms if blocks.isdisjoint(dropped)]

    def design(self, choice: Choice, dropped: Sequence[Block] = (), damage: Any = ()) -> CompressionConfig:
        """What a choice of options stands for."""
        return CompressionConfig(
            {group: int(width) for group, width in self._at(self.leader, choice).items()},
            {layer: rank for layer, options in self.ranks.items() if (rank := options[choice[layer]])},
            tuple(dropped),
            dict(damage),
        )

    def choice(self, design: CompressionConfig) -> Choice:
        """The options of a design, each of whose sizes is taken as the nearest on offer."""
        choice: Choice = {
            group: int(abs(widths - design.widths.get(group, group.width)).argmin())
            for group, widths in self.widths.items()
        }
        for layer, options in self.ranks.items():
            form, rank = design.ranks.get(layer, (None, 0))
            gaps = [abs(o.rank - rank) if o and o.form is form else np.inf for o in options]
            choice[layer] = int(np.argmin(gaps))
        return choice

    def share(self, design: CompressionConfig) -> float:
        """The share of the original's cost that a design keeps."""
        return cost_of(self.terms(design.dropped), self.choice(design))

    def least(self, dropped: Sequence[Block] | None = None) -> CompressionConfig:
        """The cheapest design that removes just these blocks, by default all."""
        dropped = outermost([b for b in self.menu.blocks if not b.frozen]) if dropped is None else dropped
        terms = self.terms(dropped)
        used = {knob for term in terms for knob in term.shared}
        choice: Choice = {group: (len(widths) - 1) * (group in used) for group, widths in self.widths.items()}
        choice |= dict.fromkeys(self.ranks, 0)
        for term in filter(lambda term: term.own, terms):
            options: Any = np.arange(len(self.ranks[term.own]))  # type: ignore[index]
            choice[term.own] = int(np.argmin(term.cost(choice | {term.own: options})))
        return self.design(choice, dropped)

    def floor(self, dropped: Sequence[Block] | None = None) -> float:
        """The cost of that design."""
        return self.share(self.least(dropped))

    def pays(self, layer: Layer, rank: Rank) -> bool:
        """Whether a factorization, or the next larger one on offer, costs less than the whole layer."""
        options, term = self.ranks.get(layer, []), self._own.get(layer)
        larger = [i for i, o in enumerate(options) if o and o.form is rank.form and o.rank >= rank.rank]
        if not (term and larger):
            return False
        whole = dict.fromkeys(term.shared, 0)
        return bool(term.cost(whole | {layer: larger[-1]}) < term.cost(whole | {layer: 0}))

    def _step(self, channels: int) -> int:
        natural = min(16, 2 ** max(0, (channels // self.grain).bit_length() - 1))
        return self.menu.round_to or max(natural, self.cost.step)

    def _widths(self, tie: Tie) -> np.ndarray:
        group = tie.groups[0]
        channels = self._step(group.width * group.step)
        step = channels // gcd(channels, group.step) if self.menu.round_to else -(-channels // group.step)
        return np.array([group.width, *filter(tie.allows, range((group.width - 1) // step * step, 0, -step))])

    def _ranks(self, layer: Layer) -> list[Rank]:
        ranks = []
        for form in self.menu.forms_of(layer):
            most = form.most(whole_of(layer))
            step = self._step(most * 2)
            ranks += [Rank(form, rank) for rank in range(most // step * step, 0, -step)]
        return [rank for rank in ranks if not self.menu.pays or self.menu.pays(layer, rank)]

    def _at(self, groups: Iterable[Group], choice: Mapping[Any, Any]) -> dict[Group, Any]:
        return {group: self.widths[self.leader[group]][choice[self.leader[group]]] for group in groups}

    def _knobs(self, groups: Sequence[Group]) -> list[Group]:
        return list(dict.fromkeys(self.leader[group] for group in groups))

    def _plain_term(self, on: frozenset[Group], charges: list[Charge]) -> Term:
        groups = sorted(on, key=lambda group: group.start)

        def cost(choice: Mapping[Any, Any]) -> Any:
            widths = self._at(groups, choice)
            return sum(charge.at(widths) for charge in charges)

        return Term(cost, self._knobs(groups))

    def _layer_term(self, layer: Layer, charges: list[Charge]) -> Term:
        inputs, outputs = (Length.of(self.menu.graph, axis) for axis in (layer.inputs, layer.outputs))
        groups = [group for group in inputs.slopes | outputs.slopes if group in self.leader]
        forms: dict[type[Factorization], list[int]] = defaultdict(list)
        for option in filter(None, self.ranks[layer]):
            forms[option.form].append(option.rank)
        found = (
            self._table_rates(layer, ranks, charges)
            if isinstance(layer, Table)
            else self._rates(layer, form, ranks)
            for form, ranks in forms.items()
        )
        rates = np.hstack([np.zeros((3, 1)), *found])

        def cost(choice: Mapping[Any, Any]) -> Any:
            widths, (fixed, per_input, per_output) = self._at(groups, choice), rates[:, choice[layer]]
            whole = (choice[layer] == 0) * sum(charge.at(widths) for charge in charges)
            return whole + fixed + per_input * inputs(widths) + per_output * outputs(widths)

        return Term(cost, self._knobs(groups), layer)

    def _rates(self, layer: Layer, form: type[Factorization], ranks: list[int]) -> Array:
        """For each rank, the factors' cost as a line: a constant, and a slope for inputs and for outputs."""
        whole = whole_of(layer)
        widest = form.stages(whole, form.most(whole))
        sizes = np.array([[stage[1:3] for stage in form.stages(whole, rank)] for rank in ranks], float)
        costs = np.zeros((3, len(ranks)))  # as it is, with half of the inputs, with half of the outputs
        sizes = np.stack([sizes] * 3)
        sizes[1, :, 0, 0] /= 2
        sizes[2, :, -1, 1] /= 2
        for x in layer.reads:
            kernels = kernels_along(widest, Kernel.on(layer.window, x.shape).places)
            for index, (kernel, stage) in enumerate(zip(kernels, widest, strict=True)):
                surface = self.cost.surface(layer, kernel, stage.inputs, stage.outputs)
                costs += surface(sizes[:, :, index, 0], sizes[:, :, index, 1])
        slopes = 2 * (costs[0] - costs[1:]).clip(0)
        slopes *= np.minimum(1, costs[0] / (slopes.sum(0) + 1e-300))
        return np.stack([costs[0] - slopes.sum(0), slopes[0] / whole.inputs, slopes[1] / whole.outputs])

    def _table_rates(self, table: Table, ranks: list[int], charges: list[Charge]) -> Array:
        """The same for a table. All that it costs falls with its rows' length, and each use gains a layer."""
        width, sizes = len(table.inputs), np.array(ranks, float)
        added = sum(
            self.cost.surface(use, Kernel.on(use.window, x.shape), width, width)(width, sizes)
            for use in table.uses
            for x in use.reads
        )
        return np.stack([sum(charge.at({}) for charge in charges) * sizes / width, added / width, 0 * sizes])


def whole_of(layer: Layer) -> Stage:
    """A layer of the original as one stage."""
    return Stage(layer.window, len(layer.inputs), len(layer.outputs))
