"""Choosing the layers that a quantized model leaves in float, because rounding hurts them too much."""

from functools import partial

from torch import Tensor, nn

from thinner.calibration.backward import Trial, try_out
from thinner.compression.shrinker import Shrinker
from thinner.core.torch_private import AnyConv
from thinner.graph import Op
from thinner.graph.costs import kernel_of
from thinner.quantization import Precision

_NOTABLE = 0.1
"""A layer stays in float only if it does this share of all the rounding's damage, so that few do."""
_EXTRA = 1.5
"""What a layer in float adds to its quantized cost, with the conversions around it."""


def layers_to_spare(shrinker: Shrinker, share: float, precision: Precision) -> list[str]:
    """Return the linear layers whose rounding does more damage than the cuts that would pay for float.

    Layers that the caller has protected stay in float too. Sparing a convolution would not help, since the
    layer before it rounds its input: the check of the finished file finds such tensors.
    """
    graph, modules = shrinker.graph, dict[str, Op]()
    for op in graph.traces[0].ops:
        is_simple = len(op.call.inputs) == len(op.call.outputs) == 1 and not op.call.index
        if kernel_of(graph, op) and is_simple and op.module:
            modules[op.module] = op
    layers = {name: graph.model.get_submodule(name) for name in modules}
    trials = {
        name: Trial(name, partial(_on_rounded, layer, precision))
        for name, layer in layers.items()
        if not list(layer.children()) and not isinstance(layer, AnyConv)
    }
    damage = try_out(shrinker.calibrator.backward, trials, shrinker.sample.fitting, shrinker.seed)

    lower = max(shrinker.floor, 0.9 * share)
    here, there = (shrinker.choose(budget).total_damage if budget < 1 else 0.0 for budget in (share, lower))
    price = (there - here) / max(share - lower, 1e-9)
    cost = dict.fromkeys(damage, 0.0)
    for charge in shrinker.cost.charges:
        name = charge.of.module if isinstance(charge.of, Op) else charge.of.rpartition(".")[0]
        cost[name] = cost.get(name, 0.0) + share * float(charge.at({}))
    least = _NOTABLE * sum(damage.values())
    hurt = {name for name, lost in damage.items() if lost > max(least, price * _EXTRA * cost[name])}
    return [name for name in modules if name in hurt or f"{name}.weight" in graph.protected]


def _on_rounded(layer: nn.Module, precision: Precision, x: Tensor) -> Tensor:
    return layer.forward(precision.round_activations(x))
