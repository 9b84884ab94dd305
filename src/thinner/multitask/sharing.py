"""The interface of a method that trains tasks together, and hard parameter sharing, plain or penalised."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, suggest
from thinner.core.weights import at_least_float32
from thinner.multitask.backbone import Backbone, Head
from thinner.registry import register
from thinner.training import Hook, Run
from thinner.training.options import Options

NEEDS: Any = ("data", "labels", "steps")
TrainStage: TypeAlias = Callable[..., None]
"""Trains all the tasks. It takes the keywords of `StagedTraining.run`, such as `hooks` and `during`."""
Prox: TypeAlias = Callable[[Tensor, Any], Tensor]

_PROX_RATE, _MOMENTUM, _MEMORY = 0.3, 0.7, 0.99


class JointMethod(Options):
    """A way for the tasks' networks to share weights. The fields are the method's options."""

    def resolved(self, backbone: Backbone, samples: Mapping[str, list[Batch]]) -> Self:
        """Return a copy with the options that depend on the tasks' data spelled out."""
        return self

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        """Build each task's untrained network. A shared module that takes handlers runs once for all."""
        raise NotImplementedError

    def train(self, nets: list[nn.Module], backbone: Backbone, stage: TrainStage) -> None:
        """Spend all the steps, in one call of `stage` or several."""
        stage()

    def reshape(self, nets: list[nn.Module], backbone: Backbone) -> None:
        """Give untrained networks the tensors that trained ones have, to load those into."""

    def make_plain(self, net: nn.Module) -> None:
        """Take what the method added off a copy of a task's network."""


@register("mtl-baselines", "multitask", paper="Multitask Learning, Caruana 1997", needs=NEEDS)
class HardSharing(JointMethod):
    """Tasks share the layers up to a split, and each has its own from there on. Their losses add up.

    The extremes are one network for each task, and all shared but the heads. Where tasks have the same
    inputs, the trunk runs once. There is no ensemble of networks for a task.
    """

    split: Annotated[float, Field(ge=0, le=1)] | str = 1.0
    """The share of the layers that is shared, or the name of the first module that is not."""

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        return backbone.branches(heads.values(), self._first_private_op(backbone))

    def _first_private_op(self, backbone: Backbone) -> int:
        if not isinstance(self.split, str):
            ends = [backbone.first_uses[layer.weight] for layer in backbone.choose_layers(None)]
            shared = round(self.split * len(ends))
            return 0 if not self.split else [*sorted(ends), backbone.end][shared]
        starts = [
            span.start for name, span in backbone.spans.items() if f"{name}.".startswith(f"{self.split}.")
        ]
        if not starts:
            raise ThinnerError(
                f"split={self.split!r} is no module that runs once.{suggest(self.split, backbone.spans)}"
            )
        return min(starts)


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
    return at_least_float32(torch.cat([weight.flatten(1) for weight in weights]).T)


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
        rate = _PROX_RATE / weights[0][0].numel() ** 0.5
        stage(hooks=[_SeparateOptimizer(ProximalDescent(weights, rate, prox, self.strength))])
