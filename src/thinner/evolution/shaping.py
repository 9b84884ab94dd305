"""Fitness shaping: turning fitness into weights that sum to zero and do not depend on its scale."""

import numpy as np

from thinner.evolution.base import Array


def standardised(fitness: Array) -> Array:
    """Subtract the mean fitness, and divide by the standard deviation."""
    centred = fitness / (abs(fitness).max() or 1)
    centred -= centred.mean()
    return centred / (centred.std() or 1)


def centred_ranks(fitness: Array) -> Array:
    """Spread the ranks evenly from -1/2 for the worst to 1/2 for the best."""
    return _by_rank(fitness, np.arange(len(fitness)) / (len(fitness) - 1)) - 0.5


def utilities(fitness: Array) -> Array:
    """Give the k-th best a_k / sum(a) - 1/n, where a_k = max(0, ln(n/2 + 1) - ln k)."""
    count = len(fitness)
    shares = np.maximum(0, np.log((count / 2 + 1) / np.arange(count, 0, -1)))
    return _by_rank(fitness, shares / shares.sum()) - 1 / count


def _by_rank(fitness: Array, weights: Array) -> Array:
    """Hand out `weights` from the worst to the best. Ties share theirs, so a plateau pulls nowhere."""
    ordered, sums = np.sort(fitness), np.append(0, weights.cumsum())
    first, last = ordered.searchsorted(fitness, "left"), ordered.searchsorted(fitness, "right")
    return (sums[last] - sums[first]) / (last - first)
