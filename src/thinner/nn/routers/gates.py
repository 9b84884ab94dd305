"""Routers whose gates skip or weigh blocks, channels or pixels, and the network that scores features."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.nn.routers.base import Features, PendingCall, RoutedModule, Router, count_of

_GRID = 8
"""An image is pooled to at most this many positions a side."""
_MOST_WEIGHTS = 2**24
"""The filters that are gathered for several rows at once hold at most about this many weights."""
MOST_DILATION = 64


class Scorer(nn.Module):
    """Pooling, one hidden layer, and scores that start at zero."""

    def __init__(self, features: Features | None, width: int, outputs: int) -> None:
        super().__init__()
        if features is None:
            raise ValueError("a routed module does not say what is read there")
        self.layout, channels = features
        self.hidden: nn.Conv2d | nn.Linear = (
            nn.Conv2d(channels, width, 3, stride=2, padding=1)
            if self.layout == "image"
            else nn.Linear(channels * (2 if self.layout == "tokens" else 1), width)
        )
        self.scores = zeroed(nn.Linear(width, outputs))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.score(self.pool(x, mask))

    def pool(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Pool the features to a fixed size. This has no weights, and padding does not change it."""
        if self.layout == "map":
            return x.mean(tuple(range(2, x.ndim))) if x.ndim > 2 else x
        if self.layout == "image":
            return F.adaptive_avg_pool2d(x, _GRID) if max(x.shape[2:]) > _GRID else x
        x = x.flatten(1, -2)
        if mask is None or mask.shape != x.shape[:2]:
            first, mean = x[:, 0], x.mean(1)
        else:
            real = (mask != 0).to(x.dtype)
            first = x[torch.arange(len(x), device=x.device), real.argmax(1)]
            mean = (x * (real / real.sum(1, keepdim=True).clamp(min=1))[..., None]).sum(1)
        return first if self.layout == "first" else torch.cat([first, mean], 1)

    def score(self, pooled: Tensor) -> Tensor:
        """Compute the scores from pooled features."""
        hidden = self.hidden(pooled).relu()
        return self.scores(hidden.mean((2, 3)) if hidden.ndim == 4 else hidden)

    @torch.no_grad()
    def standardize(self, pooled: Tensor) -> None:
        """Give each hidden unit a mean of 0 and a variance of about 1 on these features."""
        units = self.hidden(pooled).transpose(0, 1).flatten(1).float()
        spread, mean = torch.std_mean(units, 1, correction=0)
        spread += 0.01 * mean.abs().mean() + 1e-4
        weight, bias = self.hidden.weight, self.hidden.get_parameter("bias")
        weight.div_(spread.view(-1, *[1] * (weight.ndim - 1)))
        bias.sub_(mean).div_(spread)


def zeroed(layer: nn.Module) -> nn.Module:
    """Set a layer's parameters to zero, and return it."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class BlockGates(Router):
    """Before each block, a gate reads its input and gives the log-odds of running it."""

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule], width: int) -> None:
        super().__init__(model, routed_modules)
        self.gates = nn.ModuleList(Scorer(routed.reads, width, 1) for routed in routed_modules)

    def run_module(self, index: int, call: PendingCall) -> Any:
        return call.only(self.threshold(self.gates[index](call.x, self.mask)[:, 0]))


class BlockPolicy(Router):
    """One policy reads the first block's input and gives the log-odds of running each block."""

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule], width: int) -> None:
        super().__init__(model, routed_modules)
        self.policy = Scorer(routed_modules[0].reads, width, len(routed_modules))

    def run_module(self, index: int, call: PendingCall) -> Any:
        if not (state := self.state):
            return call()
        if index == 0:
            state.values.update(enumerate(self.threshold(self.policy(call.x, state.mask)).unbind(1)))
        return call.only(state.values[index])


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
