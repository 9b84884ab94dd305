"""AutoSlim: training a slimmable network once, and then narrowing it greedily."""

import random
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from pydantic import Field

from thinner.core.progress import track
from thinner.elastic.context import ElasticContext, ElasticStrategy
from thinner.elastic.samplers import USNet
from thinner.elastic.supernet import Choices
from thinner.nn.switch import Subnet, Switch, nearest
from thinner.registry import register
from thinner.strategies import Proposal
from thinner.strategies.context import least_damage_first
from thinner.strategies.offer import Sizes
from thinner.transforms.config import CompressionConfig


@register(
    "autoslim",
    "strategy",
    paper="AutoSlim: Towards One-Shot Architecture Search for Channel Numbers, Yu 2019",
    needs=("data", "steps"),
)
class AutoSlim(ElasticStrategy, USNet):
    """Train as `us-net` with a random width for each group, then slim greedily until the budget is met.

    Each round takes the trailing bin of channels from the group where that raises the error least. The error
    is a loss rather than a count of mistakes, and recovery takes the place of training afresh.
    """

    bins: int = Field(default=8, ge=2)
    """A round takes one of so many parts of a group."""
    least: float = Field(default=0.25, gt=0, lt=1)
    """The least share that a group keeps, unless the budget needs less."""

    def drawn(self, switch: Switch) -> Subnet:
        return switch.whole._replace(widths=tuple(map(random.choice, switch.layout.groups.values())))

    def search(self, context: ElasticContext, share: float) -> Proposal:
        choices = context.choices(self.least, share)
        net = self.supernet(context.shrinker, choices, ())
        context.share_weights(net, self)

        def error(sizes: Sizes) -> float:
            with net.switch.at(net.switch.whole._replace(widths=tuple(sizes[group] for group in net.orders))):
                return context.error(net.model)

        rounds = track(slimming(choices, self.bins, error), "Slimming")
        sizes = next(sizes for sizes in rounds if context.offer.cost(sizes) <= share)
        scores = {**least_damage_first(context.shrinker), **net.scores}
        return context.proposal(CompressionConfig(), sizes, scores, net.weights(), share)


def slimming(choices: Choices, bins: int, error: Callable[[Sizes], float]) -> Iterator[Sizes]:
    """Yield the widths after each round, from the whole down to the least."""
    narrower = {}
    for group, sizes in choices.items():
        edges = [nearest(sizes, size) for size in np.linspace(sizes[0], 0, bins + 1)]
        narrower[group] = dict(pairwise(dict.fromkeys(edges)))
    widths: Sizes = {group: sizes[0] for group, sizes in choices.items()}
    yield widths
    while options := [widths | {g: narrower[g][n]} for g, n in widths.items() if n in narrower[g]]:
        widths = min(options, key=error)
        yield widths
