"""Running hooks under the Trainer of the transformers library."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from thinner.core.batches import IGNORED, read_batches
from thinner.core.errors import ThinnerError, require
from thinner.core.files import publish
from thinner.training import Hook, Run
from thinner.training.checkpoint import write_tensors
from thinner.training.hooks import total

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = require("transformers", "text").TrainerCallback

STATE_FILE = "thinner_hooks.pt"
_COUNT = "num_items_in_batch"


class TrainerHooks(TrainerCallback):
    """A callback that adds the hooks' losses to the model's own, and saves their state with each checkpoint.

    Args:
        hooks: The methods to apply. Pass `callbacks=[TrainerHooks(hook)]` to the Trainer.
    """

    run: Run

    def __init__(self, *hooks: Hook) -> None:
        self.hooks = hooks
        self._cleanup = ExitStack()
        self._reached = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._cleanup.close()  # the Trainer tells no callback of a run that ended in an error
        self.run = Run(parts["model"], parts["optimizer"], self.hooks, steps=state.max_steps)
        self._cleanup.enter_context(self.run)
        model = self.run.model
        before = model.register_forward_pre_hook(lambda *call: self._mark_count(*call), with_kwargs=True)
        after = model.register_forward_hook(lambda *call: self._add_losses(*call), with_kwargs=True)
        self._cleanup.enter_context(before)
        self._cleanup.enter_context(after)
        if state.global_step:
            path = _state_file(args, state)
            if not path.exists():
                raise ThinnerError(f"The hooks' state {path} is missing. Resume with the same output_dir.")
            self.run.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not self._reached:
            raise ThinnerError(
                "The Trainer did not use the loss that the model returns, so the hooks would have no effect. "
                "Drop label smoothing, compute_loss_func and DataParallel, or use thinner.Run yourself."
            )

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.should_save:
            publish(_state_file(args, state), partial(write_tensors, self.run.state_dict()), overwrite=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._cleanup.close()

    def _mark_count(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the step's count of labels differentiable, to find out later whether the model divides by it.

        The Trainer may pass that count to the model. Some models divide their loss by it and some do not.
        """
        if model is not self.run.model or not self.run.listening or kwargs.get(_COUNT) is None:
            return None
        return args, kwargs | {_COUNT: torch.as_tensor(kwargs[_COUNT]).float().detach().requires_grad_()}

    def _add_losses(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        """Show the hooks the batch's mean loss, and weigh their total by the batch's share of the labels."""
        if model is not self.run.model or not self.run.listening or not isinstance(output, Mapping):
            return None
        inputs, task, share = dict(kwargs), output.get("loss"), 1.0
        if (count := inputs.pop(_COUNT, None)) is not None and task is not None:
            share = float((_counted_labels(model, inputs) != IGNORED).sum() / count.detach().clamp(min=1))
            divided = torch.autograd.grad(task, count, retain_graph=True, allow_unused=True)[0] is not None
            task = task / share if divided and share else task
        loss = share * total(self.run.terms(next(read_batches(model, [inputs])), output, task))
        loss.register_hook(lambda _: setattr(self, "_reached", True))
        return type(output)(**{**output, "loss": loss})


def _counted_labels(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Return the labels that the Trainer counts. A causal model has no prediction for the first token."""
    if "shift_labels" in inputs:
        return inputs["shift_labels"]
    losses = require("transformers.loss.loss_utils", "text")
    causal = losses.LOSS_MAPPING.get(getattr(model, "loss_type", None)) is losses.ForCausalLMLoss
    return inputs["labels"][..., 1:] if causal and not model.config.is_encoder_decoder else inputs["labels"]


def _state_file(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}" / STATE_FILE
