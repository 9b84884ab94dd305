"""Dynamic sparse training: methods that are sparse from the first step, and move their weights about."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.core.weights import at_least_float32
from thinner.graph.layers import Layer
from thinner.registry import register
from thinner.sparsity.goal import Goal, apportion
from thinner.sparsity.masks import Masks
from thinner.sparsity.method import Curve, ScheduledMethod
from thinner.transforms.zeros.weights import Counts, Scores, outputs_first, size_of

_TOLERANCE = 0.1


class Rewiring(ScheduledMethod):
    """Each update drops some live weights and grows as many, which start at 0 with no optimizer state.

    One that is dropped and regrown at once keeps both. The first mask goes by `score`. Of an untrained model,
    the largest weights are a random choice.
    """

    fraction: float = Field(default=0.3, ge=0, lt=1)
    """The share of the live weights that an update moves, before the curve lowers it."""
    curve: Curve = "cosine"

    span: ClassVar[tuple[float, float]] = (0.0, 0.75)
    updates: ClassVar[int] = 12

    def begin(self, masks: Masks, goal: Goal) -> None:
        self.prune(masks, goal)
        masks.memory["updated"] = 0

    def after_update(self, masks: Masks, goal: Goal) -> None:
        masks.mask_weights()
        if left := self.due(masks):
            self.rewire(masks, goal, self.fraction * left)

    def rewire(self, masks: Masks, goal: Goal, fraction: float) -> None:
        """Drop about this fraction of the live weights, and grow as many."""
        scores, unit = self.scores(masks, goal), masks.pattern.unit
        wanted = self.dropped(masks, scores, fraction)
        left = {layer: max(n - round(wanted[layer] / unit) * unit, unit) for layer, n in masks.counts.items()}
        kept = {layer: masks.best(layer, scores[layer], n, masks.live(layer)) for layer, n in left.items()}
        counts = dict(masks.counts)
        claims = self.claims(masks, left)
        if claims and not goal.stated:
            room = {layer: size_of(layer) - n for layer, n in left.items()}
            grown = apportion(sum(counts.values()) - sum(left.values()), claims, room, unit)
            counts = {layer: left[layer] + grown[layer] for layer in left}
        for layer, count in counts.items():
            masks.set(layer, masks.grown(layer, kept[layer], self.growth_scores(masks, layer), count))

    def dropped(self, masks: Masks, scores: Scores, fraction: float) -> dict[Layer, float]:
        """Decide how many weights each layer drops."""
        return {layer: fraction * count for layer, count in masks.counts.items()}

    def claims(self, masks: Masks, left: Counts) -> dict[Layer, float] | None:
        """Decide in which proportions the layers regrow. With None, each regrows what it dropped."""
        return None

    def growth_scores(self, masks: Masks, layer: Layer) -> Tensor:
        """Score the dormant weights. The highest grow."""
        return torch.rand_like(at_least_float32(masks.weight(layer)))


@register(
    "set",
    "sparsity",
    paper="Scalable Training of Neural Networks with Adaptive Sparse Connectivity (Mocanu et al., 2018)",
    needs=("steps",),
)
class Evolutionary(Rewiring):
    """Drop a fraction of the positive and of the negative weights, those nearest zero, and regrow at random.

    The paper's fraction does not fall, which is curve="constant", and its new weights are small and random.
    """

    def scores(self, masks: Masks, goal: Goal) -> Scores:
        """Score each weight by its quantile among the live ones of its sign, once there is a mask."""
        scores = super().scores(masks, goal)
        if "updated" not in masks.memory:
            return scores
        for layer, found in scores.items():
            live, negative = masks.live(layer), masks.weight(layer) < 0
            for side in (live & negative, live & ~negative):
                places = found[side].argsort().argsort()
                found[side] = (places.to(found) + 0.5) / len(places)
        return scores


@register(
    "dsr",
    "sparsity",
    paper="Parameter Efficient Training by Dynamic Sparse Reparameterization (Mostafa and Wang, 2019)",
    needs=("steps",),
)
class Reparameterization(Rewiring):
    """Drop what is under one threshold, and regrow at random, each layer in proportion to what it has left.

    The threshold is halved if a tenth more went than `fraction` asks, and doubled if a tenth fewer did. It
    starts where it drops that fraction, not at the paper's 0.001, so that it suits any scale of weights.
    """

    fraction: float = Field(default=0.1, ge=0, lt=1)

    updates: ClassVar[int] = 24

    def dropped(self, masks: Masks, scores: Scores, fraction: float) -> dict[Layer, float]:
        pool, unit = masks.pattern.pool, masks.pattern.unit
        live = {layer: pool(found)[pool(masks.live(layer)).bool()] for layer, found in scores.items()}
        wanted = fraction * sum(map(len, live.values()))
        threshold = masks.memory.get("threshold") or float(
            torch.cat(list(live.values())).kthvalue(int(wanted) + 1).values
        )
        under = {layer: int((found < threshold).sum()) for layer, found in live.items()}
        miss = sum(under.values()) - wanted
        if abs(miss) > _TOLERANCE * wanted:
            threshold *= 0.5 if miss > 0 else 2
        masks.memory["threshold"] = threshold
        return {layer: count * unit for layer, count in under.items()}

    def claims(self, masks: Masks, left: Counts) -> dict[Layer, float]:
        return dict(left)


@register(
    "sparse-momentum",
    "sparsity",
    paper="Sparse Networks from Scratch (Dettmers and Zettlemoyer, 2019)",
    needs=("steps",),
)
class SparseMomentum(Rewiring):
    """Drop the smallest weights, and regrow where the smoothed gradient is largest.

    Layers share the regrowth by their mean momentum over live weights. The method keeps its own momentum of
    the dense gradient, so it works with any optimizer.
    """

    momentum: float = Field(default=0.9, ge=0, lt=1)

    def begin(self, masks: Masks, goal: Goal) -> None:
        super().begin(masks, goal)
        for layer, parameter in masks.parameters.items():
            masks.tensors[layer] = at_least_float32(torch.zeros_like(parameter))

    def before_update(self, masks: Masks, goal: Goal) -> None:
        for layer, mean in masks.tensors.items():
            outputs_first(layer, mean).lerp_(masks.gradient(layer), 1 - self.momentum)
            mean.nan_to_num_(0.0, 0.0, 0.0)
        masks.mask_gradients()

    def claims(self, masks: Masks, left: Counts) -> dict[Layer, float]:
        return {layer: float(self.growth_scores(masks, layer)[masks.live(layer)].mean()) for layer in left}

    def growth_scores(self, masks: Masks, layer: Layer) -> Tensor:
        return outputs_first(layer, masks.tensors[layer]).abs()


@register(
    "rigl",
    "sparsity",
    paper="Rigging the Lottery: Making All Tickets Winners (Evci et al., 2020)",
    needs=("steps",),
)
class RigL(Rewiring):
    """Drop the smallest weights, and regrow where the dense gradient is largest.

    An update of the masks takes the place of that step's update of the weights. A weight that is dropped and
    regrown at once keeps its value.
    """

    def before_update(self, masks: Masks, goal: Goal) -> None:
        if left := self.due(masks):
            self.rewire(masks, goal, self.fraction * left)
            masks.run.optimizer.zero_grad(set_to_none=True)
        masks.mask_gradients()

    def after_update(self, masks: Masks, goal: Goal) -> None:
        masks.mask_weights()

    def growth_scores(self, masks: Masks, layer: Layer) -> Tensor:
        return masks.gradient(layer).abs()


@register("deep-r", "sparsity", paper="Deep Rewiring (Bellec et al., 2018)", needs=("steps",))
class DeepRewiring(ScheduledMethod):
    """Each weight has a fixed sign. One that would cross zero goes dormant, and a random one wakes at 0.

    After each step, a live weight's size falls by rate x `decay` and takes noise of variance 2 x rate x
    `temperature`, where the rate is the optimizer's. Both are in units of the layer's first RMS, and a weight
    wakes in the layer where another went dormant. After `end`, such a weight only stops at zero.
    """

    decay: float = Field(default=1e-3, ge=0)
    temperature: float = Field(default=1e-6, ge=0)

    span: ClassVar[tuple[float, float]] = (0.0, 0.9)

    def check(self, goal: Goal) -> None:
        super().check(goal)
        if goal.pattern.unit > 1:
            raise ThinnerError("deep-r moves single weights, by their signs. For blocks, choose 'rigl'.")

    def begin(self, masks: Masks, goal: Goal) -> None:
        for layer, parameter in masks.parameters.items():
            chance = torch.randint_like(parameter, 2) * 2 - 1
            masks.tensors[layer] = parameter.detach().sign().where(parameter != 0, chance)
        masks.memory["scales"] = [
            float(at_least_float32(p).square().mean().sqrt()) for p in masks.parameters.values()
        ]
        self.prune(masks, goal)

    def after_update(self, masks: Masks, goal: Goal) -> None:
        masks.mask_weights()
        rates = {p: float(group["lr"]) for group in masks.run.optimizer.param_groups for p in group["params"]}
        schedule = self.schedule(masks.run.steps)
        moving = schedule.start <= masks.run.step <= schedule.end and masks.run.step % (self.every or 1) == 0
        for layer, scale in zip(masks.layers, masks.memory["scales"], strict=True):
            weight, live = masks.weight(layer), masks.live(layer)
            signs = outputs_first(layer, masks.tensors[layer])
            rate, at = rates.get(masks.parameters[layer], 0.0), live.nonzero(as_tuple=True)
            sizes = at_least_float32(weight[at] * signs[at])
            noise = torch.randn_like(sizes) * (2 * rate * self.temperature) ** 0.5
            sizes += scale * (noise - rate * self.decay)
            weight[at] = sizes.clamp(min=0).to(weight) * signs[at]
            if moving and (sizes < 0).any():
                live[at] = sizes >= 0
                chances = torch.rand_like(at_least_float32(weight))
                masks.set(layer, masks.grown(layer, live, chances, len(sizes)))
