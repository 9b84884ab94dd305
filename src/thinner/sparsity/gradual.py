"""Sparsity methods that prune a dense model as it trains, and the plain baselines that they have to beat."""

from bisect import bisect_left
from math import prod
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.errors import BudgetError, ThinnerError
from thinner.core.weights import at_least_float32
from thinner.graph import Cut
from thinner.graph.edits import cut_safely
from thinner.graph.layers import Layer
from thinner.pruning import score_groups
from thinner.registry import register
from thinner.sparsity.goal import Distribution, Goal
from thinner.sparsity.masks import Masks
from thinner.sparsity.method import Curve, ScheduledMethod, SparsityMethod
from thinner.stochastic import log_uniform_kl
from thinner.stochastic.variables import GaussianWeights
from thinner.training import Terms
from thinner.transforms.zeros.weights import Scores, outputs_first

_SLOWER = 10


@register("gradual", "sparsity", paper="To Prune, or Not to Prune (Zhu and Gupta, 2017)", needs=("steps",))
class Gradual(ScheduledMethod):
    """Drop the smallest weights in many updates, quickly at first, and then train under the last mask.

    The sparsity at t, from 0 to 1 along the schedule, is final + (initial - final)(1 - t)^3. The paper gives
    every layer the same sparsity, which is distribution="uniform".
    """

    initial: float = Field(default=0.0, ge=0, lt=1)
    """The sparsity at the first update."""

    def after_update(self, masks: Masks, goal: Goal) -> None:
        masks.mask_weights()
        if (left := self.due(masks)) is not None:
            self.prune(masks, goal, self.done(goal, left))

    def done(self, goal: Goal, left: float) -> float:
        """Return the share of the goal's zeros to have made when the share `left` of the schedule remains."""
        return 1 - left * (1 - self.initial / goal.sparsity) if goal.sparsity > self.initial else 1.0


@register("dpf", "sparsity", paper="Dynamic Model Pruning with Feedback (Lin et al., 2020)", needs=("steps",))
class Feedback(Gradual):
    """Take gradients at the sparse weights and apply them to dense ones, so that a dropped weight can return.

    The mask is made anew from the dense weights at each update, to the sparsity of `gradual`. The paper goes
    on updating it to the last step; here the steps after `end` train under the last mask.
    """

    distribution: Distribution = "global"

    span: ClassVar[tuple[float, float]] = (0.0, 0.75)

    def begin(self, masks: Masks, goal: Goal) -> None:
        masks.tensors = {layer: parameter.detach().clone() for layer, parameter in masks.parameters.items()}
        self.after_update(masks, goal)

    def before_update(self, masks: Masks, goal: Goal) -> None:
        """Swap the dense weights in, for the optimizer and its weight decay to work on."""
        if masks.run.step >= self.schedule(masks.run.steps).end:
            return masks.mask_gradients()
        for layer, parameter in masks.parameters.items():
            parameter.copy_(masks.tensors[layer])

    def after_update(self, masks: Masks, goal: Goal) -> None:
        for layer, parameter in masks.parameters.items():
            masks.tensors[layer].copy_(parameter)
        if (left := self.due(masks)) is not None:
            scores = self.scores(masks, goal)
            for layer, count in goal.counts(self.distribution, scores, self.done(goal, left)).items():
                masks.set(layer, masks.best(layer, scores[layer], count), fresh=False)
        masks.mask_weights()


@register(
    "dsd",
    "sparsity",
    paper="DSD: Dense-Sparse-Dense Training for Deep Neural Networks (Han et al., 2017)",
    needs=("steps",),
)
class DenseSparseDense(ScheduledMethod):
    """Train dense until `start`, under a mask until `end`, and then dense again at a tenth of the rate.

    The weights that return start from 0. The paper stops there, with a better dense model, as `ends_dense`
    does. By default a second sparse phase takes the last three quarters of the steps after `end`, so that the
    result has the sparsity asked for. The paper's distribution is "uniform", at sparsities of 0.25 to 0.5.
    """

    curve: Curve = "constant"
    """Any other curve prunes step by step through the first sparse phase."""
    ends_dense: bool = False

    span: ClassVar[tuple[float, float]] = (0.05, 0.35)

    def before_update(self, masks: Masks, goal: Goal) -> None:
        masks.mask_gradients()
        if masks.memory["phase"] == "dense again":
            masks.memory["rates"] = [group["lr"] for group in masks.run.optimizer.param_groups]
            for group in masks.run.optimizer.param_groups:
                group["lr"] = group["lr"] / _SLOWER

    def after_update(self, masks: Masks, goal: Goal) -> None:
        for group, rate in zip(masks.run.optimizer.param_groups, masks.memory.pop("rates", ()), strict=False):
            group["lr"] = rate
        masks.mask_weights()
        before, phase = masks.memory.get("phase"), self._phase(masks.run.step, masks.run.steps)
        masks.memory["phase"] = phase
        if phase == "sparse" and (left := self.due(masks)) is not None:
            self.prune(masks, goal, 1.0 if self.curve == "constant" else 1 - left)
        elif phase == "sparse again" and phase != before:
            self.prune(masks, goal)
        elif phase == "dense again" and phase != before:
            for layer in masks.layers:
                masks.set(layer, masks.live(layer).fill_(True))

    def _phase(self, step: int, steps: int) -> str:
        schedule = self.schedule(steps)
        if step < schedule.end:
            return "sparse" if step >= schedule.start else "dense"
        again = not self.ends_dense and step >= schedule.end + (steps - schedule.end) // 4
        return "sparse again" if again else "dense again"


@register(
    "sparse-baselines",
    "sparsity",
    paper="Parameter Efficient Training by Dynamic Sparse Reparameterization (Mostafa and Wang, 2019)",
    needs=("steps",),
)
class Baselines(Gradual):
    """Four plain ways to spend the same steps. All but the first end with the same number of weights.

    `kind` is "dense", the whole model; "thin", a dense model with narrower layers, as near to that number as
    whole channels allow; "static", one random mask; or "compressed", dense training and then rounds of
    pruning and retraining.
    """

    kind: Literal["dense", "thin", "static", "compressed"] = "static"

    span: ClassVar[tuple[float, float]] = (0.4, 0.8)
    updates: ClassVar[int] = 5

    def prepare(self, goal: Goal) -> tuple[nn.Module, SparsityMethod]:
        return (_thin(goal), Baselines(kind="dense")) if self.kind == "thin" else super().prepare(goal)

    def begin(self, masks: Masks, goal: Goal) -> None:
        if self.kind == "thin":
            raise ThinnerError("kind='thin' makes a new model, which a hook cannot. Use sparsify, or prune.")
        if self.kind == "static":
            scores = goal.scores("random")
            masks.select(scores, goal.counts(self.distribution, scores))
        self.after_update(masks, goal)

    def due(self, masks: Masks) -> float | None:
        return super().due(masks) if self.kind == "compressed" else None


def _thin(goal: Goal) -> nn.Module:
    """Remove the same share of every group's channels, those with the smallest weights."""
    graph = goal.evidence.graph
    scores = score_groups("l1-norm", goal.evidence, graph.free)
    orders = {group: found.argsort().numpy() for group, found in scores.items()}

    def weights(cut: Cut) -> int:
        return sum(prod(map(cut.length, graph.tensors[layer.weight])) for layer in goal.layers)

    def choose() -> Cut:
        # The units of all groups in one order, in which each group's are evenly spread.
        places = {group: np.arange(1, group.width) / group.width for group in graph.free}
        owners = np.repeat(np.arange(len(places)), [len(row) for row in places.values()])
        owners = owners[np.concatenate([[], *places.values()]).argsort(kind="stable")]

        def first(count: int) -> Cut:
            lost = np.bincount(owners[:count], minlength=len(places))
            return Cut(graph, {group: orders[group][:n] for group, n in zip(places, lost, strict=True)})

        count = bisect_left(range(len(owners)), True, key=lambda n: weights(first(n)) <= goal.total)
        cut = first(count)
        if weights(cut) > goal.total:
            raise BudgetError(
                f"The narrowest model has {weights(cut) / goal.size:.3f} of the weights. Lower the sparsity."
            )
        return cut

    return cut_safely(graph, choose)[0]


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
