"""Cross-layer equalization: rescaling the channels between factors, so that one range suits them all."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.state import evaluating, sandbox
from thinner.core.ties import Ties
from thinner.core.torch_private import AnyConv
from thinner.nn import Factorized

_SHARE = 0.6
"""How much of the evening out goes to the activations. The rest spares the next factor's weights."""


def equalize(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Balance each channel's activations against the next factor's weights, in place and exactly."""
    places = Ties(model).places

    def can_rescale(factor: nn.Module) -> bool:
        return isinstance(factor, nn.Linear | AnyConv) and len(places.get(factor.weight, ())) == 1

    rows: list[Any] = [module for module in model.modules() if isinstance(module, Factorized)]
    links = [link for row in rows for link in pairwise(row) if all(map(can_rescale, link))]
    if not links:
        return
    peaks: dict[nn.Module, Tensor] = {}

    def watch(factor: nn.Module, args: Any, output: Tensor) -> None:
        channels = output.movedim(-1 if isinstance(factor, nn.Linear) else 1, 0).flatten(1)
        peaks[factor] = peaks.get(factor, 0) + channels.float().pow(4).mean(1)

    with sandbox(model), evaluating(model), ExitStack() as hooks:
        for first, _ in links:
            hooks.enter_context(first.register_forward_hook(watch))
        for batch in batches:
            batch.run(model)
    for first, second in links:
        if first in peaks:
            _rescale(first.weight.detach(), second, peaks[first] ** 0.25)


def _rescale(first: Tensor, second: Any, peak: Tensor) -> None:
    reader = second.weight.detach()
    if getattr(second, "groups", 1) > 1:  # each channel's filter has a scale of its own
        scale = peak
    else:
        reader = reader.transpose(0, 1)
        scale = peak**_SHARE / reader.flatten(1).norm(dim=1) ** (1 - _SHARE)
    scale = torch.where(scale.isfinite() & (scale > 0), scale / scale.nanmedian(), 1).clamp(1e-4, 1e4)
    first.movedim(0, -1).div_(scale)
    reader.movedim(0, -1).mul_(scale)
