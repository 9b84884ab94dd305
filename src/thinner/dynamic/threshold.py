"""The setting of an adaptive model: one number, from 0 to 1, for how much of its work it skips."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.outputs import outputs_on
from thinner.core.state import clone
from thinner.core.weights import device_of
from thinner.nn.routers import router_of
from thinner.nn.routers.base import FAR

_SCORES = 1024
"""At most this many scores are kept of one gate's answer to one batch."""


def with_setting(model: nn.Module, setting: float, scores: Sequence[float] = ()) -> nn.Module:
    """Return a copy that shares the weights, with its threshold at the `setting` quantile of the scores.

    For a router that skips a fixed share, the setting is the threshold itself.
    """
    twin = clone(model, share_weights=True)
    router = router_of(twin)
    if not router.fixed_share:
        setting = -FAR if setting <= 0 else FAR if setting >= 1 else float(np.quantile(scores, setting))
    router.threshold.value.fill_(setting)
    return twin


def score_inputs(model: nn.Module, batches: Sequence[Batch], count: int) -> tuple[list[float], list[Batch]]:
    """Return the scores that the router gives when nothing is skipped, and up to `count` typical rows.

    The rows are evenly spaced from the easiest to the hardest, so their mean cost is close to the whole's.
    """
    twin, scores, hardness = with_setting(model, 0), list[float](), list[float]()
    for batch in batches:
        seen = _scores(twin, batch)
        hardness += sum((found.mean(1) for found in seen), torch.zeros(batch.size)).tolist()
        for found in seen:
            scores += found.flatten()[torch.randperm(found.numel())[:_SCORES]].tolist()
    scores, hardness = broadcast((scores, hardness))
    rows = [(batch, row) for batch in batches for row in range(batch.size)]
    count = min(count, len(rows))
    chosen = np.argsort(hardness, kind="stable")[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
    return scores, [batch.rows([row]) for batch, row in (rows[at] for at in chosen)]


def _scores(model: nn.Module, batch: Batch) -> list[Tensor]:
    seen: list[Tensor] = []
    router = router_of(model)
    if not router.fixed_share:
        with router.threshold.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            outputs_on(model, [batch.to(device_of(model))])
    return [found.float().clamp(-FAR, FAR).reshape(batch.size, -1).cpu() for found in seen]


def find_setting(
    cost: Callable[[float], float],
    ends: tuple[float, float],
    band: tuple[float, float],
    start: float,
    trials: int,
    excess: float = np.inf,
) -> float:
    """Find a setting whose cost lies in `band`, by secants within a bracket. `ends` are the costs at 0 and 1.

    Failing that, return the nearest that was tried, where a cost above the band counts `excess` times.
    """
    (least, most), low, high = band, 0.0, 1.0
    if ends[0] <= most:
        return low
    tried, setting = {low: ends[0], high: ends[1]}, float(np.clip(start, 0.02, 0.98))
    for trial in range(trials):
        before = next(reversed(tried))
        tried[setting] = found = cost(setting)
        if least <= found <= most:
            return setting
        low, high = (setting, high) if found > most else (low, setting)
        before = before if trial else high if found > most else low
        slope = (found - tried[before]) / (setting - before)
        guess = setting + ((least + most) / 2 - found) / slope if slope < 0 else low
        setting = guess if low < guess < high else (low + high) / 2
    return min(tried, key=lambda at: (tried[at] - most) * excess if tried[at] > most else least - tried[at])
