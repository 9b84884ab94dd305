"""Giving a model another last layer."""

from typing import Any, Literal, Self

from pydantic import model_validator
from torch import nn

from thinner.core.state import device_of, dtype_of
from thinner.graph.edits.base import Factor, Strict

MOST_OUTPUTS, MOST_WEIGHTS = 2**20, 2**30

_COUNTS = ("num_classes", "num_labels")


class NewHead(Strict):
    """Put a layer, whose weights are yet to be set, in a module's place. Counts of classes follow it."""

    edit: Literal["head"] = "head"
    module: str
    layer: Factor

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.layer.outputs > MOST_OUTPUTS or self.layer.size > MOST_WEIGHTS:
            raise ValueError(f"a head has at most {MOST_OUTPUTS:,} outputs and {MOST_WEIGHTS:,} weights")
        return self

    def apply(self, model: nn.Module) -> None:
        old, path = model.get_submodule(self.module), self.module.split(".")
        before = next((len(p) for p in reversed(list(old.parameters()))), 0)
        around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        for holder in (*around, *(vars(module).get("config") for module in around)):
            for name in _COUNTS:
                if getattr(holder, name, None) == before:
                    setattr(holder, name, self.layer.outputs)
                    self._forget_classes(holder)
        new = self.layer.build(device=device_of(model), dtype=dtype_of(model))
        model.set_submodule(self.module, new.train(old.training))

    def _forget_classes(self, holder: Any) -> None:
        """A configuration also holds the old classes' names, and the loss that suited them."""
        if hasattr(holder, "id2label"):
            holder.id2label = {index: f"LABEL_{index}" for index in range(self.layer.outputs)}
            holder.label2id = {name: index for index, name in holder.id2label.items()}
            holder.problem_type = None
