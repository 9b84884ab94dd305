"""Adaptive inference graphs: a gate before each residual block decides whether it runs."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from thinner.core.batches import Batch
from thinner.dynamic.builder import RouterBuilder
from thinner.dynamic.method import HIGH_RATES, AdaptiveMethod, GateHook, RouterTraining, blend
from thinner.nn.routers.blocks import BlockGates
from thinner.nn.routers.routed import PendingCall
from thinner.registry import register
from thinner.training import Terms, TrainingSummary

_STIFFNESS = 20.0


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
        return training.distill(InferenceGraphHook(self, training), fresh=fresh, rates=HIGH_RATES)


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
            "budget": _STIFFNESS * ((excess * costs).sum() / costs.sum()).square(),
        }
