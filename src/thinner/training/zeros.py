"""Keeping a sparse model's zeros while it trains."""

from collections.abc import Sequence

from torch import nn

from thinner.graph.zeros import sparse_weights
from thinner.training.hooks import Hook, Run


def keeping_zeros(model: nn.Module, hooks: Sequence[Hook]) -> list[Hook]:
    """Add to the hooks one that keeps the model's zeros, if the model is sparse."""
    names = sparse_weights(model)
    return [*hooks, KeepZeros(sorted(names))] if names else list(hooks)


class KeepZeros(Hook):
    """Keeps the zeros of the named weights, but for those that another hook lists as `rewired`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def setup(self, run: Run) -> None:
        rewired = {name for hook in run.hooks for name in getattr(hook, "rewired", ())}
        weights = [run.model.get_parameter(name) for name in self.names if name not in rewired]
        self.zeros = [(weight, weight == 0) for weight in weights]

    def after_backward(self) -> None:
        for weight, zeros in self.zeros:
            if weight.grad is not None and not weight.grad.is_sparse:
                weight.grad.masked_fill_(zeros, 0)

    def after_step(self) -> None:
        for weight, zeros in self.zeros:
            weight.detach().masked_fill_(zeros, 0)
