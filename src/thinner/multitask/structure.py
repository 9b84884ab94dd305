"""Penalties that make tasks' heads use the same few features."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.core.errors import ThinnerError
from thinner.multitask.backbone import Backbone
from thinner.multitask.sharing import NEEDS, HardSharing, TrainStage
from thinner.registry import register
from thinner.training import Hook, Run

Prox: TypeAlias = Callable[[Tensor, Any], Tensor]

_RATE, _MOMENTUM, _MEMORY = 0.3, 0.7, 0.99


def shrink_rows(matrix: Tensor, amount: Any) -> Tensor:
    """Take the proximal step of the sum of the rows' norms."""
    return matrix * (1 - amount / matrix.norm(dim=1, keepdim=True).clamp(min=1e-30)).clamp(min=0)


def shrink_spectrum(matrix: Tensor, amount: Any) -> Tensor:
    """Take the proximal step of the nuclear norm."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * (values - amount).clamp(min=0) @ right


class ProximalDescent(Optimizer):
    """Proximal gradient descent, with momentum, on several weights as one matrix (features, outputs).

    One step size, `lr` over the gradient's RMS, serves all entries, so it stops at the penalised minimum.
    """

    def __init__(self, weights: list[nn.Parameter], lr: float, prox: Prox, strength: float) -> None:
        super().__init__(weights, {"lr": lr})
        self.prox, self.strength = prox, strength

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the weights."""
        (group,) = self.param_groups
        weights, state = group["params"], self.state[group["params"][0]]
        gradient = _stacked([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
        state["count"] = count = state.get("count", 0) + 1
        state["mean"] = _MOMENTUM * state.get("mean", gradient) + (1 - _MOMENTUM) * gradient
        state["square"] = _MEMORY * state.get("square", 0) + (1 - _MEMORY) * gradient.square().mean()
        size = group["lr"] / ((state["square"] / (1 - _MEMORY**count)).sqrt() + 1e-12)
        matrix = self.prox(_stacked(weights) - size * state["mean"], size * self.strength)
        for weight, rows in zip(weights, matrix.T.split([len(w) for w in weights]), strict=True):
            weight.copy_(rows.reshape(weight.shape))


def _stacked(weights: list[Tensor]) -> Tensor:
    matrix = torch.cat([weight.flatten(1) for weight in weights]).T
    return matrix.to(torch.promote_types(matrix.dtype, torch.float32))


class _SeparateOptimizer(Hook):
    """Moves some weights from the run's optimizer to another."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.taken = optimizer, set(optimizer.param_groups[0]["params"])

    def setup(self, run: Run) -> None:
        for group in run.optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in self.taken]


@register(
    "mtl-structure", "multitask", paper="Convex Multi-Task Feature Learning, Argyriou 2008", needs=NEEDS
)
class SharedStructure(HardSharing):
    """Penalise the heads' weights W (features x tasks' outputs) by summed row norms, or the nuclear norm.

    The first selects features for all tasks at once, and the second a subspace. W takes proximal steps, not
    the paper's alternating ones. With a frozen backbone this is the paper's convex problem.
    """

    penalty: Literal["rows", "nuclear"] = "rows"
    strength: float = Field(default=1e-3, ge=0)

    def train(self, nets: list[nn.Module], backbone: Backbone, stage: TrainStage) -> None:
        heads = [net.get_submodule(backbone.head) for net in nets]
        weights: Any = [next((p for p in head.parameters() if p.ndim > 1), None) for head in heads]
        if any(weight is None for weight in weights) or len({weight[0].numel() for weight in weights}) > 1:
            raise ThinnerError("mtl-structure needs heads that each begin with a layer on the same features.")
        prox = shrink_rows if self.penalty == "rows" else shrink_spectrum
        stage(
            [
                _SeparateOptimizer(
                    ProximalDescent(weights, _RATE / weights[0][0].numel() ** 0.5, prox, self.strength)
                )
            ]
        )
