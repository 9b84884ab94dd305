"""Gates on the pixels of convolutions."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.dynamic.builder import KEEP_SCALE, NoPlaceError, RouterBuilder, next_convolution, observe
from thinner.dynamic.method import OPEN, AdaptiveMethod, GateHook, RouterTraining
from thinner.graph import Op
from thinner.graph.layers import read_product
from thinner.nn.routers import RoutedModule
from thinner.nn.routers.base import PendingCall
from thinner.nn.routers.gates import MOST_DILATION, PixelGates
from thinner.registry import register
from thinner.stochastic import gumbel_softmax
from thinner.training import Terms, TrainingSummary

_PAPER = "Pixel-wise Attentional Gating for Scene Parsing, Kong 2019"
_AMPLIFICATION, _MOST_SCALE = 8, 64
"""A gated convolution's output starts this many times as large as its input, within what float16 bears."""


@register("pag", "dynamic", paper=_PAPER, needs=("data", "steps"))
class PixelGating(AdaptiveMethod):
    """In each residual block, a gate picks the pixels at which the wide convolution is computed.

    O = I + F3((1 - G) X + G F2(X)) with X = F1(I), where G is st-gumbel on a two-way 1x1 convolution. The
    loss gains the Bernoulli KL(target, mean G) of each gate. Here F2 is the block's first convolution that is
    wider than 1x1 and keeps the shape, the gate reads X rather than I, and the noise fades during training.
    Where a ReLU allows, F2 is scaled up and F3 down, so that a closed pixel starts by adding next to nothing.
    """

    weight: float = Field(default=5.0, ge=0)
    """The factor on the mean of the gates' divergences."""

    def attach(self, builder: RouterBuilder) -> None:
        _attach(builder, [])

    def train(self, training: RouterTraining) -> TrainingSummary:
        return training.distill(PixelHook(self, training), fresh=training.router.gates.parameters())


@register("multipool", "dynamic", paper=_PAPER, needs=("data", "steps"))
class MultiPool(PixelGating):
    """A gate picks for each pixel the identity, or one of several convolutions of different dilation.

    The branches are mixed by a Gumbel-softmax whose temperature falls, and afterwards each pixel takes its
    argmax. They start as copies of the convolution that `pag` would gate, in every block rather than in one,
    and its divergence holds the share of the identity to the budget.
    """

    dilations: list[Annotated[int, Field(gt=1, le=MOST_DILATION)]] = Field(
        default=[2, 4], min_length=1, max_length=8
    )
    """The multiples of the convolution's own dilation that are added."""

    def attach(self, builder: RouterBuilder) -> None:
        _attach(builder, self.dilations)


class PixelHook(GateHook):
    """Computes every branch at every pixel, and mixes them."""

    def relaxed(self, index: int, call: PendingCall) -> Tensor:
        x, dilated = call.x, self.router.dilated[index]
        logits = self.router.gates[index](x.detach()).movedim(1, -1)
        shares = gumbel_softmax(logits.float() / self.noise) if dilated else self.draw(logits)
        self.seen[index] = 1 - shares[..., 0].mean()
        branches = zip((x, call(), *(conv(x) for conv in dilated)), shares.unbind(-1), strict=True)
        first, *others = (y * share[:, None].to(y.dtype) for y, share in branches)
        return sum(others, first)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        densities = torch.stack(list(self.seen.values()))
        return terms | {"density": self.method.weight * bernoulli_kl(self.rate(), densities).mean()}


def bernoulli_kl(target: float, density: Tensor) -> Tensor:
    """Return KL(target || density), with both moved a little off 0 and 1."""
    p, q = 0.001 + 0.998 * target, 0.001 + 0.998 * density
    return p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()


def _attach(builder: RouterBuilder, dilations: list[int]) -> None:
    able = [name for name, op in builder.convolutions.items() if _keeps_shape(builder, name, op)]
    firsts = (next(filter(block.holds, able), None) for block in builder.residual)
    if not (names := list(filter(None, firsts))):
        raise NoPlaceError(
            "The model has no pixels to gate: no residual block holds a plain 2-D convolution that is wider "
            "than 1x1 and keeps the shape.",
            "Choose 'aig' or 'multi-exit'.",
        )
    _amplify(builder, names)
    router = builder.route(PixelGates, [RoutedModule(name) for name in names], dilations=dilations)
    for name, gate, copies in zip(names, router.gates, router.dilated, strict=True):
        gate.bias.detach()[1] = math.log((1 + len(dilations)) * OPEN / (1 - OPEN))
        for copy in copies:
            copy.load_state_dict(builder.model.get_submodule(name).state_dict())


def _amplify(builder: RouterBuilder, names: list[str]) -> None:
    """Scale these convolutions up and their readers down, by powers of two, which keeps the function."""
    convs, factors = builder.convolutions, dict[str, float]()

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
        ratio = _AMPLIFICATION * args[0].float().norm() / y.float().norm()
        factors[name] = 2 ** round(float(ratio.nan_to_num(1).clamp(1, _MOST_SCALE).log2()))

    observe(builder.model, names, builder.batch, record)
    for name, factor in factors.items():
        if (reader := next_convolution(convs[name], KEEP_SCALE)) and reader.module in convs:
            for parameter in builder.model.get_submodule(name).parameters():
                parameter.detach().mul_(factor)
            builder.model.get_parameter(f"{reader.module}.weight").detach().div_(factor)


def _keeps_shape(builder: RouterBuilder, name: str, op: Op) -> bool:
    product, padding = read_product(op), builder.model.get_submodule(name).padding
    if not product or isinstance(padding, str) or op.inputs[0].shape != op.outputs[0].shape:
        return False
    return max(product.window.kernel) > 1 and max(product.window.stride) == 1
