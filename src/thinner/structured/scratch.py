"""Structured pruning methods that keep only the architecture, and train it from scratch."""

from collections.abc import Collection
from math import ceil, nan
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.compression.method import Recover
from thinner.compression.parts import PrunableParts
from thinner.core.batches import Batch
from thinner.core.state import drop_caches, seeded
from thinner.core.torch_private import initializer_of
from thinner.core.weights import named_tensors
from thinner.graph import Group
from thinner.registry import register
from thinner.strategies import StrategyContext
from thinner.structured.channels import CandidateUnits
from thinner.structured.method import NEEDS, PruningHook, Structured
from thinner.structured.scales import Factors
from thinner.training import Run, Terms, TrainingSummary
from thinner.training.stream import derive_seed

_USUAL_STD = 0.02


@torch.no_grad()
def reinitialise(model: nn.Module, keep: Collection[str] = ()) -> None:
    """Forget all that a model has learnt, in place, but for the tensors named in `keep`.

    Each module resets its own parameters and statistics. Of those that none resets, a matrix is drawn from
    N(0, 0.02^2), and a vector becomes ones if its mean was nearer to 1 than to 0, and zeros if not.
    """
    kept = [(tensor, tensor.clone()) for name, tensor in named_tensors(model).items() if name in keep]
    means = {p: float(p.float().mean()) for p in model.parameters() if p.is_floating_point()}
    for parameter in means:
        parameter.fill_(nan)
    for module in model.modules():
        if reset := initializer_of(module):
            reset()
    for parameter, mean in means.items():
        if not parameter.isnan().any():
            continue
        if parameter.squeeze().ndim > 1:
            parameter.normal_(0, _USUAL_STD)
        else:
            parameter.fill_(1.0 if mean > 0.5 else 0.0)
    for tensor, value in kept:
        tensor.copy_(value)
    drop_caches(model)


class _FromScratch(Structured):
    equal: Literal["steps", "cost"] = "steps"
    """With "cost", the remaining steps are divided by the share kept, so the run goes past `steps`."""

    refits: ClassVar[bool] = False

    def prepare(self, model: nn.Module, protected: Collection[str]) -> None:
        reinitialise(model, protected)

    def retrain(
        self,
        context: StrategyContext,
        recover: Recover,
        model: nn.Module,
        steps: int,
        checkpoint: Path | None,
    ) -> TrainingSummary | None:
        context.steps = round(steps / context.share) if self.equal == "cost" else steps
        with seeded(derive_seed(context.shrinker.seed, "afresh")):
            self.prepare(model, context.graph.protected)
        return context.train(
            model, context.steps, turn=1, fresh=True, checkpoint=checkpoint, channels_last=None
        )


@register("scratch", "structured", paper="Rethinking the Value of Network Pruning, Liu 2019", needs=NEEDS)
class Scratch(_FromScratch):
    """Narrow all groups by one factor, reinitialise the model, and train it for all the steps.

    That is Scratch-E; `equal="cost"` is Scratch-B, which trains twice as long at half of the MACs. Besides
    any labels, the original's outputs teach. It needs about as many steps as the original took.
    """

    def suits(self, parts: PrunableParts, group: Group) -> bool:
        return True

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Uniform(self, channels)

    def search(self, context: StrategyContext, hook: PruningHook, **options: Any) -> None:
        hook.model = context.graph.model


class _Uniform(PruningHook):
    def scores(self) -> Tensor:
        return torch.zeros(self.channels.count)


@register("prune-from-scratch", "structured", paper="Pruning from Scratch, Wang 2020", needs=NEEDS)
class PruneFromScratch(_FromScratch):
    """Learn gates in [0, 1] on frozen random weights, cut by one threshold, and train the result afresh.

    The loss on the gates has strength x (mean gate - share)^2 added, and they start at the share. The search
    takes an eighth of the steps. In your own loop, pass an untrained model. It needs about as many steps as
    the original took.
    """

    strength: float = Field(default=0.5, ge=0)
    learning_rate: float = Field(default=0.01, gt=0)

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _GateSearch(self, channels)

    def search(self, context: StrategyContext, hook: PruningHook, **options: Any) -> None:
        model = context.trainable_copy()
        reinitialise(model, context.graph.protected)
        context.train(model, ceil(context.steps / 4), [hook], fresh=True, **options)


class _GateSearch(PruningHook):
    saved = ("gates",)
    method: PruneFromScratch

    def setup(self, run: Run) -> None:
        super().setup(run)
        factors = Factors(self.channels, self.model)
        self.gates = factors.values
        self.gates.detach().fill_(self.channels.share)
        self.optimizer = torch.optim.Adam([self.gates], self.method.learning_rate)
        self.attached.enter_context(factors.attach(lambda at, _: self.gates[at][None], per_example=False))

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return terms | {"gates": self.method.strength * (self.gates.mean() - self.channels.share).square()}

    def after_backward(self) -> None:
        self.model.zero_grad()

    def after_step(self) -> None:
        self.gates.detach().clamp_(0, 1)

    def scores(self) -> Tensor:
        return self.gates.detach()
