"""Once for All: training one supernet by progressive shrinking, and searching it for a subnet."""

import random
from collections.abc import Callable, Sequence
from math import ceil
from typing import Annotated

import numpy as np
import torch.nn.functional as F
from pydantic import Field

from thinner.compression.shrinker import Shrinker
from thinner.core.progress import track
from thinner.elastic.context import ElasticContext, ElasticStrategy
from thinner.elastic.samplers import SubnetSampler
from thinner.elastic.supernet import Choices, Supernet, find_resolutions, find_stages
from thinner.evolution import SimpleGA
from thinner.evolution.base import Array
from thinner.nn.switch import Subnet, Switch, nearest
from thinner.pruning.units import outlets
from thinner.registry import register
from thinner.strategies import Proposal
from thinner.strategies.context import magnitudes
from thinner.strategies.offer import Sizes, largest
from thinner.transforms.config import CompressionConfig
from thinner.transforms.kernel_size import Conv, KernelSizes, find_convs

_LEAST_KERNEL = 3
_PHASE = 0.15
"""The share of the run over which each dimension opens, before the next one does."""
_WORST = 1e4


@register(
    "ofa",
    "strategy",
    paper="Once for All: Train One Network and Specialize it for Efficient Deployment, Cai 2020",
    needs=("data", "steps"),
)
class OnceForAll(ElasticStrategy, SubnetSampler):
    """Shrink progressively, first kernels, then depth, then width; and evolve a subnet on a predictor.

    A smaller kernel is the centre of the next larger one times a learned matrix. A stage keeps its first
    blocks, at least half. Channels are sorted once, by the L1 norm of the weights that read them. Subnets
    learn from the whole model at random resolutions. The predictor of the error is a ridge regression, and
    the budget's own cost model takes the place of the paper's table of latencies. `compress` keeps the
    resolution, and shrinks kernels only under a budget of MACs or parameters.
    """

    ways = ("channels", "blocks")
    other_ways = ("blocks", "kernels")
    uses_labels = True

    sampled: int = Field(default=2, ge=1)
    """The subnets in a step."""
    resolutions: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (0.875, 0.75)
    """For `make_elastic`. Those that the model does not take are left out."""
    least: float = Field(default=0.25, gt=0, lt=1)
    """For `compress`: the least share that a group keeps, unless the budget needs less."""
    measured: int = Field(default=100, ge=4)
    """The subnets to which the predictor is fitted."""
    generations: int = Field(default=20, ge=0)

    def supernet(self, shrinker: Shrinker, choices: Choices, listed: Sequence[float]) -> Supernet:
        graph = shrinker.graph
        return Supernet.of(
            graph,
            choices,
            magnitudes(graph, choices, outlets, 1),
            listed=listed,
            stages=find_stages(graph, shrinker.parts["blocks"]),
            convs=find_convs(graph, _LEAST_KERNEL),
            resolutions=find_resolutions(graph, self.resolutions),
        )

    def subnets(self, switch: Switch, progress: float) -> list[Subnet]:
        # The share of each dimension's options that is open. One that the model lacks takes no phase.
        layout, kernels = switch.layout, progress / _PHASE
        depth = kernels - 1 if layout.kernels else kernels
        width = depth - 1 if switch.stages else depth

        def pick(options: Sequence[int], share: float) -> int:
            return random.choice(options[: 1 + ceil(max(share, 0) * (len(options) - 1))])

        return [
            Subnet(
                tuple(pick(sizes, width) for sizes in layout.groups.values()),
                tuple(pick(range(len(stage) + 1), depth) for stage in switch.stages),
                tuple(pick(sizes, kernels) for sizes in layout.kernels.values()),
                random.choice([1.0, *layout.resolutions]),
            )
            for _ in range(self.sampled)
        ]

    def search(self, context: ElasticContext, share: float) -> Proposal:
        choices, graph = context.choices(self.least, share), context.graph
        scores, convs = magnitudes(graph, choices, outlets, 1), context.convs(_LEAST_KERNEL)
        net = Supernet.of(graph, choices, scores, stages=context.stages, convs=convs)
        context.share_weights(net, self)
        genome = Genome(context, net, convs, share)

        def error(subnet: Subnet) -> float:
            with net.switch.at(subnet):
                return min(context.error(net.model), _WORST)

        best = self._evolve(genome, error, context.shrinker.seed)
        weights = net.weights()
        for conv, size in zip(convs, best.kernels, strict=True):
            key = f"{conv.name}.weight"
            small = net.switch.shrunk(conv.name, weights[key], size).detach()
            weights[key] = F.pad(small, [(conv.sizes[0] - size) // 2] * 2 * conv.dimensions)
        scores |= net.scores
        return context.proposal(genome.fixed(best), genome.widths(best), scores, weights, share)

    def _evolve(self, genome: "Genome", error: Callable[[Subnet], float], seed: int) -> Subnet:
        """Return the best of the measured subnets, and of those that evolve on their predictor."""
        from sklearn.linear_model import RidgeCV  # which is slow to import

        points = np.random.default_rng(seed).random((self.measured, genome.length))
        subnets = list(map(genome.decode, points))
        errors = {subnet: error(subnet) for subnet in track(dict.fromkeys(subnets), "Measuring subnets")}
        logs = np.log([errors[subnet] + 1e-12 for subnet in subnets])
        predictor = RidgeCV(np.logspace(-3, 1, 9)).fit(list(map(genome.features, subnets)), logs)
        search = SimpleGA(points[logs.argmin()], 0.15, bounds=(0, 1), seed=seed, population=32)
        for _ in range(self.generations):
            children = search.ask()
            search.tell(children, -predictor.predict([genome.features(genome.decode(x)) for x in children]))
        errors |= {subnet: error(subnet) for subnet in map(genome.decode, search.elites)}
        return min(errors, key=errors.__getitem__)


class Genome:
    """A gene from 0 to 1 for each group, stage and kernel. The widths shift together to fit the budget."""

    def __init__(self, context: ElasticContext, net: Supernet, convs: Sequence[Conv], share: float) -> None:
        self.context, self.groups, self.convs, self.share = context, list(net.orders), convs, share
        self.sizes = list(net.switch.layout.groups.values())
        self.options = [*(range(len(stage) + 1) for stage in context.stages), *(conv.sizes for conv in convs)]
        self.length = len(self.groups) + len(self.options)

    def decode(self, genes: Array) -> Subnet:
        """Return the widest subnet within the budget that the genes describe."""
        shares, rest = np.split(genes, [len(self.groups)])
        picks = [o[min(int(x * len(o)), len(o) - 1)] for o, x in zip(self.options, rest, strict=True)]
        stages = len(self.context.stages)

        def shifted(by: float) -> Subnet:
            pairs = zip(self.sizes, shares + by, strict=True)
            widths = tuple(nearest(sizes, sizes[-1] + x * (sizes[0] - sizes[-1])) for sizes, x in pairs)
            return Subnet(widths, tuple(picks[:stages]), tuple(picks[stages:]))

        offer = self.context.offer.with_fixed(self.fixed(shifted(0)))
        return shifted(largest(lambda by: offer.cost(self.widths(shifted(by))) <= self.share, -1, 1, 1 / 64))

    def widths(self, subnet: Subnet) -> Sizes:
        """Return a subnet's width for every group on offer."""
        return self.context.offer.whole | dict(zip(self.groups, subnet.widths, strict=True))

    def fixed(self, subnet: Subnet) -> CompressionConfig:
        """Return a subnet's skipped blocks and smaller kernels."""
        kernels = zip(self.convs, subnet.kernels, strict=True)
        smaller = {conv: KernelSizes((size,)) for conv, size in kernels if size < conv.sizes[0]}
        return self.context.skipping(subnet.skips, smaller)

    def features(self, subnet: Subnet) -> Array:
        """Return the share that each group loses, its square, and each other gene as a one-hot code."""
        drops = self.fixed(subnet).drops
        widths = zip(self.groups, subnet.widths, strict=True)
        lost = [0 if drops(group.name) else 1 - width / group.width for group, width in widths]
        picks = zip(self.options, (*subnet.skips, *subnet.kernels), strict=True)
        one_hot = [option == pick for options, pick in picks for option in options]
        return np.array([*lost, *np.square(lost), *one_hot])
