"""Skipping residual blocks: by a gate before each, or by one policy for all."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.state import evaluating
from thinner.dynamic.builder import RouterBuilder
from thinner.dynamic.method import SOFT_WEIGHT, AdaptiveMethod, GateHook, RouterTraining, blend
from thinner.nn.routers.base import PendingCall
from thinner.nn.routers.exits import scores_in
from thinner.nn.routers.gates import BlockGates, BlockPolicy
from thinner.registry import register
from thinner.training import Terms, TrainingSummary

_BUDGET_WEIGHT = 20.0
_MOST_CHANCE = 0.8


@register(
    "aig",
    "dynamic",
    paper="Convolutional Networks with Adaptive Inference Graphs, Veit 2018",
    needs=("data", "steps"),
)
class InferenceGraph(AdaptiveMethod):
    """Before each residual block, a small gate decides from its input whether it runs.

    The block gives relu(x + z f(x)), with z = st-gumbel(MLP(mean x)) and about 85% of the gates open at
    first. The loss gains `evenness` times the mean over blocks of (batch mean z - target)^2. Beyond the
    paper, a stiff term of the same form holds the blocks' summed MACs to the target, a gate starts the more
    open the more its block is missed, and the noise fades during training and is gone afterwards.
    """

    width: int = Field(default=16, ge=1)
    """The hidden units of a gate."""
    evenness: float = Field(default=0.1, ge=0)
    """How strongly every block is drawn to the same rate. The paper has 2."""

    def attach(self, builder: RouterBuilder) -> None:
        routed_modules, odds = builder.gated_blocks(), builder.first_odds()
        gates = builder.route(BlockGates, routed_modules, width=self.width).gates
        builder.standardize({routed.module: gate for routed, gate in zip(routed_modules, gates, strict=True)})
        for gate, start in zip(gates, odds.tolist(), strict=True):
            nn.init.constant_(gate.scores.bias, start)

    def train(self, training: RouterTraining) -> TrainingSummary:
        fresh = training.router.parameters()
        return training.distill(InferenceGraphHook(self, training), fresh=fresh, boldly=True)


class InferenceGraphHook(GateHook):
    """Samples the gates, and adds the losses that keep their rates near the target."""

    def relaxed(self, index: int, call: PendingCall) -> Any:
        odds = self.router.gates[index](call.x.detach(), self.router.mask)
        self.seen[index] = self.draw(F.pad(odds, (1, 0)))[:, 1]
        return blend(call, self.seen[index])

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        excess = torch.stack(list(self.seen.values())).mean(1) - self.rate()
        costs = excess.new_tensor([self.training.costs[index] for index in self.seen])
        return terms | {
            "rates": self.method.evenness * excess.square().mean(),
            "budget": _BUDGET_WEIGHT * ((excess * costs).sum() / costs.sum()).square(),
        }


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
        return training.distill(PolicyHook(self, training), fresh=training.router.parameters(), boldly=True)


def bounded(logits: Tensor) -> Tensor:
    """Return the chance of keeping each block, bounded so that neither choice is ruled out."""
    p = logits.sigmoid()
    return _MOST_CHANCE * p + (1 - _MOST_CHANCE) * (1 - p)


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
        with evaluating(self.training.trainer.original) as original:
            want = scores_in(batch.run(original)).argmax(1)
            sampled = scores_in(batch.run(self.run.model)).argmax(1)
        self.sampling = False
        earned = reward(self.kept, sampled == want, self.method.penalty)
        baseline = reward(greedy, scores_in(output).argmax(1) == want, self.method.penalty)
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
