"""AMC: choosing each group's width by reinforcement learning."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from thinner.core.progress import track
from thinner.graph import Group
from thinner.pruning.units import outlets
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext
from thinner.strategies.ddpg import Agent
from thinner.strategies.offer import Offer, Sizes
from thinner.strategies.strategy import Strategy
from thinner.strategies.weights import magnitudes

_NOISE, _DECAY = 0.5, 0.95
_WORST = 1e4
"""The error that stands for NaN and infinity in a reward."""


@register(
    "amc",
    "strategy",
    paper="AMC: AutoML for Model Compression and Acceleration on Mobile Devices, He 2018",
    needs=("data",),
)
class AMC(Strategy):
    """A DDPG agent picks the share that each group keeps, clipped so that the budget can still be met.

    Each episode keeps the input channels of largest L1 weight, refits by least squares, and is rewarded
    with minus its error. The model is not trained. The error is a loss rather than a count of mistakes, and
    a common factor on the best episode's widths spends what it left of the budget.
    """

    episodes: int = Field(default=100, ge=1)
    """The first quarter only explore. The paper runs 400."""
    least: float = Field(default=0.2, gt=0, le=1)
    """The least share that a group keeps, unless the budget needs less."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        offer, exploring = context.offer, self.episodes // 4
        scores = magnitudes(context.graph, offer.whole, outlets, 1)
        floors = {group: offer.nearest(group, self.least * group.width) for group in offer.whole}
        floors = floors if offer.cost(floors) <= share else offer.least
        shapes = _shapes(offer)
        agent, errors = Agent(shapes.shape[1] + 3), dict[tuple[int, ...], float]()
        for index in track(range(self.episodes), "Searching"):
            noise = _NOISE * max(_DECAY ** max(0, index - exploring), 0.02)
            sizes, states, actions = episode(offer, shapes, floors, share, partial(agent.act, noise=noise))
            key = tuple(sizes.values())
            if key not in errors:
                errors[key] = context.error(context.build(Proposal(sizes, scores)).model)
            agent.remember(states, actions, -errors[key] if errors[key] < inf else -_WORST)
            if index >= exploring:
                agent.learn(len(states))
        best = dict(zip(offer.whole, min(errors, key=errors.__getitem__), strict=True))
        return Proposal(offer.scaled(best, share), scores)


class Episode(NamedTuple):
    """One walk through the groups. The actions are the shares that were really kept."""

    sizes: Sizes
    states: list[Tensor]
    actions: list[float]


def episode(
    offer: Offer, shapes: Tensor, floors: Sizes, share: float, act: Callable[[Tensor], float]
) -> Episode:
    """Ask for each group's share in turn, and clip it so that the later groups at their floors would fit."""
    walk = Episode({}, [], [])
    for group, shape in zip(offer.whole, shapes, strict=True):
        now, lowest = offer.cost(walk.sizes), offer.cost(floors | walk.sizes)
        last = walk.actions[-1] if walk.actions else 1.0
        walk.states.append(torch.cat([shape, torch.tensor([1 - now, now - lowest, last])]))
        asked = max(offer.nearest(group, act(walk.states[-1]) * group.width), floors[group])
        if offer.cost(floors | walk.sizes | {group: asked}) > share:
            asked = offer.widest(group, floors | walk.sizes, share) or floors[group]
        walk.sizes[group] = asked
        walk.actions.append(asked / group.width)
    return walk


def _shapes(offer: Offer) -> Tensor:
    """Describe each group by a row, with each column scaled to [0, 1]."""

    def describe(index: int, group: Group) -> list[float]:
        read = [sink.value.shape for _, sink in group.sinks]
        tensors = offer.space.parts.graph.tensors
        fan = sum(torch.Size(map(len, tensors[m.tensor])).numel() for m in group.members) / group.width
        positions = max(torch.Size(shape).numel() for shape in read) / (group.width * group.step)
        return [index, group.width, len(read), fan, positions, 1 - offer.cost({group: offer.least[group]})]

    rows = torch.tensor([describe(*pair) for pair in enumerate(offer.whole)])
    rows -= rows.amin(0)
    return rows / rows.amax(0).clamp(min=1e-12)
