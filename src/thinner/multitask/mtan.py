"""Multi-task attention on one shared network, and its paper's weighting of the tasks' losses."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.core.forward import SignatureOf
from thinner.graph.features import Link
from thinner.multitask.backbone import Backbone, Head
from thinner.multitask.sharing import NEEDS, HardSharing, JointMethod, TrainStage
from thinner.multitask.wrappers import AddedPart, Rewired, conv_norm, handling, pool
from thinner.registry import register
from thinner.training import Hook, Run, Terms

_PAPER = "End-to-End Multi-Task Learning with Attention, Liu 2019"
_PERIODS = 10


class AttentionMask(AddedPart):
    """A mask from 1x1, BN, ReLU, 1x1, BN and a sigmoid. It starts uniform, to keep pretrained features."""

    def __init__(self, link: Link, inputs: int) -> None:
        super().__init__()
        self.first = conv_norm(link.dims, inputs, link.width)
        self.second = conv_norm(link.dims, link.width, link.width)
        nn.init.zeros_(self.second.get_parameter("1.weight"))

    def forward(self, maps: Tensor) -> Tensor:
        return self.second(self.first(maps).relu()).sigmoid()


class Bridge(AddedPart):
    """Carries features to the next stage by 3x3, BN and ReLU. Tokens are not mixed, as some are padding."""

    def __init__(self, before: Link, after: Link) -> None:
        super().__init__()
        kernel = 3 if before.size and (before.axis == 1 or before.dims > 1) else 1
        self.layers = conv_norm(before.dims, before.width, after.width, kernel)

    def forward(self, maps: Tensor) -> Tensor:
        return self.layers(maps).relu()


class Attending(Rewired):
    """A model that goes on, after its last stage, with the features that one task's masks chose."""

    def __init__(self, model: nn.Module, stages: list[tuple[Link, Link]], bridges: nn.ModuleList) -> None:
        super().__init__()
        self.model, self.stages, self.bridges = model, stages, bridges
        self.masks = nn.ModuleList(
            AttentionMask(last, 2 * last.width if index else last.width).placed(model)
            for index, (_, last) in enumerate(stages)
        )
        SignatureOf(self, model).install()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        firsts: list[Tensor] = []
        attended: list[Tensor] = []

        def attend(index: int, link: Link, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = proceed(*args, **kwargs)
            maps = link.maps(output)
            first, last = self.stages[index]
            if link == first:
                carried = [pool(self.bridges[index - 1](attended[-1]), maps.shape[2:])] if index else []
                firsts.append(torch.cat([maps, *carried], 1))
            if link == last:
                attended.append(maps * self.masks[index](firsts[-1]).to(maps.dtype))
            return link.output(attended[-1], output) if link == self.stages[-1][1] else output

        links = [(index, link) for index, stage in enumerate(self.stages) for link in stage]
        with handling({self.model.get_submodule(link.name): partial(attend, i, link) for i, link in links}):
            return self.model(*args, **kwargs)


@register("mtan", "multitask", paper=_PAPER, needs=NEEDS)
class MultiTaskAttention(JointMethod):
    """In each stage of one shared network, a task multiplies the stage's output by its own sigmoid mask.

    The mask reads the stage's first output and the task's features from the stage before, which come through
    a 3x3 convolution that all tasks share, and average pooling where the paper takes the maximum. The last
    stage's masked features go to the task's head. A stage is a run of blocks with one output shape.
    """

    stages: int = Field(default=4, ge=1)
    """How many of the last stages have masks."""

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        stages = [(stage[0], stage[-1]) for stage in backbone.stages("mtan")][-self.stages :]
        bridges = nn.ModuleList(Bridge(a, b).placed(backbone.model) for (_, a), (b, _) in pairwise(stages))
        nets = backbone.branches(heads.values(), stages[-1][1].stop, finest=True)
        return [Attending(net, stages, bridges) for net in nets]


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
            weights = task_weights(earlier, later, self.temperature)
            self.weights = dict(zip(names, weights.tolist(), strict=True))
        self.means, self.sums = means, {}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "sums": self.sums, "means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.run.model.parameters()).device
        vars(self).update(state, sums={name: value.to(device) for name, value in state["sums"].items()})

    def __repr__(self) -> str:
        return f"DynamicWeightAverage({self.temperature}, {self.period})"


@register("dwa", "multitask", paper=_PAPER, needs=NEEDS)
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
        stage(hooks=[DynamicWeightAverage(self.temperature, self.period)])
