"""Adapters: a small matrix beside, after or over each frozen layer, or a mask of its weights.

The Visual Decathlon score, by which their papers compare them, is here too.
"""

from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from thinner.core.errors import ThinnerError
from thinner.core.state import in_mode
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import AddBias
from thinner.graph.layers import Layer
from thinner.multitask.adaptation import LayerAdaptation
from thinner.multitask.backbone import Backbone
from thinner.multitask.staged_training import StagedTraining
from thinner.multitask.wrappers import AddedPart
from thinner.registry import register

_RESIDUAL_ADAPTERS = "Learning Multiple Visual Domains with Residual Adapters, Rebuffi 2017"

_SHARE = 1 / 9
"""A 1x1 adapter's share of a 3x3 layer's weights. A low-rank one takes no more of its layer's."""
_MASK_START, _MASK_THRESHOLD = 0.01, 0.005


class Adapter(AddedPart):
    """Holds a matrix A that starts at zero: whole, or as the product of two thin ones."""

    rate = None

    def __init__(self, layer: Layer, inputs: int, rank: int | None) -> None:
        super().__init__()
        outputs, self.transposed = len(layer.outputs), layer.transposed
        if rank is None and layer.area * _SHARE < 1:
            rank = max(1, int(_SHARE * outputs * len(layer.inputs) * layer.area / (outputs + inputs)))
        thin = rank is not None and rank * (outputs + inputs) < outputs * inputs
        self.up = nn.Parameter(torch.zeros(outputs, rank if rank and thin else inputs))
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5) if rank and thin else None

    @property
    def matrix(self) -> Tensor:
        """A, of shape (outputs, inputs)."""
        return self.up if self.down is None else self.up @ self.down

    def times(self, columns: Tensor) -> Tensor:
        """Multiply columns of shape (..., inputs, n) by A, without forming a low-rank A."""
        return self.up @ (columns if self.down is None else self.down @ columns)

    @torch.no_grad()
    def assign(self, matrix: Tensor) -> None:
        """Set A, or the nearest to it of the adapter's rank."""
        if self.down is None:
            self.up.copy_(matrix)
        else:
            left, values, right = torch.linalg.svd(matrix, full_matrices=False)
            self.up.copy_((left * values)[:, : len(self.down)])
            self.down.copy_(right[: len(self.down)])


class AdapterMethod(LayerAdaptation):
    """A method whose parts are `Adapter`s."""

    rank: int | None = Field(default=None, ge=1)
    """By default full where a kernel has nine taps or more, and elsewhere a ninth of the layer's weights."""

    rate: ClassVar[float] = 0.045


def parametrize_weight(model: nn.Module, layer: Layer, part: AddedPart) -> None:
    """Have the layer use `part(weight)` in place of its weight, wherever the model's code reads that."""
    module, name = model.get_submodule(layer.name), layer.weight.rpartition(".")[2]
    register_parametrization(module, name, part.placed(model))


class CentreTap(Adapter):
    """Adds A at the centre of a weight's kernel. A is measured in the size of the weight's filters."""

    gain: Tensor

    def __init__(self, layer: Layer, weights: Tensor, rank: int | None) -> None:
        super().__init__(layer, len(layer.inputs), rank)
        self.register_buffer("gain", weights.double().norm(dim=1).mean().cpu())

    def forward(self, weight: Tensor) -> Tensor:
        change = self.gain * (self.matrix.T if self.transposed else self.matrix)
        margins = [n for size in reversed(weight.shape[2:]) for n in (size // 2, (size - 1) // 2)]
        change = change.reshape(*change.shape, *[1] * (weight.ndim - 2))
        return weight + nn.functional.pad(change, margins).to(weight.dtype)


@register(
    "parallel-adapter",
    "adaptation",
    paper="Efficient Parametrization of Multi-domain Deep Neural Networks, Rebuffi 2018",
    needs=("data", "labels", "steps"),
)
class ParallelAdapter(AdapterMethod):
    """A 1x1 convolution beside each frozen layer: BN(conv(x) + A x), with A and BN the task's own.

    A is added to the kernel's centre tap, so the pair costs one convolution and fuses exactly. The paper
    adapts 3x3 convolutions only; linear layers and small kernels get an A of low rank.
    """

    def adapt(self, model: nn.Module, layer: Layer) -> None:
        parametrize_weight(model, layer, CentreTap(layer, layer.matrix(model), self.rank))


class Controller(Adapter):
    """Maps a weight W to (I + A) W."""

    def forward(self, weight: Tensor) -> Tensor:
        change = self.times(weight.T).T if self.transposed else self.times(weight.flatten(1))
        return weight + change.reshape(weight.shape).to(weight.dtype)


@register(
    "dan",
    "adaptation",
    paper="Incremental Learning Through Deep Adaptation, Rosenfeld 2017",
    needs=("data", "labels", "steps"),
)
class DeepAdaptation(AdapterMethod):
    """A task's filters are linear combinations of the frozen ones: M W, with its own M, biases and norms.

    Choosing the task is the paper's switch between M W and W. M is held as I + A, where A has low rank for
    linear layers and small kernels.
    """

    start: Literal["identity", "random", "fitted"] = "identity"
    """A fitted M spends a third of the steps on fine-tuning, and then solves M W = W' by least squares."""

    def adapt(self, model: nn.Module, layer: Layer) -> None:
        width = len(layer.outputs)
        controller = Controller(layer, width, self.rank)
        if self.start == "random":
            controller.assign(torch.randn(width, width) / width**0.5 - torch.eye(width))
        parametrize_weight(model, layer, controller)

    def train(self, model: nn.Module, outputs: int | None, staged: StagedTraining) -> Self:
        if self.start == "fitted":
            self.imitate(model, self.fine_tune_first(model, outputs, staged), staged.backbone)
        self.run(model, outputs, staged, during=(1 / 3 if self.start == "fitted" else 0, 1))
        return self

    @torch.no_grad()
    def imitate(self, model: nn.Module, tuned: nn.Module, backbone: Backbone) -> None:
        """Come as close to a fine-tuned network's filters as M allows."""
        for layer in self.chosen(backbone):
            frozen, wanted = layer.matrix(backbone.model).double(), layer.matrix(tuned).double()
            module: Any = model.get_submodule(layer.name)
            controller = module.parametrizations[layer.weight.rpartition(".")[2]][0]
            controller.assign((wanted - frozen) @ torch.linalg.pinv(frozen, rtol=1e-4))


class Series(Adapter):
    """Maps a layer's output y to y + A BN(y)."""

    def __init__(self, layer: Layer, rank: int | None) -> None:
        super().__init__(layer, len(layer.outputs), rank)
        self.norm, self.channels_first = nn.BatchNorm1d(len(layer.outputs)), bool(layer.window.kernel)

    def forward(self, y: Tensor) -> Tensor:
        if self.channels_first:
            return y + self.times(self._normalised(y.flatten(2))).reshape(y.shape).to(y.dtype)
        rows = self._normalised(y.reshape(prod(y.shape[:-1]), -1))
        return y + self.times(rows.T).T.reshape(y.shape).to(y.dtype)

    def _normalised(self, values: Tensor) -> Tensor:
        """Apply the norm, in eval mode for a single row, which has no statistics of its own."""
        if not self.training or values.numel() > values.shape[1]:
            return self.norm(values)
        with in_mode(self.norm, training=False):
            return self.norm(values)

    def affine(self) -> tuple[Tensor, Tensor]:
        """Return the matrix and the shift that the adapter amounts to in eval mode."""
        norm: Any = self.norm
        slope = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
        matrix, eye = self.matrix.double(), torch.ones_like(slope).diag()
        return eye + matrix * slope, matrix @ (norm.bias - slope * norm.running_mean)


def _through_adapter(module: Any, args: Any, output: Tensor) -> Tensor:
    return module.series_adapter(output)


@register("series-adapter", "adaptation", paper=_RESIDUAL_ADAPTERS, needs=("data", "labels", "steps"))
class SeriesAdapter(AdapterMethod):
    """A residual 1x1 convolution after each frozen layer: BN(y + A BN(y)), with A and both BNs the task's.

    The outer BN is the backbone's own, where it has one. In eval mode the adapter is affine, so it fuses
    into the layer. Linear layers and small kernels get an A of low rank.
    """

    def suits(self, layer: Layer, backbone: Backbone) -> bool:
        return layer.weight in backbone.called

    def adapt(self, model: nn.Module, layer: Layer) -> None:
        module = model.get_submodule(layer.name)
        module.add_module("series_adapter", Series(layer, self.rank).placed(model))
        module.register_forward_hook(_through_adapter)

    @torch.no_grad()
    def fuse(self, model: nn.Module, backbone: Backbone, outputs: int | None) -> nn.Module:
        plain = super().fuse(model, backbone, outputs)
        for layer in self.chosen(backbone):
            series: Any = model.get_submodule(f"{layer.name}.series_adapter")
            matrix, shift = series.affine()
            layer.set_matrix(plain, matrix @ layer.matrix(plain).double())
            if layer.shiftable and not layer.bias:
                layer.shift(plain, shift)
            else:
                apply_edits(plain, [] if layer.bias else [AddBias(layer=layer.name)])
                bias = plain.get_parameter(f"{layer.name}.bias")
                bias.copy_(matrix @ bias.double() + shift)
        return plain


@register("decathlon", "score", paper=_RESIDUAL_ADAPTERS)
def decathlon(errors: Mapping[str, float], baseline: Mapping[str, float]) -> float:
    """The sum over tasks of 1000 [1 - error / (2 baseline error)]+^2. The baseline itself earns 250 a task.

    Where the baseline makes no error, none earns 250 and any earns nothing.
    """
    if errors.keys() != baseline.keys():
        raise ThinnerError(f"The errors are of {sorted(errors)} and the baseline's of {sorted(baseline)}.")
    if not all(error >= 0 for error in (*errors.values(), *baseline.values())):
        raise ThinnerError("An error rate is a number of at least 0.")
    return sum(_points(error, baseline[task]) for task, error in errors.items())


def _points(error: float, baseline: float) -> float:
    if not baseline:
        return 0.0 if error else 250.0
    return 1000 * max(1 - error / (2 * baseline), 0) ** 2


class Mask(AddedPart):
    """Multiplies a weight by a binary mask, which follows real-valued `scores` while it is open."""

    rate = None
    kept: Tensor
    scores: nn.Parameter | None

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.register_buffer("kept", torch.ones(shape, dtype=torch.bool))
        self.register_parameter("scores", None)

    def open(self) -> None:
        """Make the mask trainable."""
        self.scores = nn.Parameter(self.kept * _MASK_START)

    def close(self) -> None:
        """Keep only the bits."""
        assert self.scores is not None
        self.kept, self.scores = self.scores > _MASK_THRESHOLD, None

    def forward(self, weight: Tensor) -> Tensor:
        if self.scores is None:
            return weight * self.kept
        straight_through = (self.scores > _MASK_THRESHOLD) + (self.scores - self.scores.detach())
        return weight * straight_through.to(weight.dtype)


@register(
    "piggyback",
    "adaptation",
    paper="Piggyback: Adapting a Single Network to Multiple Tasks by Learning to Mask Weights, Mallya 2018",
    needs=("data", "labels", "steps"),
)
class Piggyback(LayerAdaptation):
    """Each frozen weight is kept or zeroed: W (m > 0.005), where m starts at 0.01. Only the bits are kept.

    The gradient passes the threshold as if it were the identity.
    """

    norms: bool = True
    """Whether the task has its own norms and biases, the paper's variant for domains unlike the first."""

    rate: ClassVar[float] = 0.05

    @property
    def owns_norms(self) -> bool:
        return self.norms

    def adapt(self, model: nn.Module, layer: Layer) -> None:
        parametrize_weight(model, layer, Mask(model.get_parameter(layer.weight).shape))

    def train(self, model: nn.Module, outputs: int | None, staged: StagedTraining) -> Self:
        masks = [module for module in model.modules() if isinstance(module, Mask)]
        for mask in masks:
            mask.open()
        self.run(model, outputs, staged)
        for mask in masks:
            mask.close()
        return self
