"""The choices that no other beats in every objective."""

from collections.abc import Callable, Iterable, Sequence
from operator import le
from typing import TypeVar

Item = TypeVar("Item")


def unbeaten(items: Iterable[Item], objectives: Callable[[Item], Sequence[float]]) -> list[Item]:
    """Return the Pareto front, in the order of the first objective. Less is better, and the first of equals.

    >>> unbeaten([(3, 1), (2, 4), (1, 3), (3, 2)], tuple)
    [(1, 3), (3, 1)]
    """
    front: list[Item] = []
    for item in sorted(items, key=lambda item: tuple(objectives(item))):
        if not any(all(map(le, objectives(better), objectives(item))) for better in front):
            front.append(item)
    return front
