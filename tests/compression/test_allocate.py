"""The allocator against enumeration, on seeded random problems."""

from itertools import pairwise, product

import numpy as np
import pytest

from thinner.compression.allocate import Term, allocate, cost_of


def chain(seed):
    """Three widths in a row. The layer between two costs their product, or less at a low rank."""
    random = np.random.default_rng(seed)
    widths, ranks = np.array([12, 9, 6, 3]), np.array([np.inf, 4, 2, 1])
    damage = {
        knob: np.append(0, np.sort(random.exponential(size=3)).cumsum()) for knob in [*"abc", "ab", "bc"]
    }

    def layer(left, right):
        def cost(choice):
            n, m, rank = widths[choice[left]], widths[choice[right]], ranks[choice[left + right]]
            return np.where(np.isinf(rank), n * m, rank * (n + m))

        return Term(cost, [left, right], left + right)

    return damage, [layer(*pair) for pair in pairwise("abc")], random.uniform(30, 260)


def test_it_meets_the_budget_and_comes_near_the_optimum():
    excess = []
    for seed in range(25):
        damage, terms, budget = chain(seed)
        choices = [dict(zip(damage, options, strict=True)) for options in product(range(4), repeat=5)]
        best = min(sum(damage[k][i] for k, i in c.items()) for c in choices if cost_of(terms, c) <= budget)
        choice = allocate(damage, terms, budget)
        assert cost_of(terms, choice) <= budget
        excess.append(sum(damage[knob][i] for knob, i in choice.items()) / best)
    assert np.median(excess) == pytest.approx(1) and np.mean(excess) < 1.05


def test_harmless_cuts_stop_at_the_budget():
    widths = np.arange(100, 0, -1)
    choice = allocate({"a": np.zeros(100)}, [Term(lambda c: widths[c["a"]], ["a"])], 60)
    assert widths[choice["a"]] == 60
