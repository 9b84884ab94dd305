"""A prior over convolution kernels, learnt from trained networks."""

from collections.abc import Iterable
from contextlib import ExitStack
from copy import deepcopy
from math import log, pi, prod
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal

from thinner.core.batches import Batch, as_example
from thinner.core.digests import digest_weights
from thinner.core.errors import ThinnerError, check_count
from thinner.core.state import clone, seeded, unwrap
from thinner.core.weights import check_weights
from thinner.graph import Graph
from thinner.graph.layers import find_layers
from thinner.registry import register
from thinner.stochastic.variables import Decoder, Encoder, GaussianWeights, reparam, vae_loss
from thinner.training import Hook, Run, Terms

_BATCH, _RATE = 256, 3e-3
_DEAD = 0.05
"""A kernel whose RMS is under this share of its layer's has learnt nothing, and is left out."""
_NARROWEST = 0.02


def kl_bound(mean: Tensor, std: Tensor, encode: Encoder, decode: Decoder) -> Tensor:
    """Sample, for each row, an upper bound on the KL from N(mean, std^2) to the decoder's prior.

    It is -H(q) + KL(r(z; w), N(0, I)) - ln p(w; z), for w drawn from q and z from the encoder r.
    """
    entropy = (std.log() + log(2 * pi) / 2 + 0.5).sum(1)
    return vae_loss(reparam(mean, std), encode, decode) - entropy


@register("dwp", "stochastic", paper="The Deep Weight Prior (Atanov et al., 2019)")
class KernelPrior(nn.Module):
    """A variational autoencoder of trained convolutions' kernels, which initialises or regularises others.

    `KernelPrior.fit(trained)` learns one, `initialise(model)` draws a model's kernels from it, and the hook
    `WeightPrior` trains Gaussian weights under it. The paper has a convolutional autoencoder for each layer.
    Here one small perceptron serves all layers, whose kernels are in units of their layer's RMS.

    >>> KernelPrior.fit(nn.Conv2d(4, 4, 3), steps=2).sample(5).shape
    torch.Size([5, 3, 3])
    """

    def __init__(self, size: int = 3, latent: int = 4, width: int = 64) -> None:
        super().__init__()
        self.shape, self.latent = (size, size), latent
        self.encoder, self.decoder = (
            nn.Sequential(
                nn.Linear(a, width), nn.ELU(), nn.Linear(width, width), nn.ELU(), nn.Linear(width, 2 * b)
            )
            for a, b in ((size**2, latent), (latent, size**2))
        )

    @classmethod
    def fit(
        cls, trained: nn.Module | Iterable[nn.Module], *, size: int = 3, steps: int = 1000, seed: int = 0
    ) -> Self:
        """Learn from the size x size kernels of one model or several, which are left as they were."""
        check_count("size", size, 2)
        check_count("steps", steps, 1)
        with seeded(seed), torch.inference_mode(False), torch.enable_grad():
            prior, parts = cls(size), []
            for model in map(unwrap, [trained] if isinstance(trained, nn.Module) else trained):
                check_weights(model)
                parts += [_unit_kernels(w) for w in prior.weights_of(model).values() if w.any()]
            kernels = torch.cat([torch.empty(0, size**2), *parts])
            kernels = kernels[kernels.square().mean(1) > _DEAD**2]
            if not len(kernels):
                raise ThinnerError("There is no kernel to learn from. Pass a trained convolutional network.")
            optimizer = torch.optim.Adam(prior.parameters(), _RATE)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
            for _ in range(steps):
                batch = kernels[torch.randint(len(kernels), (_BATCH,))]
                vae_loss(batch, prior.encode, prior.decode).mean().backward()
                nn.utils.clip_grad_norm_(prior.parameters(), 10)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        return prior

    def encode(self, kernels: Tensor) -> Normal:
        """Return the distribution r(z; w) of the codes of flattened kernels."""
        return _normal(self.encoder(kernels))

    def decode(self, codes: Tensor) -> Normal:
        """Return the distribution p(w; z) of the kernels for some codes."""
        return _normal(self.decoder(codes))

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """Draw kernels of shape (count, size, size), with an RMS of about 1."""
        codes = torch.randn(count, self.latent).to(next(self.parameters()))
        return self.decode(codes).sample().view(count, *self.shape)

    def weights_of(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Find the model's weights that hold kernels of the prior's size."""
        weights = {
            name: p for name, p in model.named_parameters() if p.ndim == 4 and p.shape[2:] == self.shape
        }
        if not weights:
            sizes = sorted({"{}x{}".format(*p.shape[2:]) for p in model.parameters() if p.ndim == 4})
            raise ThinnerError(
                f"The model has no {self.shape[0]}x{self.shape[1]} kernels. Its sizes are: "
                f"{', '.join(sizes) or 'none'}. Pass another model, or fit a prior with another size=."
            )
        return weights

    def initialise(self, model: nn.Module, *, seed: int = 0) -> nn.Module:
        """Return a copy of the model whose kernels are drawn from the prior. Each layer keeps its RMS."""
        model = clone(model)
        with seeded(seed):
            for weight in self.weights_of(model).values():
                drawn = self.sample(prod(weight.shape[:2])).view(weight.shape)
                weight.detach().copy_(drawn * (_rms(weight) / _rms(drawn)))
        return model


class WeightPrior(Hook):
    """A hook that trains a Gaussian for each kernel under a KernelPrior. The means remain as the weights.

    Args:
        prior: The prior. The loss gains an upper bound on the KL divergence from it.
        example: An input of the model, on which its dense convolutions are found.
        samples: The size of the training set, by which the KL is divided to give the variational bound.
    """

    def __init__(self, prior: KernelPrior, example: Any, *, samples: int) -> None:
        check_count("samples", samples, 1)
        self.prior, self.example, self.samples = deepcopy(prior).requires_grad_(False), example, samples

    def setup(self, run: Run) -> None:
        names, shared = self.prior.weights_of(run.model), clone(run.model, share_weights=True).eval()
        layers = find_layers(Graph(shared, as_example(shared, self.example)))
        layers = [layer for layer in layers if layer.weight in names]
        if not layers:
            raise ThinnerError("The kernels of the prior's size are all in grouped convolutions, or unused.")
        self.weights = GaussianWeights(run.model, layers)
        self.scales = [_rms(mean) or 1.0 for mean in self.weights.means.values()]
        self.prior.to(self.weights.log_variances[layers[0]])
        self.optimizer = self.weights.optimizer
        self._attached = ExitStack()
        self._attached.enter_context(self.weights.sampling(lambda: run.listening))

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        spreads = [(log_variance / 2).exp() for log_variance in self.weights.log_variances.values()]
        mean, std = self._scaled_kernels(self.weights.means.values()), self._scaled_kernels(spreads)
        with torch.autocast(std.device.type, enabled=False):
            bound = kl_bound(mean.to(std), std, self.prior.encode, self.prior.decode)
        return terms | {"kl": bound.sum() / self.samples}

    def state_dict(self) -> dict[str, Any]:
        log_variances = [tensor.detach() for tensor in self.weights.log_variances.values()]
        return {"scales": self.scales, "log_variances": log_variances}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scales = state["scales"]
        for ours, saved in zip(self.weights.log_variances.values(), state["log_variances"], strict=True):
            ours.detach().copy_(saved)

    def finish(self) -> None:
        self._attached.close()

    def __repr__(self) -> str:
        return f"WeightPrior({digest_weights(self.prior)[:12]}, samples={self.samples})"

    def _scaled_kernels(self, weights: Iterable[Tensor]) -> Tensor:
        pairs = zip(weights, self.scales, strict=True)
        return torch.cat([weight.flatten(2).flatten(0, 1) / scale for weight, scale in pairs])


def _normal(both: Tensor) -> Normal:
    mean, spread = both.chunk(2, -1)
    return Normal(mean, F.softplus(spread) + _NARROWEST, validate_args=False)


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().double().square().mean().sqrt())


def _unit_kernels(weight: Tensor) -> Tensor:
    return (weight.detach().cpu().float() / _rms(weight)).flatten(2).flatten(0, 1)
