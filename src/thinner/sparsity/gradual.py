"""Sparsity methods that start from a dense model, and prune it as it trains."""

from typing import ClassVar

from pydantic import Field

from thinner.registry import register
from thinner.sparsity.distribution import Distribution
from thinner.sparsity.goal import Goal
from thinner.sparsity.masks import Masks
from thinner.sparsity.method import ScheduledMethod
from thinner.sparsity.schedule import Curve

_SLOWER = 10


@register("gradual", "sparsity", paper="To Prune, or Not to Prune (Zhu and Gupta, 2017)", needs=("steps",))
class Gradual(ScheduledMethod):
    """Drop the smallest weights in many updates, quickly at first, and then train under the last mask.

    The sparsity at t, from 0 to 1 along the schedule, is final + (initial - final)(1 - t)^3. The paper gives
    every layer the same sparsity, which is distribution="uniform".
    """

    initial: float = Field(default=0.0, ge=0, lt=1)
    """The sparsity at the first update."""

    def begin(self, masks: Masks, goal: Goal) -> None:
        self.after_update(masks, goal)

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

    def begin(self, masks: Masks, goal: Goal) -> None:
        self.after_update(masks, goal)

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
