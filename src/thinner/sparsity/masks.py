"""Masks over a model in training. Zeros are written into the weights, so any copy of the model has them."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinner.core.weights import at_least_float32, named_tensors
from thinner.graph.layers import Layer
from thinner.training import Hook, Run
from thinner.training.optimizer import reset_state
from thinner.training.replicas import copy_from_main
from thinner.transforms.zeros.pattern import Pattern
from thinner.transforms.zeros.weights import Counts, Scores, outputs_first, size_of


class Masks:
    """Which weights of some layers are live, and whatever else a method must remember about them."""

    def __init__(self, run: Run, layers: list[Layer], pattern: Pattern) -> None:
        self.run, self.layers, self.pattern = run, layers, pattern
        self.parameters = {layer: run.model.get_parameter(layer.weight) for layer in layers}
        self.counts = {layer: size_of(layer) for layer in layers}
        self.tensors: dict[Layer, Tensor] = {}
        """A method's own tensor for each layer, in the parameter's shape."""
        self.memory: dict[str, Any] = {}
        """A method's own plain values. Both are saved with the masks."""
        self.optimizer: Optimizer | None = None
        self.cleanup = ExitStack()
        # In the weights' dtype, since multiplying is several times as fast as masked_fill.
        self._ones = {layer: torch.ones_like(p) for layer, p in self.parameters.items()}

    def weight(self, layer: Layer) -> Tensor:
        """View the layer's weight with the outputs first."""
        return outputs_first(layer, self.parameters[layer].detach())

    def gradient(self, layer: Layer) -> Tensor:
        """Return the layer's gradient with the outputs first, or zeros if there is none."""
        gradient = self.parameters[layer].grad
        gradient = torch.zeros_like(self.parameters[layer]) if gradient is None else gradient
        return at_least_float32(outputs_first(layer, gradient))

    def live(self, layer: Layer) -> Tensor:
        """Return the layer's mask with the outputs first."""
        return outputs_first(layer, self._ones[layer]).bool()

    def best(self, layer: Layer, scores: Tensor, count: int, among: Tensor | None = None) -> Tensor:
        """Return the mask of the `count` highest scores, if need be only `among` some weights."""
        scores = scores.nan_to_num()
        return self.pattern.keep(scores if among is None else scores.masked_fill(~among, -torch.inf), count)

    def grown(self, layer: Layer, kept: Tensor, scores: Tensor, count: int) -> Tensor:
        """Add to the mask `kept` as many of the highest scores as make `count`."""
        return self.pattern.keep(scores.nan_to_num().masked_fill(kept, torch.inf), count)

    def select(self, scores: Scores, counts: Counts) -> None:
        """Keep the best of the live weights."""
        for layer in self.layers:
            self.set(layer, self.best(layer, scores[layer], counts[layer], among=self.live(layer)))

    def set(self, layer: Layer, mask: Tensor, *, fresh: bool = True) -> None:
        """Set a layer's mask to the main process's. If `fresh`, revived weights restart from zero."""
        ones, parameter = self._ones[layer], self.parameters[layer]
        before = ones.clone()
        outputs_first(layer, ones).copy_(mask)
        copy_from_main([ones])
        self.counts[layer] = int(ones.count_nonzero())
        parameter.detach().mul_(ones * before if fresh else ones)
        revived = ones > before
        if fresh and revived.any():
            reset_state(self.run.optimizer, parameter, revived)

    def mask_gradients(self) -> None:
        """Keep the optimizer from seeing the gradients of dormant weights."""
        for layer, parameter in self.parameters.items():
            if parameter.grad is not None:
                parameter.grad.mul_(self._ones[layer])

    def mask_weights(self) -> None:
        """Undo what momentum, or an optimizer that mixes weights, did to the dormant ones."""
        for layer, parameter in self.parameters.items():
            parameter.detach().mul_(self._ones[layer])

    def state_dict(self) -> dict[str, Any]:
        """Return the masks with the weights, which a trainer may load before a method changes them."""
        return {
            "live": {layer.weight: ones.bool() for layer, ones in self._ones.items()},
            "weights": {layer.weight: parameter.detach() for layer, parameter in self.parameters.items()},
            "shifts": {name: tensor.detach() for name, tensor in self._shifts().items()},
            "tensors": {layer.weight: tensor.detach() for layer, tensor in self.tensors.items()},
            "memory": dict(self.memory),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensors in (("live", self._ones), ("weights", self.parameters), ("tensors", self.tensors)):
            for layer, tensor in tensors.items():
                tensor.detach().copy_(state[key][layer.weight])
        for name, tensor in self._shifts().items():
            tensor.detach().copy_(state["shifts"][name])
        self.counts = {layer: int(ones.count_nonzero()) for layer, ones in self._ones.items()}
        self.memory = dict(state["memory"])

    def close(self) -> None:
        """Take off what a method attached, and turn each -0.0 into 0.0."""
        self.cleanup.close()
        for parameter in self.parameters.values():
            parameter.detach().add_(0.0)

    def _shifts(self) -> dict[str, Tensor]:
        """Find the biases and BatchNorm means by which a one-shot method makes up for the zeros."""
        tensors = named_tensors(self.run.model)
        names = (layer.bias or layer.mean for layer in self.layers)
        return {name: tensors[name] for name in names if name}


class FixedMasks(Hook):
    """Keeps each layer's `counts` largest weights, which in a sparse layer are its nonzero ones.

    Unlike under `KeepZeros`, a layer that starts at zero has weights to learn with, and the masks are saved.
    """

    masks: Masks

    def __init__(self, counts: Counts, pattern: Pattern | None = None) -> None:
        self.counts, self.pattern = counts, pattern or Pattern()

    def setup(self, run: Run) -> None:
        self.masks = Masks(run, list(self.counts), self.pattern)
        sizes = {layer: at_least_float32(self.masks.weight(layer)).abs() for layer in self.counts}
        self.masks.select(sizes, self.counts)

    def after_backward(self) -> None:
        self.masks.mask_gradients()

    def after_step(self) -> None:
        self.masks.mask_weights()

    def state_dict(self) -> dict[str, Any]:
        return self.masks.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.masks.load_state_dict(state)

    def finish(self) -> None:
        self.masks.close()

    def __repr__(self) -> str:
        return f"FixedMasks({list(self.counts.values())}, {self.pattern})"
