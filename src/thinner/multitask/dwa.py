"""Weighting tasks by how slowly their losses fall."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.multitask.backbone import Backbone
from thinner.multitask.mtan import PAPER
from thinner.multitask.sharing import NEEDS, HardSharing, TrainStage
from thinner.registry import register
from thinner.training import Hook, Run, Terms

_PERIODS = 10


def task_weights(earlier: Tensor, later: Tensor, temperature: float) -> Tensor:
    """Return K softmax(r / T), where r holds each of K losses as a share of its value a period earlier."""
    rates = (later / earlier).nan_to_num(nan=1.0, posinf=1.0, neginf=1.0)
    return len(rates) * (rates / temperature).softmax(0)


class DynamicWeightAverage(Hook):
    """A training hook that gives more weight to the terms of the loss that fall slowly.

    A higher `temperature` makes the weights more even. They change every `period` steps, by default a tenth
    of the run.
    """

    def __init__(self, temperature: float = 2.0, period: int | None = None) -> None:
        self.temperature, self.period = temperature, period

    def setup(self, run: Run) -> None:
        self.run = run
        self.weights: dict[str, float] = {}
        self.sums: dict[str, Tensor] = {}
        """For each term, the sum of its values in this period and their number."""
        self.means: dict[str, Tensor] = {}

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        for name, term in terms.items():
            value = term.detach().float()
            self.sums[name] = torch.stack([value, torch.ones_like(value)]) + self.sums.get(name, 0)
        return {name: self.weights.get(name, 1.0) * term for name, term in terms.items()}

    def after_step(self) -> None:
        if self.run.step % (self.period or max(1, self.run.steps // _PERIODS)):
            return
        distributed.all_reduce(self.sums.values())
        means = {name: (total / count).cpu() for name, (total, count) in self.sums.items()}
        if names := [name for name in means if name in self.means]:
            earlier, later = (torch.stack([part[name] for name in names]) for part in (self.means, means))
            self.weights = dict(
                zip(names, task_weights(earlier, later, self.temperature).tolist(), strict=True)
            )
        self.means, self.sums = means, {}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "sums": self.sums, "means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.run.model.parameters()).device
        vars(self).update(state, sums={name: value.to(device) for name, value in state["sums"].items()})

    def __repr__(self) -> str:
        return f"DynamicWeightAverage({self.temperature}, {self.period})"


@register("dwa", "multitask", paper=PAPER, needs=NEEDS)
class WeightedSharing(HardSharing):
    """Hard sharing with the losses weighted by K softmax(r / T), where r = L(t-1) / L(t-2) for each task.

    L is a period's mean, and the weights are 1 for two periods. The paper's period is an epoch; since runs
    are counted in steps, the default is a tenth of the run. For another method, pass DynamicWeightAverage
    among the hooks.
    """

    temperature: float = Field(default=2.0, gt=0)
    period: int | None = Field(default=None, ge=1)
    """The number of steps between two updates of the weights."""

    def train(self, nets: list[nn.Module], backbone: Backbone, stage: TrainStage) -> None:
        stage([DynamicWeightAverage(self.temperature, self.period)])
