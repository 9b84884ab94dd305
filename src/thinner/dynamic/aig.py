"""A gate before each residual block."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from thinner.core.batches import Batch
from thinner.dynamic.method import BOLD, GateHook, Method, RouterTraining, blend
from thinner.dynamic.site import Site
from thinner.nn.routers import BlockGates, router_of
from thinner.nn.routers.station import Pending
from thinner.registry import register
from thinner.training import Terms, TrainingSummary

_STIFFNESS = 20.0


@register(
    "aig",
    "dynamic",
    paper="Convolutional Networks with Adaptive Inference Graphs, Veit 2018",
    needs=("data", "steps"),
)
class InferenceGraph(Method):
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

    def attach(self, site: Site) -> None:
        stations, odds = site.gated_blocks(), site.first_odds()
        gates = site.route(BlockGates, stations, width=self.width).gates
        site.standardize({station.module: gate for station, gate in zip(stations, gates, strict=True)})
        for gate, start in zip(gates, odds.tolist(), strict=True):
            nn.init.constant_(gate.scores.bias, start)

    def train(self, course: RouterTraining) -> TrainingSummary:
        fresh = list(router_of(course.model).parameters())
        return course.teach(InferenceGraphHook(self, course), fresh=fresh, rates=BOLD)


class InferenceGraphHook(GateHook):
    """Draws the gates, and keeps their rates near the target."""

    def relaxed(self, index: int, call: Pending) -> Any:
        odds = self.router.gates[index](call.x.detach(), self.router.mask)
        self.seen[index] = self.draw(F.pad(odds, (1, 0)))[:, 1]
        return blend(call, self.seen[index])

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        excess = torch.stack(list(self.seen.values())).mean(1) - self.rate()
        costs = excess.new_tensor([self.course.costs[index] for index in self.seen])
        return terms | {
            "rates": self.method.evenness * excess.square().mean(),
            "budget": _STIFFNESS * ((excess * costs).sum() / costs.sum()).square(),
        }
