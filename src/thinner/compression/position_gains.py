"""Timing what fewer positions really save, before the allocator weighs them against fewer weights.

The latency table takes a layer's time to fall with its positions. On a small map a layer waits for its
weights instead, and a resize or a merge in mid-model can cost the runtime its fused kernels. So each kind of
option that the allocator would take is timed once, in a whole model.
"""

from collections.abc import Iterator

import numpy as np

from thinner.compression.parts import Kind
from thinner.compression.shrinker import Shrinker
from thinner.compression.speedup import SpeedupSearch
from thinner.transforms.config import CompressionConfig

_LEAST_GAIN = 0.25
"""A timing may be off, so an option keeps at least this share of the saving that the table gives it."""


def time_positions(shrinker: Shrinker, search: SpeedupSearch, share: float) -> None:
    """Correct the cost of the options on positions that are chosen for a share of the time."""
    while kinds := list(_untimed(shrinker, max(share, shrinker.floor))):
        shrinker.discount({kind: _gain(shrinker, search, kind, share) for kind in kinds})
        search.restart()


def _untimed(shrinker: Shrinker, share: float) -> Iterator[Kind]:
    parts = shrinker.parts
    ways = [way for way in sorted(parts.of_positions(parts.found)) if parts[way]]
    config = shrinker.choose(share) if ways and share < 1 else CompressionConfig()
    kinds = (parts.kind_of(way, part, option) for way in ways for part, option in config[way].items())
    return (kind for kind in kinds if kind not in parts.gains)


def _gain(shrinker: Shrinker, search: SpeedupSearch, kind: Kind, share: float) -> float:
    """Time the option of a kind that comes nearest to a share by itself."""
    parts, space = shrinker.parts, shrinker.space()
    alone = [
        CompressionConfig({kind.way: {kind.part: option}})
        for option in space.offered(kind.way)[kind.part].options[1:]
        if parts.kind_of(kind.way, kind.part, option) == kind
    ]
    config = min(alone, key=lambda config: abs(space.share(config) - share))
    kept = search.uncut / search.harness.speedup_of(parts.mock(parts.slice(lambda: config)))
    return float(np.clip((1 - kept) / max(1 - space.share(config), 1e-9), _LEAST_GAIN, 1))
