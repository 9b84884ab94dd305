"""Choosing the sizes at which a file is tried, and so finding the guards that it needs."""

from collections.abc import Callable
from dataclasses import replace

import sympy

from thinner.backends.export.comparison import Comparison, MismatchError
from thinner.backends.export.guards import Guards, Sizes, evaluate

_SCALES = (2 / 3, 4 / 3, 1)
"""The lengths that are tried, as multiples of the example's. The last gives one next to it."""


class SizeTrials:
    """Runs a draft without guards at other sizes than the example's, and corrects `guards` by the results."""

    def __init__(self, guards: Guards, comparison: Comparison) -> None:
        self.guards, self.comparison = guards, comparison
        self.start = guards.sizes_of(comparison.reference.shapes)
        self.matched: dict[tuple[int, ...], bool] = {}

    def settle_doubts(self) -> None:
        """Drop each doubtful guard past which the file is seen to match the model, and keep the others."""
        smallest = self.start
        for doubt in sorted(self.guards.doubtful, key=lambda doubt: len(doubt.free_symbols)):
            beyond = self._beyond(doubt, self.start) or self._beyond(doubt, smallest)
            if beyond and all(self._matches_past(doubt, sizes) for sizes in beyond):
                smallest = {s: min(n, *(sizes[s] for sizes in beyond)) for s, n in smallest.items()}
            else:
                self.guards = replace(self.guards, conditions=[*self.guards.conditions, doubt])
        self.guards = replace(self.guards, doubtful=[])

    def check_both_sides(self) -> None:
        """Compare at sizes around the example's, and fix each axis for which the model takes no other.

        The axes move together, or one at a time if the model rejects that. A model that rejects all those
        sizes may still take half or double.
        """
        unmoved = dict(self.start)

        def move(targets: Sizes) -> bool:
            sizes = self._matching(self._nearest(targets), lambda option: option != self.start)
            for symbol in [symbol for symbol in unmoved if sizes and sizes[symbol] != self.start[symbol]]:
                del unmoved[symbol]
            return sizes is not None

        for turn, scale in enumerate(_SCALES):
            targets = {
                symbol: _target(length, scale, odd=(turn + position) % 2 == 1)
                for position, (symbol, length) in enumerate(self.start.items())
            }
            if not move(targets):
                for symbol, target in targets.items():
                    move({symbol: target})
        for symbol, length in list(unmoved.items()):
            move({symbol: length // 2})
            move({symbol: length * 2})
        self.guards = self.guards.fixing(unmoved)

    def _matching(self, sizes: Sizes, is_wanted: Callable[[Sizes], bool]) -> Sizes | None:
        """Return these sizes if the file matches there, or None if the model rejects them. A mismatch raises.

        Lengths that are equal in the example may have to stay equal, so that is tried next.
        """
        moved = {self.start[symbol]: n for symbol, n in reversed(sizes.items()) if n != self.start[symbol]}
        together = {symbol: moved.get(length, length) for symbol, length in self.start.items()}
        for option in (sizes, together):
            if is_wanted(option) and self.guards.hold(option):
                key = tuple(option.values())
                if key not in self.matched:
                    self.matched[key] = self.comparison.check_fresh(self.guards.shapes_at(option))
                if self.matched[key]:
                    return option
        return None

    def _matches_past(self, doubt: sympy.Basic, sizes: Sizes) -> bool:
        try:
            return self._matching(sizes, lambda option: not evaluate(doubt, option)) is not None
        except MismatchError:
            return False

    def _beyond(self, doubt: sympy.Basic, start: Sizes) -> list[Sizes]:
        """Find sizes that break this guard but no sure one: along each symbol the nearest, and one beyond."""

        def breaking(symbol: sympy.Symbol, target: int) -> Sizes | None:
            options = self.guards.near(start, symbol, target)
            return next((new for new in options if not evaluate(doubt, new) and self.guards.hold(new)), None)

        found = []
        for symbol, length in start.items():
            if symbol in doubt.free_symbols and (nearest := breaking(symbol, length)):
                edge = nearest[symbol]
                found += [nearest, breaking(symbol, edge * 3 // 2 + 1 if edge > length else edge * 2 // 3)]
        return [sizes for sizes in found if sizes]

    def _nearest(self, targets: Sizes) -> Sizes:
        """Return the admitted sizes that are nearest to the targets, and not the example's if possible."""
        sizes = self.start
        for symbol, target in targets.items():
            options = (
                new for new in self.guards.near(sizes, symbol, target) if new[symbol] != self.start[symbol]
            )
            sizes = next(filter(self.guards.hold, options), sizes)
        return sizes


def _target(length: int, scale: float, *, odd: bool) -> int:
    target = round(length * scale)
    return target + 1 if target % 2 != odd or target == length else target
