"""Random variables that gradients pass through, and priors over weights."""

from thinner.stochastic.kernel_prior import KernelPrior as KernelPrior
from thinner.stochastic.kernel_prior import WeightPrior as WeightPrior
from thinner.stochastic.variables import gaussian_kl as gaussian_kl
from thinner.stochastic.variables import gumbel_max as gumbel_max
from thinner.stochastic.variables import gumbel_softmax as gumbel_softmax
from thinner.stochastic.variables import log_uniform_kl as log_uniform_kl
from thinner.stochastic.variables import reparam as reparam
from thinner.stochastic.variables import st_gumbel as st_gumbel
from thinner.stochastic.variables import vae_loss as vae_loss
