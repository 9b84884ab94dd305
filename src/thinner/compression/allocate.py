"""Spending a budget where it does the least damage. Nothing here knows what the options are."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Choice: TypeAlias = dict[Any, int]
"""The number of an option for each variable. Option 0 leaves a part of the model as it is."""
Array: TypeAlias = NDArray[np.float64]

_HALVINGS, _SWEEPS, _NUDGES = 12, 4, 200


class Term(NamedTuple):
    """One part of the cost. Given arrays of options for its variables, `cost` broadcasts."""

    cost: Callable[[Mapping[Any, Any]], Any]
    shared: Sequence[Hashable]
    own: Hashable | None = None
    """A variable that no other term depends on."""


def allocate(
    damage: Mapping[Any, Array], terms: Sequence[Term], budget: float, slack: float = np.inf
) -> Choice:
    """Return the choice of least damage found within a budget, and if possible within `slack` of it.

    For a Lagrange multiplier, each shared variable in turn takes its best option, together with the best
    options of its terms' own variables. The multiplier is bisected, and single moves then close the gap.
    """
    # Harmless options still cost a trace, so that no more is cut than the budget asks.
    trace = 1e-9 * max((float(d.max()) for d in damage.values()), default=0.0) or 1.0
    problem = _Problem(
        {variable: d + trace * np.linspace(0, 1e-3, len(d)) for variable, d in damage.items()}, terms
    )
    over = dict.fromkeys(damage, 0)
    full = problem.cost(over)
    if full <= budget:
        return over
    low, high = np.log(trace / full) - 20, np.log(trace / full) + 50
    under = problem.relax(np.exp(high), over)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        choice = problem.relax(np.exp(middle), over)
        if problem.cost(choice) > budget:
            low, over = middle, choice
        else:
            high, under = middle, choice
    landed = [problem.land(choice, budget) for choice in (over, under)]

    def merit(choice: Choice) -> tuple[bool, bool, float]:
        left = budget - problem.cost(choice)
        return left < 0, left > slack, problem.damage_of(choice)

    best = min(landed, key=merit)
    if budget - problem.cost(best) > slack:  # coarse options: move one variable, and let the rest follow
        nudges = sorted(
            ((k, o) for k in best for o in problem.options[k]), key=lambda n: abs(n[1] - best[n[0]])
        )
        landed += [
            problem.land(best | {variable: int(to)}, budget, held=variable)
            for variable, to in nudges[:_NUDGES]
        ]
    return min(landed, key=merit)


def cost_of(terms: Sequence[Term], choice: Mapping[Any, int]) -> float:
    """Return the total cost of a choice."""
    return float(sum(term.cost(choice) for term in terms))


class _Problem:
    def __init__(self, damage: dict[Any, Array], terms: Sequence[Term]) -> None:
        self.damage, self.terms = damage, terms
        self.options = {variable: np.arange(len(values)) for variable, values in damage.items()}
        self.owned = {term.own: term for term in terms if term.own in damage}
        self.terms_of: dict[Any, list[Term]] = defaultdict(list)
        for term in terms:
            for variable in (*term.shared, term.own):
                self.terms_of[variable].append(term)

    def cost(self, choice: Choice) -> float:
        return cost_of(self.terms, choice)

    def damage_of(self, choice: Choice) -> float:
        return sum(float(self.damage[variable][option]) for variable, option in choice.items())

    def relax(self, price: float, start: Choice) -> Choice:
        """Return a local minimum of damage + price x cost."""
        choice = dict(start)
        shared = [variable for variable in choice if variable not in self.owned]
        unsettled = set(shared)
        for variable in shared * _SWEEPS:
            if variable in unsettled:
                before, options = choice[variable], self.options[variable]
                totals = self.damage[variable] + sum(
                    self._priced(term, price, choice, {variable: options[:, None]}).min(-1)
                    for term in self.terms_of[variable]
                )
                choice[variable] = int(totals.argmin())
                if choice[variable] != before:
                    unsettled.update(self._neighbours(variable))
                unsettled.discard(variable)
        for variable, term in self.owned.items():
            choice[variable] = int(self._priced(term, price, choice, {}).argmin())
        return choice

    def land(self, start: Choice, budget: float, held: Hashable = None) -> Choice:
        """Cut where it is cheapest until the budget is met, then undo what the slack can pay for."""
        choice, slack = dict(start), budget - self.cost(start)
        moves = {variable: self._moves(variable, choice) for variable in choice}
        while True:
            rates = {variable: _rates(*moves[variable], slack) for variable in choice if variable != held}
            variable = min(rates, key=lambda variable: rates[variable].min(), default=None)
            if variable is None or rates[variable].min() == np.inf:
                return choice
            choice[variable] = int(rates[variable].argmin())
            slack -= moves[variable][1][choice[variable]]
            moves |= {other: self._moves(other, choice) for other in self._neighbours(variable)}

    def _priced(self, term: Term, price: float, choice: Choice, varied: dict[Any, Any]) -> Array:
        """Return damage + price x cost of a term, with its own variable's options along the last axis."""
        at = {variable: choice[variable] for variable in term.shared} | varied
        if term.own not in self.owned:
            return price * term.cost(at)
        return price * term.cost(at | {term.own: self.options[term.own]}) + self.damage[term.own]

    def _moves(self, variable: Hashable, choice: Choice) -> tuple[Array, Array]:
        """Return the changes in damage and in cost if this variable alone took each of its options."""
        varied = choice | {variable: self.options[variable]}
        cost = sum(
            (term.cost(varied) for term in self.terms_of[variable]), np.zeros(len(self.options[variable]))
        )
        return self.damage[variable] - self.damage[variable][choice[variable]], cost - cost[choice[variable]]

    def _neighbours(self, variable: Hashable) -> set[Hashable]:
        return {variable} | {
            other
            for term in self.terms_of[variable]
            for other in (*term.shared, term.own)
            if other in self.damage
        }


def _rates(damage: Array, cost: Array, slack: float) -> Array:
    """Return how good each move is, lower being better, and infinite for a move that is of no use."""
    if slack < 0:  # savings past the budget count for nothing
        return np.where(cost < 0, damage / np.clip(-cost, 1e-30, -slack), np.inf)
    return np.where((damage < 0) & (cost <= slack), damage / np.maximum(cost, 1e-30), np.inf)
