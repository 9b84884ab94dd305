"""Layers whose weights are Gaussians. The model's own parameters are the means."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.calibration.taps import Taps
from thinner.graph.layers import Layer
from thinner.stochastic.gaussian import reparam

_FIRST_SPREAD = 0.05
"""The first standard deviation, as a share of the layer's RMS."""
_RATE = 0.05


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
    mean = mean.detach().to(torch.promote_types(mean.dtype, torch.float32))
    variance = _FIRST_SPREAD**2 * mean.square().mean() + 1e-12
    return nn.Parameter(torch.zeros_like(mean) + variance.log())


def _product(layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
    kernel, stride, padding, dilation = layer.window
    if kernel:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(kernel) - 1]
        return convolve(x, weight, None, stride, padding, dilation).clamp(min=0)
    return x @ weight if layer.transposed else F.linear(x, weight)
