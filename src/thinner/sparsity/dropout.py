"""Sparsity from weights that learn how much noise they can bear."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from thinner.graph.layers import Layer
from thinner.registry import register
from thinner.sparsity.distribution import Distribution
from thinner.sparsity.goal import Goal
from thinner.sparsity.gradual import Gradual
from thinner.sparsity.masks import Masks
from thinner.stochastic import log_uniform_kl
from thinner.stochastic.weights import GaussianWeights
from thinner.training import Terms
from thinner.transforms.zeros.weights import Scores, at_least_float32, outputs_first


@register(
    "log-uniform",
    "sparsity",
    paper="Variational Dropout Sparsifies Deep Neural Networks (Molchanov et al., 2017)",
    needs=("steps",),
)
class VariationalDropout(Gradual):
    """Each weight is a Gaussian under a log-uniform prior, and those that are mostly noise are dropped.

    The loss gains the KL to the prior, which falls as alpha = sigma^2 / mu^2 grows. Pre-activations are
    sampled in training, and the means are used otherwise. To meet the sparsity asked for, the highest alphas
    are dropped on the schedule of `gradual`, and the steps after its end train the means alone. The paper
    drops all with ln alpha >= 3, once: sparsity=0, threshold=3, and `end` at the last step.
    """

    distribution: Distribution = "global"
    weight: float = Field(default=0.1, ge=0)
    """The factor on the mean KL. For the paper's bound, the number of weights over that of samples."""
    threshold: float | None = None
    """At the end, weights whose ln alpha is this or more are dropped too, whatever the sparsity."""

    span: ClassVar[tuple[float, float]] = (0.1, 0.7)

    def begin(self, masks: Masks, goal: Goal) -> None:
        run, end = masks.run, self.schedule(masks.run.steps).end
        noise = GaussianWeights(run.model, masks.layers)
        masks.tensors, masks.optimizer = dict(noise.log_variances), noise.optimizer
        masks.cleanup.enter_context(noise.sampling(lambda: run.listening and run.step < end))
        super().begin(masks, goal)

    def penalty(self, masks: Masks) -> Terms:
        if masks.run.step >= self.schedule(masks.run.steps).end:
            return {}
        parts = [log_uniform_kl(_log_alpha(masks, layer)).flatten() for layer in masks.layers]
        return {"kl": self.weight * torch.cat(parts).mean()}

    def scores(self, masks: Masks, goal: Goal) -> Scores:
        if self.score != "magnitude":
            return super().scores(masks, goal)
        return {layer: outputs_first(layer, _log_alpha(masks, layer)).neg().exp() for layer in masks.layers}

    def prune(self, masks: Masks, goal: Goal, done: float = 1.0) -> None:
        super().prune(masks, goal, done)
        if self.threshold is not None and masks.run.step >= self.schedule(masks.run.steps).end:
            unit = masks.pattern.unit
            clear = {layer: int((_log_alpha(masks, layer) < self.threshold).sum()) for layer in masks.layers}
            counts = {layer: min(max(n, unit), masks.counts[layer]) for layer, n in clear.items()}
            masks.select(self.scores(masks, goal), counts)


def _log_alpha(masks: Masks, layer: Layer) -> Tensor:
    return masks.tensors[layer] - (at_least_float32(masks.parameters[layer]).square() + 1e-16).log()
