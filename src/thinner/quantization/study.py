"""What the allocator asks about one model in one precision, to choose the layers that stay in float."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

from torch import Tensor, nn

from thinner.calibration.backward import Backward, Trial, try_out
from thinner.calibration.sample import Sample, some_of
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs, outputs_on
from thinner.core.state import clone
from thinner.core.torch_private import AnyConv
from thinner.graph import Graph
from thinner.graph.layers import find_layers
from thinner.quantization.precision import Precision

_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class Calibration:
    """The data that a quantized model is fitted to and checked on."""

    original: nn.Module
    sample: Sample
    outputs: Outputs

    @cached_property
    def predictions(self) -> float:
        """The rows of output for each sample. The allocator sums damage over them, and a Study averages."""
        batches = some_of(self.sample.fitting, 1 + self.sample.sizes[0] // 32)
        selected = map(self.outputs.select, outputs_on(self.original, batches), batches)
        rows = sum(next(iter(tensors.values())).shape[:-1].numel() for tensors in selected)
        return max(rows, 1) / sum(batch.size for batch in batches)


def is_among(layer: str, names: Collection[str]) -> bool:
    """Return whether a layer is one of some names, or one of the factors that have replaced it.

    >>> is_among("fc.0", {"fc"}), is_among("fc.norm", {"fc"})
    (True, False)
    """
    owner, _, last = layer.rpartition(".")
    return layer in names or (last.isdigit() and bool(owner) and is_among(owner, names))


class Study:
    """The layers that a precision could take, and the damage of any choice among them. This one has none."""

    kinds: dict[str, str] = {}  # noqa: RUF012
    """Each layer's kind. Layers of one kind are timed together, as they tend to gain or lose alike."""
    work: dict[str, float] = {}  # noqa: RUF012
    """A rough measure of each layer's time, in any unit."""
    is_timed = False
    """Whether the precision is there for speed, so that a layer that it does not speed up stays in float."""

    def damage(self, floats: Collection[str]) -> float:
        """Predict the damage of rounding all the layers but these, for each prediction."""
        return 0.0

    def moves(self) -> list[frozenset[str]]:
        """Return the sets of layers that may do less damage in float together. By default, each alone."""
        return [frozenset([name]) for name in self.kinds]

    def spare(self, floats: Collection[str], goal: float) -> frozenset[str]:
        """Add layers to `floats` until the damage is down to `goal`, the most damage for their time first."""
        chosen, damage = frozenset(floats), self.damage(floats)
        while damage > goal and (ranked := list(self._ranked(chosen, damage))):
            for rate, move in ranked:
                lower = self.damage(chosen | move)
                if damage > goal and damage - lower >= 0.5 * rate * self._work_of(move - chosen) > 0:
                    chosen, damage = chosen | move, lower
        return chosen

    def _ranked(self, chosen: frozenset[str], damage: float) -> Iterator[tuple[float, frozenset[str]]]:
        """Yield the moves that lower the damage, with the damage that they save for each unit of work."""
        moves = [move for move in self.moves() if not move <= chosen]
        rates = [(damage - self.damage(chosen | move)) / self._work_of(move - chosen) for move in moves]
        pairs = sorted(zip(rates, moves, strict=True), key=lambda pair: -pair[0])
        return (pair for pair in pairs if pair[0] > 0)

    def _work_of(self, layers: Collection[str]) -> float:
        return sum(self.work[name] + _NEGLIGIBLE for name in sorted(layers))


class LayerStudy(Study):
    """Rounds the weights and the input of each linear layer and convolution in PyTorch, one at a time."""

    def __init__(self, model: nn.Module, example: Batch, precision: Precision, data: Calibration) -> None:
        layers = find_layers(Graph(model, example), grouped=True)
        layers = [
            layer for layer in layers if isinstance(model.get_submodule(layer.name), nn.Linear | AnyConv)
        ]
        trials = {
            layer.name: Trial(
                layer.name, partial(_rounded, clone(model.get_submodule(layer.name)), precision)
            )
            for layer in layers
        }
        backward = Backward.suited(model, layers, data.outputs, data.sample.fitting[0])
        found = try_out(backward, trials, data.sample.fitting, seed=0)
        self.each = {name: damage / data.predictions for name, damage in found.items()}
        self.kinds = {layer.name: "conv" if layer.window.kernel else "linear" for layer in layers}
        self.work = {layer.name: layer.fan_in * prod(layer.ops[0].outputs[0].shape) for layer in layers}

    def damage(self, floats: Collection[str]) -> float:
        return sum(damage for name, damage in self.each.items() if name not in floats)


def _rounded(copy: Any, precision: Precision, x: Tensor) -> Tensor:
    copy.weight.data = precision.round_weights(copy.weight.data)
    return copy(precision.round_activations(x))
