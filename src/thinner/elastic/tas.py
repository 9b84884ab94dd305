"""Transformable architecture search: learning a distribution over widths and depths."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.torch_private import tree_map_only
from thinner.core.weights import device_of, named_tensors
from thinner.elastic.context import ElasticContext, ElasticStrategy, Gated, Gates, gate_optimizer
from thinner.nn import Bypass
from thinner.nn.switch import nearest
from thinner.registry import register
from thinner.stochastic.variables import gumbel_softmax
from thinner.strategies import Proposal
from thinner.strategies.context import least_damage_first
from thinner.strategies.offer import Sizes
from thinner.training import Hook, Run, Terms
from thinner.transforms.config import CompressionConfig

_CANDIDATES = 8
_HOT, _COLD = 10.0, 0.1
"""The Gumbel-softmax temperature at the start of the run, and at its end."""


@register(
    "tas",
    "strategy",
    paper="Network Pruning via Transformable Architecture Search, Dong 2019",
    needs=("data", "steps"),
)
class TAS(ElasticStrategy):
    """Learn a distribution over each group's width and each stage's depth, by Gumbel-softmax.

    A pass mixes two sampled widths of each group, and the outputs of all depths. Weights learn on training
    batches, and the distributions on calibration batches, plus `strength` ln E[cost] while the likeliest
    network is over the budget, or minus that while it is well under. Recovery is the paper's distillation.
    The narrower width is padded with zeros unless `pooled`: the paper's average pooling over channels moves
    every feature to another channel, which a network can only learn to expect from scratch.
    """

    other_ways = ("blocks",)

    strength: float = Field(default=2.0, gt=0)
    band: float = Field(default=0.05, ge=0)
    """The share of the budget by which the likeliest network may miss it for free."""
    least: float = Field(default=0.3, gt=0, lt=1)
    """The least share that a group keeps, unless the budget needs less."""
    pooled: bool = False

    def search(self, context: ElasticContext, share: float) -> Proposal:
        model = context.trainable_copy()
        hook = Transformable(self, context, model, share)
        context.learn(model, hook)
        return context.proposal(*hook.likeliest(), hook.scores, named_tensors(model), share)


class Transformable(Hook):
    """Holds the distributions, and runs `model`, a copy of the original, under samples from them."""

    def __init__(self, options: TAS, context: ElasticContext, model: nn.Module, share: float) -> None:
        self.options, self.context, self.model, self.share = options, context, model, share
        self.scores, device = least_damage_first(context.shrinker), device_of(model)
        choices = context.choices(options.least, share)
        self.sizes = {
            g: [nearest(n, x) for x in np.linspace(n[0], n[-1], _CANDIDATES)] for g, n in choices.items()
        }
        self.places = {g: self.scores[g].argsort(stable=True).flip(0).argsort().to(device) for g in choices}
        start = context.offer.scaled(context.offer.whole, share)
        away = [[(size - start[g]) / g.width for size in sizes] for g, sizes in self.sizes.items()]
        self.widths = nn.Parameter(-8 * torch.tensor(away, device=device).square())
        """The logits of each group's sizes. They start highest at the uniform width that meets the budget."""
        self.depths = [nn.Parameter(torch.linspace(-1, 0, len(s) + 1, device=device)) for s in context.stages]
        """The logits of how many of a stage's optional blocks run."""
        self.gates: Gates = {}
        self.blends = [Blend() for _ in context.stages]

    def setup(self, run: Run) -> None:
        self.run = run
        self.optimizer = gate_optimizer([self.widths, *self.depths], run.steps)
        self.attach()
        self.after_step()

    def attach(self) -> None:
        """Run the model under `gates` and `blends`, until `finish`."""
        self._attached = ExitStack()
        gated = Gated(self.context.graph, self.model, self.context.norms, lambda: (self.gates, {}))
        self._attached.callback(gated.detach)
        for blend, stage in zip(self.blends, self.context.stages, strict=True):
            for handle in blend.attach([self.model.get_submodule(block.name) for block in stage]):
                self._attached.enter_context(handle)

    def finish(self) -> None:
        self._attached.close()

    @torch.no_grad()
    def after_step(self) -> None:
        self._next = self._sample()
        self.choose(*self._next)

    def state_dict(self) -> dict[str, Any]:
        return {"logits": [x.detach() for x in (self.widths, *self.depths)], "next": self._next}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = tree_map_only(Tensor, lambda tensor: tensor.to(self.widths.device), state)
        for logits, saved in zip((self.widths, *self.depths), state["logits"], strict=True):
            logits.data.copy_(saved)
        self._next = state["next"]
        self.choose(*self._next)

    def __repr__(self) -> str:
        return f"{self.options!r} to {self.share}"

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        """Add a second pass, on a calibration batch, whose gradients reach only the distributions."""
        self.choose(*self._sample())
        logits = [self.widths, *self.depths]
        other = self.context.calibration[self.run.step % len(self.context.calibration)]
        loss = self.context.loss_on(self.model, other) + self.cost_term()
        pairs = zip(logits, torch.autograd.grad(loss, logits, materialize_grads=True), strict=True)
        return terms | {"architecture": torch.stack([((x - x.detach()) * g).sum() for x, g in pairs]).sum()}

    def cost_term(self) -> Tensor:
        """Return ln E[cost], times `strength` and the side of the band that the likeliest network is on."""
        fixed, widths = self.likeliest()
        excess = self.context.offer.with_fixed(fixed).cost(widths) / self.share - 1
        sign = (excess > self.options.band) - (excess < -self.options.band)
        means = (self.widths.softmax(1).cpu() * torch.tensor([*self.sizes.values()])).sum(1)
        running: dict[Any, Tensor] = {}
        for stage, logits in zip(self.context.stages, self.depths, strict=True):
            running |= dict(zip(stage, 1 - logits.softmax(0).cpu().cumsum(0), strict=False))
        expected = self.context.smooth_cost(dict(zip(self.sizes, means, strict=True)), running)
        return sign * self.options.strength * expected.log()

    def likeliest(self) -> tuple[CompressionConfig, Sizes]:
        """Return the most probable depths and widths."""
        skips = [len(logits) - 1 - int(logits.argmax()) for logits in self.depths]
        picks = zip(self.sizes.items(), self.widths.argmax(1).tolist(), strict=True)
        return self.context.skipping(skips), {group: sizes[pick] for (group, sizes), pick in picks}

    def choose(self, picks: Sequence[Sequence[int]], shares: Tensor, depths: Sequence[Tensor]) -> None:
        """Mix each group's picked candidates in these shares, and each stage's depths in those."""
        gates = {}
        for (group, sizes), chosen, parts in zip(self.sizes.items(), picks, shares, strict=True):
            widths, places = [sizes[pick] for pick in chosen], self.places[group]
            each = [_pooling(places, n, max(widths)) if self.options.pooled else places < n for n in widths]
            gates[group] = torch.stack(each, -1).float().mul(parts).sum(-1)
        self.gates = gates
        for blend, parts in zip(self.blends, depths, strict=True):
            blend.shares = parts

    def _sample(self) -> tuple[list[list[int]], Tensor, list[Tensor]]:
        temperature = _HOT + (_COLD - _HOT) * self.run.progress
        shares, picks = gumbel_softmax(self.widths, temperature).topk(2)
        depths = [gumbel_softmax(logits, temperature) for logits in self.depths]
        return picks.tolist(), shares / shares.sum(1, keepdim=True), depths


def _pooling(places: Tensor, width: int, wanted: int) -> Tensor:
    """Return the matrix of average pooling from the first `width` places to the first `wanted`."""
    matrix = F.adaptive_avg_pool1d(torch.eye(width, device=places.device), wanted).T
    return F.pad(matrix, (0, len(places) - width, 0, len(places) - wanted))[places][:, places]


class Blend:
    """Makes a row of blocks give a mixture of its input and each block's output."""

    shares: Tensor

    def attach(self, blocks: Sequence[nn.Module]) -> list[Any]:
        """Hook into the blocks, and return the handles."""
        after = [block.register_forward_hook(partial(self._add, i + 1)) for i, block in enumerate(blocks)]
        return [blocks[0].register_forward_pre_hook(self._start, with_kwargs=True), *after]

    def _start(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        self._sum = self.shares[0] * Bypass(True, None)(*args, **kwargs).clone()

    def _add(self, depth: int, block: nn.Module, args: Any, output: Any) -> Any:
        is_bare = isinstance(output, Tensor)
        self._sum = self._sum + self.shares[depth] * (output if is_bare else output[0]).clone()
        if depth < len(self.shares) - 1:
            return output
        return self._sum if is_bare else (self._sum, *output[1:])
