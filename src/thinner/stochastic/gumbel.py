"""Categorical variables. Each function takes log-probabilities, up to a constant, along the last axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.registry import register

_PAPER = "Categorical Reparameterization with Gumbel-Softmax, Jang 2017"


@register("gumbel-max", "stochastic", paper="Statistical Theory of Extreme Values, Gumbel 1954")
def gumbel_max(logits: Tensor) -> Tensor:
    """Draw a class with probability p: argmax(ln p + G), where G = -ln(-ln U) for uniform U."""
    uniform = torch.rand_like(logits, dtype=torch.float64)
    return (logits - (-uniform.log()).log()).argmax(-1)


@register("gumbel-softmax", "stochastic", paper=_PAPER)
def gumbel_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Draw a soft sample, softmax((ln p + G) / temperature). Its argmax follows p at every temperature."""
    return F.gumbel_softmax(logits, temperature)


@register("st-gumbel", "stochastic", paper=_PAPER)
def st_gumbel(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Draw a one-hot sample with the gradient of the soft one: onehot(argmax y) + y - detach(y)."""
    return F.gumbel_softmax(logits, temperature, hard=True)
