"""Measuring the damage of one merge, to any count of tokens after any attention.

A gradient would miss most of it: the errors of an early merge cancel to first order, and yet they blur every
later layer. So a few merges are tried. Their damage falls about geometrically with depth, and grows as a
power of the logarithm of the count, which gives all the others.
"""

from collections.abc import Callable, Sequence

import numpy as np

from thinner.core.progress import track

_PLACES = (0.0, 0.2, 0.4, 0.7, 1.0)
"""How far along the stack the merges are tried. The last attention, which may cost nothing, is tried too."""
_SHARES = (0.7, 0.25)
"""The shares of the tokens to which they merge."""
_POWERS = (1.0, 3.0)
"""The least and the most power that is believed of so few samples."""


def estimate_merges(measure: Callable[[list[int]], float], sites: int, counts: Sequence[int]) -> np.ndarray:
    """Return the damage of merging once, as (site, count). The first of the `counts` is of all the tokens.

    `measure` gives the damage of a model that keeps so many tokens at each site.

    >>> estimate_merges(lambda kept: 0.5 ** kept.count(100), 3, [100, 70, 25]).round(2)[:, 1]
    array([1.  , 0.5 , 0.25])
    """
    depths = np.log(counts[0] / np.array(counts))
    mild, harsh = (1 + int(abs(depths[1:] + np.log(share)).argmin()) for share in _SHARES)
    tried = sorted({*(round(place * max(sites - 2, 0)) for place in _PLACES), sites - 1})
    found = np.array(
        [
            [measure([counts[0]] * site + [counts[level]] * (sites - site)) for level in (mild, harsh)]
            for site in track(tried, "Comparing tokens")
        ]
    )
    logs = np.log(found + 1e-7 * found.max() + 1e-30)
    at_mild, at_harsh = (np.interp(np.arange(sites), tried, column) for column in logs.T)
    powers = np.clip((at_harsh - at_mild) / (np.log(depths[harsh] / depths[mild]) or 1), *_POWERS)
    return np.exp(at_mild)[:, None] * (depths / depths[mild]) ** powers[:, None]
