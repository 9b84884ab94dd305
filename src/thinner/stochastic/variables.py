"""Gaussian and categorical variables that gradients pass through, and layers whose weights are Gaussians.

Noise comes from torch's global generator, which the training loop seeds. The categorical ones take
log-probabilities, up to a constant, along the last axis.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from thinner.calibration.taps import Taps
from thinner.core.weights import at_least_float32
from thinner.graph.layers import Layer
from thinner.registry import register

_VAE_PAPER = "Auto-Encoding Variational Bayes, Kingma 2014"
_HEIGHT, _SHIFT, _SLOPE = 0.63576, 1.8732, 1.48695

Encoder: TypeAlias = Callable[[Tensor], Normal]
Decoder: TypeAlias = Callable[[Tensor], Distribution]
_GUMBEL_PAPER = "Categorical Reparameterization with Gumbel-Softmax, Jang 2017"
_FIRST_SPREAD = 0.05
"""The first standard deviation, as a share of the layer's RMS."""
_RATE = 0.05


@register("reparam", "stochastic", paper=_VAE_PAPER)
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


@register("vae", "stochastic", paper=_VAE_PAPER)
def vae_loss(x: Tensor, encode: Encoder, decode: Decoder) -> Tensor:
    """Compute a variational autoencoder's loss for each row of x, whose mean is an upper bound on -ln p(x).

    It is -ln decode(z)(x) + KL(encode(x), N(0, I)), for one z drawn from encode(x).
    """
    code = encode(x)
    parts = -decode(reparam(code.loc, code.scale)).log_prob(x), gaussian_kl(code.loc, code.scale)
    return torch.add(*(part.reshape(len(x), -1).sum(1) for part in parts))


@register("gumbel-max", "stochastic", paper="Statistical Theory of Extreme Values, Gumbel 1954")
def gumbel_max(logits: Tensor) -> Tensor:
    """Draw a class with probability p: argmax(ln p + G), where G = -ln(-ln U) for uniform U."""
    uniform = torch.rand_like(logits, dtype=torch.float64)
    return (logits - (-uniform.log()).log()).argmax(-1)


@register("gumbel-softmax", "stochastic", paper=_GUMBEL_PAPER)
def gumbel_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Draw a soft sample, softmax((ln p + G) / temperature). Its argmax follows p at every temperature."""
    return F.gumbel_softmax(logits, temperature)


@register("st-gumbel", "stochastic", paper=_GUMBEL_PAPER)
def st_gumbel(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Draw a one-hot sample with the gradient of the soft one: onehot(argmax y) + y - detach(y)."""
    return F.gumbel_softmax(logits, temperature, hard=True)


class GaussianWeights:
    """A variance for each weight of some layers, with an optimizer for them. The model gains no parameter."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        self.model = model
        self.means = {layer: model.get_parameter(layer.weight) for layer in layers}
        self.log_variances = {layer: _first_log_variance(mean) for layer, mean in self.means.items()}
        self.optimizer = torch.optim.Adam(self.log_variances.values(), _RATE, eps=1e-14)

    @contextmanager
    def sampling(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Draw each layer's output as its weights would give it, in the passes for which `wanted()`.

        That is the local reparameterization: the output is Gaussian, with the variance x^2 . sigma^2.
        """
        tapping = ExitStack()

        # Closures, so that a deep copy of the model stays plain.
        def enter(module: nn.Module, args: Any) -> None:
            if module is self.model and wanted():
                tapping.enter_context(Taps(module, self.means, self._sample))

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if module is self.model:
                tapping.close()

        with (
            tapping,  # Ctrl-C passes by even the hooks that are always called
            self.model.register_forward_pre_hook(enter),
            self.model.register_forward_hook(leave, always_call=True, prepend=True),
        ):
            yield

    def _sample(self, layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        mean, variances = compute(), self.log_variances[layer].exp()
        variances = variances * (self.means[layer] != 0)  # a weight that is masked has no noise
        with torch.autocast(x.device.type, enabled=False):  # 16 bits cannot hold the squares
            spread = (_product(layer, x.to(variances.dtype).square(), variances) + 1e-12).sqrt()
        return reparam(mean, spread.to(mean.dtype))


def _first_log_variance(mean: Tensor) -> Tensor:
    mean = at_least_float32(mean.detach())
    variance = _FIRST_SPREAD**2 * mean.square().mean() + 1e-12
    return nn.Parameter(torch.zeros_like(mean) + variance.log())


def _product(layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
    kernel, stride, padding, dilation = layer.window
    if kernel:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(kernel) - 1]
        return convolve(x, weight, None, stride, padding, dilation).clamp(min=0)
    return x @ weight if layer.transposed else F.linear(x, weight)
