"""One policy that picks the residual blocks for an input."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.state import evaluating
from thinner.dynamic.method import BOLD, SOFT_WEIGHT, GateHook, Method, RouterTraining, blend
from thinner.dynamic.site import Site
from thinner.nn.routers import BlockPolicy, router_of
from thinner.nn.routers.exits import scores_in
from thinner.nn.routers.station import Pending
from thinner.registry import register
from thinner.training import Terms, TrainingSummary

_BOUND = 0.8


@register(
    "blockdrop",
    "dynamic",
    paper="BlockDrop: Dynamic Inference Paths in Residual Networks, Wu 2018",
    needs=("data", "steps"),
)
class BlockDrop(Method):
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
    """The share of the steps that it takes."""

    def attach(self, site: Site) -> None:
        site.classes()
        first, *others = site.gated_blocks()
        stations = [first._replace(reads=site.features(first.module, image=True)), *others]
        odds = site.first_odds()
        policy = site.route(BlockPolicy, stations, width=self.width).policy
        policy.scores.bias.detach().copy_(odds)
        site.standardize({first.module: policy})

    def train(self, course: RouterTraining) -> TrainingSummary:
        fresh = list(router_of(course.model).parameters())
        return course.teach(PolicyHook(self, course), fresh=fresh, rates=BOLD)


def bounded(logits: Tensor) -> Tensor:
    """The chance of keeping each block, which never rules out the other choice."""
    p = logits.sigmoid()
    return _BOUND * p + (1 - _BOUND) * (1 - p)


def reward(kept: Tensor, right: Tensor, penalty: float) -> Tensor:
    """For each row of choices."""
    return (1 - kept.mean(1).square()).where(right, -penalty)


def reinforce(chances: Tensor, kept: Tensor, advantage: Tensor) -> Tensor:
    """A loss whose gradient, in the mean over `kept`, is minus that of the expected reward."""
    return -(advantage * chances.where(kept.bool(), 1 - chances).log().sum(1)).mean()


class PolicyHook(GateHook):
    """The training pass takes the greedy choice. A second pass, without gradients, takes a sampled one."""

    sampling = False

    @property
    def active(self) -> bool:
        return self.sampling or self.run.listening

    @property
    def frozen(self) -> bool:
        """Whether the curriculum is still on."""
        return self.run.progress < self.method.curriculum

    def relaxed(self, index: int, call: Pending) -> Any:
        if index == 0 and not self.sampling:
            self.logits = self.router.policy(call.x.detach(), self.router.mask).float()
            self.kept = self._greedy(self.logits.detach())
        return blend(call, self.kept[:, index])

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        chances, fixed, greedy = bounded(self.logits), self._fixed(), self.kept
        self.kept = chances.detach().bernoulli()
        self.kept[:, :fixed] = 1
        self.sampling = True
        with evaluating(self.course.original):
            want, sampled = (scores_in(batch.run(model)) for model in (self.course.original, self.run.model))
        self.sampling = False
        earned, baseline = (
            reward(kept, got.argmax(1) == want.argmax(1), self.method.penalty)
            for kept, got in ((self.kept, sampled), (greedy, scores_in(output)))
        )
        policy = SOFT_WEIGHT * reinforce(chances[:, fixed:], self.kept[:, fixed:], earned - baseline)
        return {"policy": policy} if self.frozen else terms | {"policy": policy}

    def _fixed(self) -> int:
        """How many of the first blocks the policy does not rule yet."""
        blocks = len(self.router.stations)
        ruled = math.floor(blocks * self.run.progress / self.method.curriculum) + 1 if self.frozen else blocks
        return max(blocks - ruled, 0)

    def _greedy(self, logits: Tensor) -> Tensor:
        least = 0 if self.frozen else torch.quantile(logits, 1 - self.rate())
        kept = (logits >= least).float()
        kept[:, : self._fixed()] = 1
        return kept
