"""BlockDrop: one policy network picks the residual blocks that run for an input."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.state import evaluating
from thinner.dynamic.builder import RouterBuilder
from thinner.dynamic.method import HIGH_RATES, SOFT_WEIGHT, AdaptiveMethod, GateHook, RouterTraining, blend
from thinner.nn.routers.blocks import BlockPolicy
from thinner.nn.routers.exits import scores_in
from thinner.nn.routers.routed import PendingCall
from thinner.registry import register
from thinner.training import Terms, TrainingSummary

_BOUND = 0.8


@register(
    "blockdrop",
    "dynamic",
    paper="BlockDrop: Dynamic Inference Paths in Residual Networks, Wu 2018",
    needs=("data", "steps"),
)
class BlockDrop(AdaptiveMethod):
    """A policy looks at an input once and picks the residual blocks that run, learning by REINFORCE.

    Blocks are kept with probability 0.8 p + 0.2 (1 - p). The reward is 1 - (share kept)^2 for a right answer
    and -`penalty` for a wrong one, and the greedy choice is the baseline. In a curriculum the policy rules
    more and more of the last blocks of the frozen model; then both are tuned. Unlike the paper's, the policy
    reads the first block's input and starts by favouring the blocks that are missed most, and the model is
    tuned on the greedy choice within the budget.
    """

    width: int = Field(default=64, ge=1)
    """The hidden units of the policy."""
    penalty: float = Field(default=1.0, ge=0)
    curriculum: float = Field(default=0.25, ge=0, le=1)
    """The share of the steps in which only the policy learns."""

    def attach(self, builder: RouterBuilder) -> None:
        builder.classes()
        first, *others = builder.gated_blocks()
        routed_modules = [first._replace(reads=builder.features(first.module, image=True)), *others]
        odds = builder.first_odds()
        policy = builder.route(BlockPolicy, routed_modules, width=self.width).policy
        policy.scores.bias.detach().copy_(odds)
        builder.standardize({first.module: policy})

    def train(self, training: RouterTraining) -> TrainingSummary:
        return training.distill(
            PolicyHook(self, training), fresh=training.router.parameters(), rates=HIGH_RATES
        )


def bounded(logits: Tensor) -> Tensor:
    """Return the chance of keeping each block, bounded so that neither choice is ruled out."""
    p = logits.sigmoid()
    return _BOUND * p + (1 - _BOUND) * (1 - p)


def reward(kept: Tensor, right: Tensor, penalty: float) -> Tensor:
    """Return the reward for each row of choices."""
    return (1 - kept.mean(1).square()).where(right, -penalty)


def reinforce(chances: Tensor, kept: Tensor, advantage: Tensor) -> Tensor:
    """Return a loss whose gradient, in the mean over `kept`, is minus that of the expected reward."""
    return -(advantage * chances.where(kept.bool(), 1 - chances).log().sum(1)).mean()


class PolicyHook(GateHook):
    """Trains the policy. The training pass takes the greedy choice, and a second pass a sampled one."""

    sampling = False

    @property
    def active(self) -> bool:
        return self.sampling or self.run.listening

    @property
    def frozen(self) -> bool:
        """Whether the curriculum is still on."""
        return self.run.progress < self.method.curriculum

    def relaxed(self, index: int, call: PendingCall) -> Any:
        if index == 0 and not self.sampling:
            self.logits = self.router.policy(call.x.detach(), self.router.mask).float()
            self.kept = self._greedy(self.logits.detach())
        return blend(call, self.kept[:, index])

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        chances, fixed, greedy = bounded(self.logits), self._fixed(), self.kept
        self.kept = chances.detach().bernoulli()
        self.kept[:, :fixed] = 1
        self.sampling = True
        with evaluating(self.training.trainer.original):
            want, sampled = (
                scores_in(batch.run(model)) for model in (self.training.trainer.original, self.run.model)
            )
        self.sampling = False
        earned, baseline = (
            reward(kept, got.argmax(1) == want.argmax(1), self.method.penalty)
            for kept, got in ((self.kept, sampled), (greedy, scores_in(output)))
        )
        policy = SOFT_WEIGHT * reinforce(chances[:, fixed:], self.kept[:, fixed:], earned - baseline)
        return {"policy": policy} if self.frozen else terms | {"policy": policy}

    def _fixed(self) -> int:
        """Count the first blocks, which the policy does not control yet."""
        blocks = len(self.router.routed_modules)
        ruled = math.floor(blocks * self.run.progress / self.method.curriculum) + 1 if self.frozen else blocks
        return max(blocks - ruled, 0)

    def _greedy(self, logits: Tensor) -> Tensor:
        least = 0 if self.frozen else torch.quantile(logits, 1 - self.rate())
        kept = (logits >= least).float()
        kept[:, : self._fixed()] = 1
        return kept
