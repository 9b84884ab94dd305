"""Timing models whose time depends on the input."""

import time
from collections.abc import Sequence

import numpy as np
from torch import nn

from thinner.backends.pytorch import Eager
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast, is_main
from thinner.core.state import clone
from thinner.core.timing import Times

_PASSES, _SECONDS = 3, 2.0
"""No further pass over the inputs starts after this many seconds."""


def time_each(runtime: Eager, models: Sequence[nn.Module], inputs: Sequence[Batch]) -> Times:
    """Time each model on each input, in turn. Returns the least of a few runs, of shape (models, inputs)."""
    passes: list[list[list[float]]] = []
    if is_main():
        twins = [clone(model, share_weights=True).eval() for model in models]
        turns = [[runtime.stopwatch(twin, batch) for twin in twins] for batch in inputs]
        for stopwatch in turns[0]:
            stopwatch()
        start = time.perf_counter()
        while not passes or (len(passes) < _PASSES and time.perf_counter() - start < _SECONDS):
            passes.append([[stopwatch() for stopwatch in turn] for turn in turns])
    return np.min(broadcast(passes), axis=0).T
