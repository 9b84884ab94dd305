"""How many weights each layer keeps, of a total. Every layer keeps one unit at least."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from thinner.compression.allocate import Array, Term, allocate
from thinner.graph.layers import Layer
from thinner.transforms.zeros.pattern import Pattern, highest
from thinner.transforms.zeros.solver import Solver
from thinner.transforms.zeros.weights import Counts, Scores, size_of

Distribution: TypeAlias = Literal["uniform", "erk", "global", "damage"]

_DENSITIES = np.geomspace(1, 0.002, 200)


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
