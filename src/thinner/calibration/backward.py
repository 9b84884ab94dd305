"""Taking gradients through models that were written for inference, or to train only in part."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.overrides import TorchFunctionMode

from thinner.calibration.taps import Taps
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
        objective: Callable[[dict[str, Tensor]], Tensor],
        watch: Callable[[Layer, Tensor, Tensor], None] | None = None,
        weights: Collection[Tensor] = (),
    ) -> Sequence[Tensor | None]:
        """Differentiate `objective(selected outputs)` by `weights`, and then by a shift of each layer.

        `watch(layer, x, y)` sees each layer's input and output, on which it may register a hook.
        """
        shifts = {layer: torch.zeros((), requires_grad=True) for layer in self.layers}

        def tap(layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
            # The sum leads backward to the shift, and is no view, whose hook an in-place op would lose.
            y = compute() + shifts[layer]
            if watch and y.numel():
                watch(layer, x, y)
            return y

        with torch.enable_grad(), allow_mutation_on_saved_tensors() if self.forced else nullcontext():
            with Taps(self.model, self.layers, tap), _IgnoreDetach() if self.forced else nullcontext():
                output = batch.attempt(self.model)
            value = objective(self.outputs.select(output, batch))
            return torch.autograd.grad(value, [*weights, *shifts.values()], allow_unused=True)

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

    def _reaches_all(self, batch: Batch) -> bool:
        weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        found = self.gradients(
            batch, lambda ys: torch.stack([y.sum() for y in ys.values()]).sum(), weights=weights
        )
        return all(gradient is not None for gradient in found[len(weights) :])


class _IgnoreDetach(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (Tensor.detach, torch.detach) and args[0].grad_fn:
            return args[0]
        with torch.enable_grad():
            return function(*args, **kwargs or {})
