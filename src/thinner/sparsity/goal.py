"""Reading what the caller asks for (how sparse, in which pattern) and applying it to a model's layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from numbers import Real
from typing import Any, Self, TypeAlias

from thinner.core.errors import BudgetError, ThinnerError, suggest
from thinner.graph.layers import Layer, find_layers
from thinner.pruning import Evidence
from thinner.sparsity.distribution import Distribution, by_damage, by_rank, erdos_renyi
from thinner.sparsity.scores import SCORES, Score
from thinner.transforms.zeros.pattern import Pattern, read_pattern
from thinner.transforms.zeros.solver import Solver
from thinner.transforms.zeros.weights import Counts, Scores, count_at, size_of

SparsitySpec: TypeAlias = float | Mapping[str, float] | None
"""One share for all the layers together, or a share for each name or pattern of names."""


@dataclass(frozen=True)
class Request:
    """A sparsity and a pattern that agree with each other."""

    sparsity: float | Mapping[str, float]
    pattern: Pattern

    @classmethod
    def read(cls, sparsity: SparsitySpec, pattern: str | None) -> Self:
        """Read the arguments, and check all that can be checked without a model."""
        found = read_pattern(pattern)
        only = found.sparsity
        sparsity = only if sparsity is None else sparsity
        shares = list(sparsity.values()) if isinstance(sparsity, Mapping) else [sparsity]
        if sparsity is None or not shares or not all(map(_is_share, shares)):
            raise BudgetError(
                "sparsity is the share of the weights to make zero, at least 0 and below 1, such as 0.9; "
                f"got {sparsity!r}."
            )
        if only and any(abs(share - only) > 0.005 for share in shares):  # type: ignore[operator]
            raise BudgetError(f"pattern='{found}' makes {only:.3g} of the weights zero. Leave sparsity out.")
        return cls(dict(sparsity) if isinstance(sparsity, Mapping) else float(sparsity), found)


@dataclass(frozen=True)
class Goal:
    """A request applied to a model: the layers to make sparse, and how many weights they keep."""

    evidence: Evidence
    layers: list[Layer]
    pattern: Pattern
    total: int
    """The number of weights that stay."""
    stated: Counts | None = None
    """The number that each layer keeps, if the request leaves no choice."""

    @classmethod
    def of(cls, request: Request, evidence: Evidence) -> Self:
        """Apply a request to `evidence.model`, or refuse one that the model cannot meet."""
        layers, sparsity, pattern = find_layers(evidence.graph), request.sparsity, request.pattern
        if not layers:
            raise ThinnerError(
                "The model has no linear layer or dense convolution to make sparse. One that is ignored, "
                "grouped, or tied to an embedding does not count."
            )
        if isinstance(sparsity, Mapping):
            shares = _by_name(sparsity, layers)
            layers = list(shares)
        else:
            shares = dict.fromkeys(layers, sparsity)
        _check_tiles(pattern, layers)
        if isinstance(sparsity, Mapping) or pattern.sparsity:
            stated = {
                layer: count_at(size_of(layer), pattern.sparsity or share, pattern.unit)
                for layer, share in shares.items()
            }
            return cls(evidence, layers, pattern, sum(stated.values()), stated)
        size, least = sum(map(size_of, layers)), len(layers) * pattern.unit
        total = count_at(size, sparsity, pattern.unit)
        if total < least:
            raise BudgetError(
                f"sparsity={sparsity:g} would empty a layer. The most is {1 - least / size:.6g}."
            )
        return cls(evidence, layers, pattern, total)

    @cached_property
    def size(self) -> int:
        """The number of weights in all the layers."""
        return sum(map(size_of, self.layers))

    @property
    def sparsity(self) -> float:
        """The share of zeros in all the layers together."""
        return 1 - self.total / self.size

    @cached_property
    def solver(self) -> Solver:
        """The solver that prunes these layers for the least damage."""
        return Solver(self.evidence, self.layers, self.pattern)

    def scores(self, score: Score) -> Scores:
        """Score the model's weights as they are now."""
        return SCORES[score](self.evidence, self.layers)

    def counts(self, distribution: Distribution, scores: Scores, done: float = 1.0) -> Counts:
        """Count what each layer keeps when the share `done` of the zeros is made. "global" reads scores."""
        unit = self.pattern.unit
        if distribution == "global" and not self.stated:
            return by_rank(scores, _on_the_way(self.size, self.total, done, unit), self.pattern)
        final = self.stated or self._final(distribution)
        return {layer: _on_the_way(size_of(layer), final[layer], done, unit) for layer in self.layers}

    def _final(self, distribution: Distribution) -> Counts:
        if distribution == "uniform":
            return self.solver.counts(dict.fromkeys(self.layers, self.sparsity))
        if distribution == "erk":
            return erdos_renyi(self.layers, self.total, self.pattern.unit)
        return self._least_damage

    @cached_property
    def _least_damage(self) -> Counts:
        return by_damage(self.solver, self.total)


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 1


def _on_the_way(size: int, final: int, done: float, unit: int) -> int:
    return final + round((size - final) * (1 - done) / unit) * unit


def _by_name(sparsities: Mapping[str, float], layers: list[Layer]) -> dict[Layer, float]:
    """Give each layer that a name matches its share. If several names match, the last holds."""
    shares: dict[Layer, float] = {}
    for name, share in sparsities.items():
        if not (matches := [layer for layer in layers if fnmatchcase(layer.name, str(name))]):
            names = [layer.name for layer in layers]
            raise ThinnerError(f"No layer that can be sparse matches {name!r}.{suggest(str(name), names)}")
        shares |= dict.fromkeys(matches, float(share))
    return {layer: shares[layer] for layer in layers if layer in shares}


def _check_tiles(pattern: Pattern, layers: list[Layer]) -> None:
    if odd := [layer for layer in layers if not pattern.divides(len(layer.outputs), len(layer.inputs))]:
        first, names = odd[0], [layer.name for layer in odd]
        more = f", nor {len(odd) - 1} more" if len(odd) > 1 else ""
        raise ThinnerError(
            f"pattern='{pattern}' does not divide {first.name!r}, which has {len(first.outputs)} outputs and "
            f"{len(first.inputs)} inputs{more}. Choose another pattern, or name in ignore= what is to stay "
            f"dense: {', '.join(names)}."
        )
