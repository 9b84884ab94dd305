"""Spending a budget where it does the least damage. Nothing here knows what the options are."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Knob: TypeAlias = Hashable
"""A part of a model for which one of several options must be chosen. Option 0 leaves it alone."""
Choice: TypeAlias = dict[Any, int]
Array: TypeAlias = NDArray[np.float64]

_HALVINGS, _SWEEPS, _NUDGES = 12, 4, 200


class Term(NamedTuple):
    """One part of the cost. Given arrays of options for its knobs, `cost` broadcasts."""

    cost: Callable[[Mapping[Any, Any]], Any]
    shared: Sequence[Knob]
    own: Knob | None = None
    """A knob that no other term depends on."""


def allocate(
    damage: Mapping[Any, Array], terms: Sequence[Term], budget: float, slack: float = np.inf
) -> Choice:
    """The choice of least damage that we can find within a budget, and if possible within `slack` of it.

    For a Lagrange multiplier, each shared knob in turn takes its best option, together with the best
    options of its terms' own knobs. The multiplier is bisected, and single moves then close the gap.
    """
    # Harmless options still cost a trace, so that no more is cut than the budget asks.
    trace = 1e-9 * max((float(d.max()) for d in damage.values()), default=0.0) or 1.0
    problem = _Problem({knob: d + trace * np.linspace(0, 1e-3, len(d)) for knob, d in damage.items()}, terms)
    over = dict.fromkeys(damage, 0)
    if (full := problem.cost(over)) <= budget:
        return over
    low, high = np.log(trace / full) - 20, np.log(trace / full) + 50
    under = problem.relax(np.exp(high), over)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if problem.cost(choice := problem.relax(np.exp(middle), over)) > budget:
            low, over = middle, choice
        else:
            high, under = middle, choice
    landed = [problem.land(choice, budget) for choice in (over, under)]

    def merit(choice: Choice) -> tuple[bool, bool, float]:
        left = budget - problem.cost(choice)
        return left < 0, left > slack, problem.damage_of(choice)

    if merit(best := min(landed, key=merit))[1]:  # coarse options: move one knob, and let the rest follow
        nudges = sorted(
            ((k, o) for k in best for o in problem.options[k]), key=lambda n: abs(n[1] - best[n[0]])
        )
        landed += [problem.land(best | {knob: int(to)}, budget, held=knob) for knob, to in nudges[:_NUDGES]]
    return min(landed, key=merit)


def cost_of(terms: Sequence[Term], choice: Mapping[Any, int]) -> float:
    """The total cost of a choice."""
    return float(sum(term.cost(choice) for term in terms))


class _Problem:
    def __init__(self, damage: dict[Any, Array], terms: Sequence[Term]) -> None:
        self.damage, self.terms = damage, terms
        self.options = {knob: np.arange(len(values)) for knob, values in damage.items()}
        self.owned = {term.own: term for term in terms if term.own in damage}
        self.terms_of: dict[Any, list[Term]] = defaultdict(list)
        for term in terms:
            for knob in (*term.shared, term.own):
                self.terms_of[knob].append(term)

    def cost(self, choice: Choice) -> float:
        return cost_of(self.terms, choice)

    def damage_of(self, choice: Choice) -> float:
        return sum(float(self.damage[knob][option]) for knob, option in choice.items())

    def relax(self, price: float, start: Choice) -> Choice:
        """A local minimum of damage + price x cost."""
        choice = dict(start)
        shared = [knob for knob in choice if knob not in self.owned]
        unsettled = set(shared)
        for knob in shared * _SWEEPS:
            if knob in unsettled:
                before, options = choice[knob], self.options[knob]
                totals = self.damage[knob] + sum(
                    self._priced(term, price, choice, {knob: options[:, None]}).min(-1)
                    for term in self.terms_of[knob]
                )
                choice[knob] = int(totals.argmin())
                if choice[knob] != before:
                    unsettled.update(self._neighbours(knob))
                unsettled.discard(knob)
        for knob, term in self.owned.items():
            choice[knob] = int(self._priced(term, price, choice, {}).argmin())
        return choice

    def land(self, start: Choice, budget: float, held: Knob = None) -> Choice:
        """Cut where it is cheapest until the budget is met, then undo what the slack can pay for."""
        choice, slack = dict(start), budget - self.cost(start)
        moves = {knob: self._moves(knob, choice) for knob in choice}
        while True:
            rates = {knob: _rates(*moves[knob], slack) for knob in choice if knob != held}
            knob = min(rates, key=lambda knob: rates[knob].min(), default=None)
            if knob is None or rates[knob].min() == np.inf:
                return choice
            choice[knob] = int(rates[knob].argmin())
            slack -= moves[knob][1][choice[knob]]
            moves |= {other: self._moves(other, choice) for other in self._neighbours(knob)}

    def _priced(self, term: Term, price: float, choice: Choice, varied: dict[Any, Any]) -> Array:
        """Damage + price x cost of a term, with its own knob's options along the last axis."""
        at = {knob: choice[knob] for knob in term.shared} | varied
        if term.own not in self.owned:
            return price * term.cost(at)
        return price * term.cost(at | {term.own: self.options[term.own]}) + self.damage[term.own]

    def _moves(self, knob: Knob, choice: Choice) -> tuple[Array, Array]:
        """The changes in damage and in cost if this knob alone took each of its options."""
        varied = choice | {knob: self.options[knob]}
        cost = sum((term.cost(varied) for term in self.terms_of[knob]), np.zeros(len(self.options[knob])))
        return self.damage[knob] - self.damage[knob][choice[knob]], cost - cost[choice[knob]]

    def _neighbours(self, knob: Knob) -> set[Knob]:
        return {knob} | {
            other
            for term in self.terms_of[knob]
            for other in (*term.shared, term.own)
            if other in self.damage
        }


def _rates(damage: Array, cost: Array, slack: float) -> Array:
    """How good each move is, lower being better, and infinite for a move that is of no use."""
    if slack < 0:  # savings past the budget count for nothing
        return np.where(cost < 0, damage / np.clip(-cost, 1e-30, -slack), np.inf)
    return np.where((damage < 0) & (cost <= slack), damage / np.maximum(cost, 1e-30), np.inf)
