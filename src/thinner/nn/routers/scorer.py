"""The small network with which a router scores features: a gate, a policy or an exit's head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.nn.routers.routed import Features

_GRID = 8
"""An image is pooled to at most this many positions a side."""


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
