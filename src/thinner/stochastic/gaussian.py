"""Gaussian variables. Noise comes from torch's global generator, which the training loop seeds."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, Normal

from thinner.registry import register

_PAPER = "Auto-Encoding Variational Bayes, Kingma 2014"
_HEIGHT, _SHIFT, _SLOPE = 0.63576, 1.8732, 1.48695

Encoder: TypeAlias = Callable[[Tensor], Normal]
Decoder: TypeAlias = Callable[[Tensor], Distribution]


@register("reparam", "stochastic", paper=_PAPER)
def reparam(mean: Tensor, std: Tensor) -> Tensor:
    """Draw a Gaussian sample that gradients pass through: mean + std * noise, with the two broadcast."""
    return Normal(mean, std, validate_args=False).rsample()


def gaussian_kl(mean: Tensor, std: Tensor, prior_std: Tensor | float = 1.0) -> Tensor:
    """Compute KL(N(mean, std^2), N(0, prior_std^2)) for each element."""
    ratio = (std / prior_std).square()
    return ((mean / prior_std).square() + ratio - 1 - ratio.log()) / 2


def log_uniform_kl(log_alpha: Tensor) -> Tensor:
    """Approximate KL(N(mu, sigma^2), log-uniform prior) from ln(sigma^2 / mu^2), by Molchanov's fit."""
    return _HEIGHT * (-_SHIFT - _SLOPE * log_alpha).sigmoid() + F.softplus(-log_alpha) / 2


@register("vae", "stochastic", paper=_PAPER)
def vae_loss(x: Tensor, encode: Encoder, decode: Decoder) -> Tensor:
    """Compute a variational autoencoder's loss for each row of x, whose mean is an upper bound on -ln p(x).

    It is -ln decode(z)(x) + KL(encode(x), N(0, I)), for one z drawn from encode(x).
    """
    code = encode(x)
    parts = -decode(reparam(code.loc, code.scale)).log_prob(x), gaussian_kl(code.loc, code.scale)
    return torch.add(*(part.reshape(len(x), -1).sum(1) for part in parts))
