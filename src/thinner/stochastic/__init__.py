"""Random variables that gradients pass through, and priors over weights."""

from thinner.stochastic.gaussian import gaussian_kl, log_uniform_kl, reparam, vae_loss
from thinner.stochastic.gumbel import gumbel_max, gumbel_softmax, st_gumbel
from thinner.stochastic.kernel_prior import KernelPrior, WeightPrior

__all__ = [
    "KernelPrior",
    "WeightPrior",
    "gaussian_kl",
    "gumbel_max",
    "gumbel_softmax",
    "log_uniform_kl",
    "reparam",
    "st_gumbel",
    "vae_loss",
]
