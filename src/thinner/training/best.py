"""Keeping the weights that scored best on held-out data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.state import drop_caches, evaluating
from thinner.core.weights import named_tensors
from thinner.training.replicas import copy_from_main


class BestWeights:
    """Remembers the weights with the lowest score. Without a score function, the latest weights stand."""

    def __init__(self, model: nn.Module, score: Callable[[nn.Module], float] | None, may_undo: bool) -> None:
        self.model, self.score, self.may_undo = model, score, may_undo
        self.first: float | None = None
        self.lowest: float | None = None
        self.step = 0
        self.tensors: dict[str, Tensor] = {}

    def consider(self, step: int) -> None:
        """Score the model as it is after `step` steps."""
        copy_from_main(named_tensors(self.model).values())
        if self.score is None:
            self.step = step
            return
        drop_caches(self.model)
        with evaluating(self.model):
            score = distributed.broadcast(float(self.score(self.model)))
        self.first = score if self.first is None else self.first
        if (step or self.may_undo) and (self.lowest is None or score < self.lowest):
            tensors = {name: t.detach().to("cpu", copy=True) for name, t in named_tensors(self.model).items()}
            self.tensors, self.lowest, self.step = tensors, score, step

    @torch.no_grad()
    def restore(self) -> None:
        """Put the best weights into the model."""
        for name, tensor in named_tensors(self.model).items():
            if name in self.tensors and self.tensors[name].shape == tensor.shape:
                tensor.copy_(self.tensors[name])
        drop_caches(self.model)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "lowest": self.lowest, "step": self.step, "tensors": self.tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
