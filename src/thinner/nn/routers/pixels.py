"""The router that chooses for each pixel whether a convolution runs there, and with which dilation."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from thinner.nn.routers.base import Router
from thinner.nn.routers.routed import PendingCall, RoutedModule
from thinner.nn.routers.scorer import zeroed

MOST_DILATION = 64


class PixelGates(Router):
    """A 1x1 gate picks a pixel's branch: the identity, the routed convolution, or one of more dilation."""

    def __init__(
        self, model: nn.Module, routed_modules: Sequence[RoutedModule], dilations: Sequence[int] = ()
    ) -> None:
        super().__init__(model, routed_modules)
        if len(dilations) > MOST_DILATION or not all(0 < factor <= MOST_DILATION for factor in dilations):
            raise ValueError(f"there are at most {MOST_DILATION} dilations, each from 1 to {MOST_DILATION}")
        convs: list[Any] = [model.get_submodule(routed.module) for routed in routed_modules]
        self.gates = nn.ModuleList(zeroed(nn.Conv2d(c.in_channels, 2 + len(dilations), 1)) for c in convs)
        self.dilated: Any = nn.ModuleList(nn.ModuleList(_dilated(c, f) for f in dilations) for c in convs)

    def choose(self, index: int, x: Tensor) -> Tensor:
        """Return the number of each pixel's branch."""
        logits = self.gates[index](x)
        best, which = logits[:, 1:].max(1)
        return (which + 1) * self.threshold(best - logits[:, 0])

    def run_module(self, index: int, call: PendingCall) -> Tensor:
        x = call.x
        branches = self.choose(index, x)
        if (branches == 1).all():
            return call()
        y = x.clone()
        for number, conv in enumerate((call.module, *self.dilated[index]), 1):
            where = (branches == number).nonzero(as_tuple=True)
            if len(where[0]):
                y.permute(0, 2, 3, 1)[where] = convolve_at(conv, x, where).to(y.dtype)
        return y


def convolve_at(conv: Any, x: Tensor, where: tuple[Tensor, ...]) -> Tensor:
    """Compute a size-keeping convolution at some (sample, row, column), as (pixels, channels)."""
    (high, wide), (down, across) = conv.padding, conv.dilation
    padded = F.pad(x, (wide, wide, high, high)).permute(0, 2, 3, 1)
    patches = padded.unfold(1, 2 * high + 1, 1).unfold(2, 2 * wide + 1, 1)[..., ::down, ::across]
    return F.linear(patches[where].flatten(1), conv.weight.flatten(1), conv.bias)


def _dilated(conv: Any, factor: int) -> nn.Conv2d:
    padding, dilation = ((factor * a, factor * b) for a, b in (conv.padding, conv.dilation))
    channels = conv.in_channels
    return nn.Conv2d(channels, channels, conv.kernel_size, 1, padding, dilation, bias=conv.bias is not None)
