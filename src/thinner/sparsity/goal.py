"""How sparse the caller wants a model, how many weights that leaves each layer, and how they are scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from numbers import Real
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from thinner.calibration.statistics import gather
from thinner.compression.allocate import Array, Term, allocate
from thinner.core.errors import BudgetError, ThinnerError, suggest
from thinner.core.weights import at_least_float32
from thinner.graph.layers import Layer, find_layers
from thinner.pruning import Evidence
from thinner.pruning.evidence import backward
from thinner.transforms.zeros.pattern import Pattern, highest, read_pattern
from thinner.transforms.zeros.solver import Solver
from thinner.transforms.zeros.weights import Counts, Scores, count_at, outputs_first, size_of, weight_of

SparsitySpec: TypeAlias = float | Mapping[str, float] | None
"""One share for all the layers together, or a share for each name or pattern of names."""
Distribution: TypeAlias = Literal["uniform", "erk", "global", "damage"]
Score: TypeAlias = Literal["magnitude", "random", "snip", "obd", "obs"]

_DENSITIES = np.geomspace(1, 0.002, 200)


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


def apportion(total: int, claims: Mapping[Layer, float], room: Counts, unit: int) -> Counts:
    """Divide `total` in proportion to the claims, in whole units. What a layer cannot hold, others get."""
    limits = np.array([room[layer] // unit for layer in claims])
    weights = np.array(list(claims.values()), float)
    weights = np.maximum(weights, 1e-9 * weights.max() or 1)
    exact, full = np.zeros(len(limits)), np.zeros(len(limits), bool)
    while not full.all():
        rest = total // unit - limits[full].sum()
        exact = np.where(full, limits, weights * rest / weights[~full].sum())
        if (exact <= limits).all():
            break
        full |= exact > limits
    units = np.diff(np.floor(np.minimum(exact, limits).cumsum() + 1e-4), prepend=0)
    return {layer: int(n) * unit for layer, n in zip(claims, units, strict=True)}


def in_proportion(total: int, claims: Mapping[Layer, float], unit: int) -> Counts:
    """Give each layer one unit, and divide the rest in proportion to the claims."""
    room = {layer: size_of(layer) - unit for layer in claims}
    rest = apportion(total - unit * len(room), claims, room, unit)
    return {layer: count + unit for layer, count in rest.items()}


def erdos_renyi(layers: Sequence[Layer], total: int, unit: int) -> Counts:
    """Divide by the sum of each weight's sides, kernel included, so that small layers stay denser."""
    sides = {layer: len(layer.outputs) + len(layer.inputs) + sum(layer.window.kernel) for layer in layers}
    return in_proportion(total, sides, unit)


def by_rank(scores: Scores, total: int, pattern: Pattern) -> Counts:
    """Count each layer's part in the highest of all the scores."""
    rows = [pattern.pool(layer_scores).nan_to_num() for layer_scores in scores.values()]
    for row in rows:
        row[row.argmax()] = torch.inf
    kept = highest(torch.cat(rows), total // pattern.unit).split([len(row) for row in rows])
    return {layer: int(mask.sum()) * pattern.unit for layer, mask in zip(scores, kept, strict=True)}


def by_damage(solver: Solver, total: int) -> Counts:
    """Divide for the least predicted damage. A layer whose damage is unknown gets the mean density."""
    density = total / sum(map(size_of, solver.layers))
    claims = {layer: density * size_of(layer) for layer in solver.layers}
    if damage := solver.damage((1 - _DENSITIES).tolist()):
        terms = [Term(partial(_kept, layer), (), layer) for layer in damage]
        choice = allocate(damage, terms, sum(claims[layer] for layer in damage))
        claims |= {layer: float(_kept(layer, choice)) for layer in damage}
    return in_proportion(total, claims, solver.pattern.unit)


def _kept(layer: Layer, choice: Mapping[Any, Any]) -> Array:
    return _DENSITIES[choice[layer]] * size_of(layer)


def magnitude(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by |w|."""
    return {layer: at_least_float32(weight_of(layer, evidence.model)).abs() for layer in layers}


def random(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score at random."""
    return {layer: torch.rand_like(size) for layer, size in magnitude(evidence, layers).items()}


def snip(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by |w dL/dw|: the slope of the loss as the weight is scaled."""
    sizes = magnitude(evidence, layers)
    sums = {layer: torch.zeros_like(size) for layer, size in sizes.items()}

    def add(gradients: dict[str, Tensor]) -> None:
        for layer in layers:
            sums[layer] += outputs_first(layer, gradients[layer.weight])

    names = [layer.weight for layer in layers]
    backward(evidence.model, names, evidence.batches, lambda b: evidence.loss_on(b) * b.size, add)
    return {layer: sums[layer].abs() * sizes[layer] for layer in layers}


def obd(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by w^2 H_ii, where the Hessian H is the Kronecker product of the gradient and input moments."""
    return _curved(evidence, layers, Tensor.diagonal)


def obs(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by w^2 / inv(H)_ii: the damage if the other weights were to make up for it."""
    return _curved(evidence, layers, lambda matrix: 1 / torch.linalg.inv(matrix.double()).diagonal())


def _curved(evidence: Evidence, layers: Sequence[Layer], diagonal: Callable[[Tensor], Tensor]) -> Scores:
    """Weigh w^2 by a curvature. A layer that calibration cannot see is scaled to the others' scores."""
    moments = gather(evidence.model, layers, evidence.batches, evidence.outputs, seed=evidence.seed).moments
    scores = {layer: size.square() for layer, size in magnitude(evidence, layers).items()}
    for layer, found in moments.items():
        outputs = diagonal(found.gradients) if found.gradients.ndim == 2 else found.gradients
        curvature = outputs[:, None] * diagonal(found.inputs)
        scores[layer] *= curvature.view(scores[layer].shape)
    if not moments:
        return scores
    for layer in scores.keys() - moments.keys():
        typical = torch.stack([scores[seen].median() for seen in moments]).median()
        scores[layer] *= typical / scores[layer].median().clamp(min=1e-30)
    return scores


SCORES = {score.__name__: score for score in (magnitude, random, snip, obd, obs)}
