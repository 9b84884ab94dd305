"""Routers that weigh or skip the channels of convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.nn.routers.base import Router, count_of
from thinner.nn.routers.routed import Features, PendingCall, RoutedModule
from thinner.nn.routers.scorer import Scorer, zeroed

_MOST_WEIGHTS = 2**24
"""The filters that are gathered for several rows at once hold at most about this many weights."""


class Excitation(Router):
    """Scales each routed module's output channels by a function of their means. It skips nothing."""

    branches, fixed_share = False, True

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule], reduction: int) -> None:
        super().__init__(model, routed_modules)
        widths: list[Any] = [model.get_submodule(routed.module).out_channels for routed in routed_modules]
        self.gates = nn.ModuleList(
            Scorer(Features("map", n), max(4, n // max(reduction, 1)), n) for n in widths
        )

    def run_module(self, index: int, call: PendingCall) -> Tensor:
        y = call()
        return y * self.gates[index](y).sigmoid()[..., None, None]


class Boosting(Router):
    """Computes only the channels of highest gain. A module with a `source` reads only that one's."""

    fixed_share = True

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule]) -> None:
        super().__init__(model, routed_modules)
        self.gates = nn.ModuleDict()
        for index, routed in enumerate(routed_modules):
            if routed.reads:
                conv: Any = model.get_submodule(routed.module)
                self.gates[str(index)] = zeroed(nn.Linear(conv.in_channels, conv.out_channels))

    def winners(self, index: int, x: Tensor, density: float) -> tuple[Tensor, Tensor]:
        """Return the highest share `density` of each row's gains, and their channels."""
        gains = self.gates[str(index)](x.abs().mean((2, 3))).relu()
        return gains.topk(count_of(gains.shape[1], density))

    def run_module(self, index: int, call: PendingCall) -> Tensor:
        conv, x, values = call.module, call.x, self.state.values if self.state else {}
        inputs = values.get(call.routed.source)
        if not call.routed.reads:
            return call() if inputs is None else convolve(conv, x, inputs, None)
        gains, values[index] = self.winners(index, x, self.threshold.density)
        y = convolve(conv, x, inputs, values[index]) * gains[..., None, None]
        whole = y.new_zeros(len(y), conv.out_channels, *y.shape[2:])
        whole[_rows(y), values[index]] = y
        return whole


def convolve(conv: Any, x: Tensor, inputs: Tensor | None, outputs: Tensor | None) -> Tensor:
    """Convolve each row from its own input channels to its own output channels. None means all of them."""
    inputs, outputs = (
        torch.arange(n, device=x.device).expand(len(x), -1) if chosen is None else chosen
        for chosen, n in ((inputs, conv.in_channels), (outputs, conv.out_channels))
    )
    step, parts = max(1, _MOST_WEIGHTS // conv.weight.numel()), []
    for rows, reads, writes in zip(x.split(step), inputs.split(step), outputs.split(step), strict=True):
        y = F.conv2d(
            rows[_rows(rows), reads].flatten(0, 1)[None],
            conv.weight[writes[:, :, None], reads[:, None, :]].flatten(0, 1),
            None if conv.bias is None else conv.bias[writes].flatten(),
            conv.stride,
            conv.padding,
            conv.dilation,
            groups=len(rows),
        )
        parts.append(y[0].unflatten(0, writes.shape))
    return torch.cat(parts)


def _rows(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)[:, None]
