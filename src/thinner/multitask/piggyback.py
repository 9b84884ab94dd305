"""Piggyback: a task is a mask with one bit for each of the backbone's weights."""

from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from thinner.graph.layers import Layer
from thinner.multitask.adaptation import LayerAdaptation
from thinner.multitask.adapters import parametrize_weight
from thinner.multitask.staged_training import StagedTraining
from thinner.multitask.wrappers import AddedPart
from thinner.registry import register

START, THRESHOLD = 0.01, 0.005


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
        self.scores = nn.Parameter(self.kept * START)

    def close(self) -> None:
        """Keep only the bits."""
        assert self.scores is not None
        self.kept, self.scores = self.scores > THRESHOLD, None

    def forward(self, weight: Tensor) -> Tensor:
        if self.scores is None:
            return weight * self.kept
        straight_through = (self.scores > THRESHOLD) + (self.scores - self.scores.detach())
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
