"""Taking gradients through models that were written for inference, or to train only in part."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.overrides import TorchFunctionMode

from thinner.calibration.taps import Tap, Taps
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.outputs import Outputs
from thinner.graph.layers import Layer


@dataclass(frozen=True)
class Backward:
    """A way to take a model's gradients. If `forced`, they pass `detach`, `no_grad` and in-place ops."""

    model: nn.Module
    layers: Sequence[Layer]
    outputs: Outputs
    forced: bool = False

    def gradients(
        self,
        batch: Batch,
        tap: Tap,
        objective: Callable[[dict[str, Tensor]], Tensor],
        inputs: Sequence[Tensor],
    ) -> Sequence[Tensor | None]:
        """Differentiate `objective(selected outputs)` by `inputs`, with the layers going through `tap`."""
        with torch.enable_grad(), allow_mutation_on_saved_tensors() if self.forced else nullcontext():
            with Taps(self.model, self.layers, tap), _IgnoreDetach() if self.forced else nullcontext():
                output = batch.attempt(self.model)
            value = objective(self.outputs.select(output, batch))
            return torch.autograd.grad(value, inputs, allow_unused=True)

    @classmethod
    def suited(cls, model: nn.Module, layers: Sequence[Layer], outputs: Outputs, batch: Batch) -> Self:
        """Find the way that reaches every layer. Forcing is the last resort, as a `detach` may be meant."""
        plain, forced = (cls(model, layers, outputs, forced) for forced in (False, True))
        if not layers and not any(parameter.requires_grad for parameter in model.parameters()):
            return plain
        with suppress(RuntimeError):
            if plain._reaches_all(batch):
                return plain
        try:
            forced._reaches_all(batch)
        except RuntimeError as error:
            raise ThinnerError(
                f"Calibration needs a backward pass in eval mode, which fails ({brief(error)}). Turn off "
                "gradient checkpointing or whatever else prevents it, or use thinner.prune."
            ) from error
        return forced

    def through(self, layers: Sequence[Layer]) -> Self:
        """Return a copy that taps other layers."""
        return replace(self, layers=layers)

    def _reaches_all(self, batch: Batch) -> bool:
        anchors = {layer: torch.zeros((), requires_grad=True) for layer in self.layers}
        found = self.gradients(
            batch,
            lambda layer, x, compute: compute() + anchors[layer],
            lambda selected: torch.stack([tensor.sum() for tensor in selected.values()]).sum(),
            [*anchors.values(), *(p for p in self.model.parameters() if p.requires_grad)],
        )
        return all(gradient is not None for gradient in found[: len(anchors)])


class _IgnoreDetach(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (Tensor.detach, torch.detach) and args[0].grad_fn:
            return args[0]
        with torch.enable_grad():
            return function(*args, **kwargs or {})
