"""Standard errors, intervals and ranks of figures that were taken on a sample."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Interval: TypeAlias = tuple[float, float]

Z = 1.96
"""The standard errors on each side of a 95% interval."""


def ratio_error(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """Return the standard error of sum(sums) / sum(counts), for independent samples of several parts."""
    if len(sums) < 2 or not counts.sum() or not np.isfinite(sums).all():
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    return float(np.sqrt(np.square(residuals).sum() * len(sums) / (len(sums) - 1)) / counts.sum())


def jackknife_error(replicates: ArrayLike) -> float:
    """Return a figure's standard error, from its values with each group of samples left out in turn."""
    values = np.asarray(replicates)
    return float(values.std() * np.sqrt(len(values) - 1))


def around(value: float, error: float | None, count: int) -> Interval | None:
    """Return the 95% interval by Student's t, for a standard error taken from `count` samples or groups."""
    from scipy.special import stdtrit

    if error is None or count < 2:
        return None
    reach = float(stdtrit(count - 1, 0.975)) * error
    return value - reach, value + reach


def wilson(share: float, error: float | None, samples: int) -> Interval:
    """Return the 95% interval of a share, which stays wide when it is 0 or 1 on few samples.

    A sample of many predictions counts as the number of single ones that would give the same `error`.
    """
    count = share * (1 - share) / error**2 if error and 1e-9 < share < 1 - 1e-9 else samples
    middle = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    reach = Z * np.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2) / (1 + Z**2 / count)
    return float(np.clip(middle - reach, 0, share)), float(np.clip(middle + reach, share, 1))


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Return Spearman's correlation, or 0 if either side is constant."""
    ranks = [_ranks(values) for values in (a, b)]
    return float(np.corrcoef(ranks)[0, 1]) if len(a) > 1 and all(np.ptp(r) for r in ranks) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank values, giving equal ones their mean rank. Importing scipy.stats for this would take a second."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[index]
