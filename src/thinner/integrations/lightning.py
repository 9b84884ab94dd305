"""Running hooks under Lightning's Trainer."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from thinner.core.batches import read_batches
from thinner.core.digests import digest_weights
from thinner.core.errors import ThinnerError, require
from thinner.training import Hook, Run

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = require("lightning.pytorch", "lightning").Callback


class LightningHooks(Callback):
    """A callback that adds the hooks' losses to what `training_step` returns.

    Args:
        hooks: The methods to apply. Pass `callbacks=[LightningHooks(hook)]` to the Trainer.
        model: The network that `training_step` calls, if that is not the LightningModule itself.
    """

    def __init__(self, *hooks: Hook, model: nn.Module | None = None) -> None:
        self.hooks, self.model = hooks, model
        self.run: Run | None = None
        self._saved: dict[str, Any] = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        steps = trainer.estimated_stepping_batches
        if not pl_module.automatic_optimization or not 0 < steps < float("inf"):
            raise ThinnerError(
                "Hooks need automatic optimization and a run of known length (set max_steps). "
                "Otherwise, use thinner.Run inside training_step."
            )
        model = pl_module if self.model is None else self.model
        self.run = Run(model, trainer.optimizers[0], self.hooks, steps=int(steps))
        if self._saved and trainer.global_step:
            self.run.load_state_dict(self._saved)
        self._saved = {}
        # Lightning calls checkpoint callbacks last. They must save a run that ends before it is closed.
        trainer.callbacks = [*(callback for callback in trainer.callbacks if callback is not self), self]
        # No callback can replace the loss before it is scaled, so the step itself is wrapped.
        pl_module.training_step = _with_hooks(pl_module.training_step, self.run)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.run:
            del pl_module.training_step
            state, weights = self.run.state_dict(), digest_weights(self.run.model)
            self.run.close()
            # A later checkpoint can go on from this state, unless a hook has folded it into the weights.
            self._saved = state if digest_weights(self.run.model) == weights else {}
            self.run = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self.run.state_dict() if self.run else self._saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict


def _with_hooks(training_step: Callable[..., Any], run: Run) -> Callable[..., Any]:
    @functools.wraps(training_step)
    def step(batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = training_step(batch, *args, **kwargs)
        if result is None:
            return None
        needed = any(hook.needs_labels for hook in run.hooks)
        labels = next(read_batches(run.model, [batch])).labels if needed else None
        if isinstance(result, Mapping):
            return {**result, "loss": run.loss(result["loss"], labels=labels)}
        return run.loss(result, labels=labels)

    return step
