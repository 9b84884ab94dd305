"""AMC: choosing each group's width by reinforcement learning."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.progress import track
from thinner.graph import Group
from thinner.pruning.units import outlets
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext, magnitudes
from thinner.strategies.offer import Offer, Sizes
from thinner.strategies.strategy import Strategy

_NOISE, _DECAY = 0.5, 0.95
_WORST = 1e4
"""The error that stands for NaN and infinity in a reward."""
_HIDDEN, _BATCH, _TAU = 300, 64, 0.01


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
    """The episodes to run. The first quarter only explore. The paper runs 400."""
    least: float = Field(default=0.2, gt=0, le=1)
    """The least share that a group keeps, unless the budget needs less."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        offer, exploring = context.offer, self.episodes // 4
        scores = magnitudes(context.graph, offer.whole, outlets, 1)
        floors, shapes = offer.floors(self.least, share), _shapes(offer)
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


class Agent:
    """An actor that maps a state to an action in [0, 1], and its critic. Rewards are not discounted."""

    def __init__(self, features: int) -> None:
        self.actor, self.critic = _network(features).append(nn.Sigmoid()), _network(features + 1)
        self.nets = nn.ModuleList([self.actor, self.critic])
        self.targets = deepcopy(self.nets).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-4)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 1e-3)
        self.memory: list[tuple[Tensor, ...]] = []
        self.rewards: list[float] = []

    @torch.no_grad()
    def act(self, state: Tensor, noise: float) -> float:
        """Return the actor's action, with truncated normal noise."""
        return float(nn.init.trunc_normal_(torch.empty(1), float(self.actor(state)), noise, 0, 1))

    def remember(self, states: Sequence[Tensor], actions: Sequence[float], reward: float) -> None:
        """Store each step's state, action, next state, whether it is the last, and reward, for replay."""
        seen, last = torch.stack([*states]), torch.arange(len(states))[:, None] == len(states) - 1
        taken = torch.tensor(actions).to(seen)[:, None]
        self.memory.append((seen, taken, seen.roll(-1, 0), last, last * reward))
        self.rewards.append(reward)

    @torch.enable_grad()
    def learn(self, updates: int) -> None:
        """Fit the critic to replayed steps, with rewards standardised, and the actor to the critic."""
        replay = [torch.cat(column) for column in zip(*self.memory, strict=True)]
        target_actor, target_critic = self.targets
        spread, baseline = torch.std_mean(torch.tensor(self.rewards), correction=0)
        for rows in torch.randint(len(replay[0]), (updates, _BATCH)):
            state, action, after, last, reward = (column[rows] for column in replay)
            ahead = target_critic(torch.cat([after, target_actor(after)], 1))
            worth = torch.where(last, (reward - baseline) / (spread + 1e-12), ahead)
            _descend(self.critic_optimizer, F.mse_loss(self.critic(torch.cat([state, action], 1)), worth))
            _descend(self.actor_optimizer, -self.critic(torch.cat([state, self.actor(state)], 1)).mean())
            for target, source in zip(self.targets.parameters(), self.nets.parameters(), strict=True):
                target.lerp_(source.detach(), _TAU)


def _network(inputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(_HIDDEN, 1))


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
