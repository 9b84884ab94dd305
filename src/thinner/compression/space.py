"""The options of all of a model's parts, and what each combination of them costs. This needs no data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np

from thinner.compression.allocate import Array, Choice, Term
from thinner.compression.parts import SLICING, PrunableParts, Tie
from thinner.graph import Group
from thinner.graph.costs import Charge, Cost, Widths
from thinner.graph.edits.blocks import Block, outermost
from thinner.transforms import Transform
from thinner.transforms.config import CompressionConfig
from thinner.transforms.transform import Pricing, SizeGrid

COARSE, FINE = 16, 256
"""The usual number of steps in a part's size, and the one for when that misses the budget by too much."""


@dataclass(eq=False)
class Variable:
    """One choice for the allocator. Its option number 0 leaves the part as it is."""

    transform: Transform
    parts: Sequence[Any]
    """One part, or several groups that are tied."""
    options: Any
    """A group's widths, the present one first. For any other part, its options after None."""
    pricing: Pricing | None = None
    """The transform's own formula for the cost, if it has one."""

    @property
    def part(self) -> Any:
        """The first of the parts."""
        return self.parts[0]


@dataclass(eq=False)
class ChargeSet:
    """The charges that depend on the same variables and lie in the same blocks."""

    blocks: frozenset[Block]
    priced: Variable | None
    """The variable whose `pricing` replaces these charges."""
    scaled: list[Variable] = field(default_factory=list)
    """The variables whose shares multiply them."""
    groups: list[Group] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)
    """There are none in the set for the work that its one scaled variable adds."""


class SearchSpace:
    """A variable for each part, and the cost as a function of the variables.

    Every charge is a function of the groups' widths. Other transforms scale or replace the charges that they
    touch, or add work of their own, and a block that is removed takes its charges with it.

    Args:
        parts: What may change.
        cost: What the budget limits.
        steps: How finely sizes are offered.
        widths: The groups' widths, if they are settled. A group that is not listed is whole.
    """

    def __init__(
        self, parts: PrunableParts, cost: Cost, steps: int = COARSE, widths: Mapping[Group, int] | None = None
    ) -> None:
        self.parts, self.cost, self._grid = parts, cost, SizeGrid(cost, steps, parts.round_to)
        self._of_group = self._width_variables(widths)
        self._others = [
            Variable(transform, [part], [None, *options])
            for transform in parts.in_order(parts.found.keys() - set(SLICING))
            for part in parts[transform.name]
            if (options := self._options(transform, part))
        ]
        self.variables = [*dict.fromkeys(self._of_group.values()), *self._others]
        self.charge_sets = self._sort_charges()
        self._shares = {
            (charges, variable): self._shares_of(charges, variable, variable.options, {})
            for charges in self.charge_sets
            for variable in charges.scaled
        }
        self._terms = self._make_terms()

    def offered(self, way: str) -> dict[Any, Variable]:
        """Return one transform's variables, each under its first part."""
        return {variable.part: variable for variable in self.variables if variable.transform.name == way}

    def terms(self, dropped: Iterable[Block] = ()) -> list[Term]:
        """Return the terms of the cost that remain without some blocks, for the allocator."""
        return [term for charges, term in self._terms.items() if charges.blocks.isdisjoint(dropped)]

    def config(self, choice: Choice, dropped: Iterable[Block] = ()) -> CompressionConfig:
        """Return the config that a choice of option numbers stands for."""
        widths = {
            g: int(width) for g, width in self._widths(self._of_group, choice).items() if width < g.width
        }
        options: dict[str, dict[Any, Any]] = {"channels": widths, "blocks": dict.fromkeys(dropped, True)}
        for variable in self._others:
            if choice[variable]:
                options.setdefault(variable.transform.name, {})[variable.part] = variable.options[
                    choice[variable]
                ]
        return CompressionConfig(options)

    def costs(self, config: CompressionConfig) -> dict[ChargeSet, float]:
        """Return what a config leaves of each set of charges. A size counts as the nearest one on offer."""
        widths, choice = config["channels"], dict.fromkeys(self.variables, 0)
        for group, variable in self._of_group.items():
            choice[variable] = int(abs(variable.options - widths.get(group, group.width)).argmin())
        chosen = {variable: config[variable.transform.name].get(variable.part) for variable in self._others}
        for variable, option in chosen.items():
            if option is not None and variable.pricing:
                place = variable.transform.nearest(variable.options[1:], option)
                choice[variable] = 0 if place is None else place + 1
        return {
            charges: float(self._unscaled(charges, choice))
            * prod(self._shares_of(charges, each, [chosen[each]], widths)[0] for each in charges.scaled)
            for charges in self.charge_sets
            if charges.blocks.isdisjoint(config["blocks"])
        }

    def share(self, config: CompressionConfig) -> float:
        """Return the share of the original's cost that a config keeps."""
        return float(sum(self.costs(config).values()))

    def option_costs(self, variable: Variable, choice: Choice | None = None) -> Array:
        """Return the cost of the variable's own terms under each option. By default the rest is unchanged."""
        varied = defaultdict[Any, Any](int, choice or {}) | {variable: np.arange(len(variable.options))}
        return sum((term.cost(varied) for term in self._terms_of[variable]), np.zeros(len(variable.options)))

    def least(self, dropped: Iterable[Block] | None = None) -> CompressionConfig:
        """Return the cheapest config that removes just these blocks, by default all."""
        blocks = (
            outermost([b for b in self.parts["blocks"] if not b.frozen]) if dropped is None else list(dropped)
        )
        used = {variable for term in self.terms(blocks) for variable in (*term.shared, term.own)}
        choice = dict.fromkeys(self.variables, 0)
        for variable in filter(used.__contains__, self.variables):
            is_width = variable.part in self._of_group
            choice[variable] = (
                len(variable.options) - 1 if is_width else int(self.option_costs(variable, choice).argmin())
            )
        return self.config(choice, blocks)

    def floor(self, dropped: Iterable[Block] | None = None) -> float:
        """Return the share of the cost that `least` keeps."""
        return self.share(self.least(dropped))

    def _options(self, transform: Transform, part: Any) -> list[Any]:
        allows = self.parts.allows.get(transform.name)
        return [
            option for option in transform.options(part, self._grid) if not allows or allows(part, option)
        ]

    def _width_variables(self, settled: Mapping[Group, int] | None) -> dict[Group, Variable]:
        transform, free = (
            self.parts.transform("channels"),
            {g for g in self.parts["channels"] if not g.frozen},
        )
        tie_of = {group: tie for tie in self.parts.ties for group in tie.groups}
        variables: dict[Group, Variable] = {}
        for group in self.parts["channels"]:
            tie = tie_of.get(group) or Tie([group], lambda _: True)
            if group not in variables and free.issuperset(tie.groups):
                first = tie.groups[0]
                if settled is None:
                    widths = [first.width, *filter(tie.allows, self._options(transform, first))]
                else:
                    widths = [settled.get(first, first.width)]
                variables |= dict.fromkeys(tie.groups, Variable(transform, tie.groups, np.array(widths)))
        return variables

    def _sort_charges(self) -> list[ChargeSet]:
        graph, charges_of = self.parts.graph, defaultdict(list)
        for charge in self.cost.charges:
            charges_of[charge.of].append(charge)
        touching = defaultdict(list)
        for variable in self._others:
            touched = variable.transform.touched(variable.part, graph)
            own = [charge for item in touched for charge in charges_of[item]]
            variable.pricing = variable.transform.pricing(
                variable.part, variable.options[1:], own, graph, self.cost
            )
            for item in touched:
                touching[item].append(variable)

        sets: dict[Any, ChargeSet] = {}
        for charge in self.cost.charges:
            blocks = frozenset(block for block in self.parts["blocks"] if block.holds(charge.of))
            priced = next((variable for variable in touching[charge.of] if variable.pricing), None)
            scaled = [variable for variable in touching[charge.of] if not variable.pricing]
            depends_on = priced.pricing.groups if priced and priced.pricing else charge.groups
            groups = [group for group in depends_on if group in self._of_group]
            key = blocks, priced or (frozenset(groups), *scaled)
            charges = sets.setdefault(key, ChargeSet(blocks, priced, groups=groups))
            charges.scaled += [variable for variable in scaled if variable not in charges.scaled]
            charges.charges.append(charge)
        adding = [v for v in self._others if v.transform.added_work(v.part, v.options[1])]
        return [*sets.values(), *(ChargeSet(frozenset(), None, [variable]) for variable in adding)]

    def _shares_of(
        self, charges: ChargeSet, variable: Variable, options: Sequence[Any], widths: Widths
    ) -> Array:
        """Return the share of some charges that each option keeps, or the cost of the work that it adds."""
        transform, part = variable.transform, variable.part
        gains = np.array([self._gain(variable, option) for option in options])
        if not charges.charges:
            works = (None if option is None else transform.added_work(part, option) for option in options)
            return gains * np.array([self.cost.price(work) if work else 0.0 for work in works])
        shares = np.array(
            [
                [1.0 if o is None else transform.share_of(c.of, part, o, widths) for c in charges.charges]
                for o in options
            ]
        )
        shares = shares + (1 - gains[:, None]) * (1 - shares)
        if (shares == shares[:, :1]).all():
            return shares[:, 0]
        return np.average(shares, 1, [float(charge.at(widths)) + 1e-300 for charge in charges.charges])

    def _gain(self, variable: Variable, option: Any) -> float:
        if option is None or not self.parts.gains:
            return 1.0
        return self.parts.gains.get(self.parts.kind_of(variable.transform.name, variable.part, option), 1.0)

    def _make_terms(self) -> dict[ChargeSet, Term]:
        uses = defaultdict(list)
        for charges in self.charge_sets:
            for variable in filter(None, (charges.priced, *charges.scaled)):
                uses[variable].append(charges)
        terms = {}
        for charges in self.charge_sets:
            others = list(filter(None, (charges.priced, *charges.scaled)))
            own = next((variable for variable in others if len(uses[variable]) == 1), None)
            widths = dict.fromkeys(self._of_group[group] for group in charges.groups)
            shared = [*widths, *(variable for variable in others if variable is not own)]
            terms[charges] = Term(partial(self._cost, charges), shared, own)
        self._terms_of = {
            variable: [terms[charges] for charges in uses[variable]] for variable in self._others
        }
        return terms

    def _cost(self, charges: ChargeSet, choice: Mapping[Any, Any]) -> Any:
        cost = self._unscaled(charges, choice)
        for variable in charges.scaled:
            cost = cost * self._shares[charges, variable][choice[variable]]
        return cost

    def _unscaled(self, charges: ChargeSet, choice: Mapping[Any, Any]) -> Any:
        widths = self._widths(charges.groups, choice)
        cost = sum(charge.at(widths) for charge in charges.charges) if charges.charges else 1.0
        if charges.priced and charges.priced.pricing:
            cost = charges.priced.pricing.cost(choice[charges.priced], cost, widths)
        return cost

    def _widths(self, groups: Iterable[Group], choice: Mapping[Any, Any]) -> dict[Group, Any]:
        return {group: self._of_group[group].options[choice[self._of_group[group]]] for group in groups}
