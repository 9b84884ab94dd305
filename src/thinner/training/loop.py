"""The training loop."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.progress import track
from thinner.core.state import device_of, freezing, in_mode, seeded, unwrap
from thinner.training.best import Best
from thinner.training.checkpoint import Checkpoint, uninterrupted
from thinner.training.engine import private_accelerator
from thinner.training.hooks import Hook, Run, Terms, parameters_of, total
from thinner.training.identity import Identity, Start
from thinner.training.labels import Loss, Task, label_loss
from thinner.training.layout import channels_last
from thinner.training.optimizer import Soap, default_rate
from thinner.training.options import TrainingOptions, TrainingSummary
from thinner.training.replicas import average_gradients
from thinner.training.stream import check_repeatable, derive_seed, endless
from thinner.training.zeros import keeping_zeros


class NonFiniteError(ThinnerError):
    """Training met NaN or infinity. `model` holds the last good weights."""

    def __init__(self, step: int, what: str, model: nn.Module) -> None:
        super().__init__(
            f"Training stopped at step {step}: {what} is not finite. Look for NaN in the data, or lower "
            "learning_rate. The last good weights are in this error's `model`."
        )
        self.step, self.model = step, model


def fit(
    model: nn.Module,
    data: Iterable[Any],
    options: TrainingOptions,
    *,
    hooks: Sequence[Hook] = (),
    loss: Loss | None = label_loss,
    score: Callable[[nn.Module], float] | None = None,
    may_undo: bool = True,
    held_out: Sequence[Batch] = (),
    train_mode: bool = True,
    origin: nn.Module | None = None,
) -> TrainingSummary:
    """Train `model` in place, on `loss` where batches have labels and on whatever the hooks add.

    With `score` (lower is better), the model ends with the weights that scored best, which with `may_undo`
    include those it started with. Rows equal to a row of `held_out` are not trained on. Without `train_mode`,
    dropout is off and BatchNorm uses its running statistics. A checkpoint knows a model that was derived from
    another by that `origin`.
    """
    check_repeatable(data, options.steps)
    model = unwrap(model)
    with ExitStack() as stack:
        start = Start.of(model, origin) if options.checkpoint else None
        if start:
            stack.enter_context(start.remembered(model))
        accelerator = stack.enter_context(private_accelerator(model, options.precision, options.accumulate))
        parameters = stack.enter_context(trainable(model))
        stack.enter_context(in_mode(model, training=train_mode))
        stack.enter_context(seeded(options.seed))
        build = options.optimizer or partial(Soap, lr=options.learning_rate or default_rate(model))
        hooks = keeping_zeros(model, hooks)
        run = stack.enter_context(Run(model, build(parameters), hooks, steps=options.steps))
        identity = Identity(start, run, data, held_out, loss, options) if start else None
        loop = _Loop(run, accelerator, Task(model, loss), Best(model, score, may_undo), options, identity)
        return loop.complete(
            endless(model, data, options.seed, held_out, identity.note_batch if identity else None)
        )


@contextmanager
def trainable(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """The parameters to train, with gradients on. A model frozen as a whole is thawed for the block."""
    with torch.inference_mode(False), torch.enable_grad(), freezing(model, ()):
        parameters = [p for p in model.parameters() if p.requires_grad]
        if not parameters:
            raise ThinnerError("The model has no floating-point parameter, so there is nothing to train.")
        try:
            yield parameters
        finally:
            model.zero_grad()


class _Loop:
    """One run, from its start or its checkpoint to its last step."""

    def __init__(
        self,
        run: Run,
        accelerator: Accelerator,
        task: Task,
        best: Best,
        options: TrainingOptions,
        identity: Identity | None,
    ) -> None:
        self.run, self.accelerator, self.task, self.best, self.options = run, accelerator, task, best, options
        self.model = run.model
        self.optimizer = accelerator.prepare_optimizer(run.optimizer)
        self.checkpoint = Checkpoint(options.checkpoint) if options.checkpoint else None
        self.identity = identity
        self.saved_at = time.monotonic()
        self.updating = False

    def complete(self, batches: Iterator[tuple[Batch, float]]) -> TrainingSummary:
        started, steps = time.monotonic(), self.options.steps
        first = self._resume(batches)
        self._validate(first)
        try:
            for step in track(range(first, steps), "Training"):
                self._step(step, list(islice(batches, self.options.accumulate)))
                self._validate(step + 1)
                if time.monotonic() - self.saved_at >= self.options.checkpoint_seconds:
                    self._save()
        except BaseException:
            if not self.updating:  # half an update is no state to resume from
                self._save()
            raise
        finally:
            self.best.restore()
        if self.options.keep_checkpoint:
            self._save()
        elif self.checkpoint:
            self.checkpoint.remove()
        return TrainingSummary(
            steps=steps,
            seconds=time.monotonic() - started,
            held_out_before=self.best.first,
            held_out_after=self.best.lowest,
            kept_step=self.best.step,
            resumed_from=first,
            precision=self.accelerator.mixed_precision,
        )

    def _step(self, step: int, batches: list[tuple[Batch, float]]) -> None:
        optimizers = [self.run.optimizer, *self.run.own_optimizers]
        factor = self.options.schedule(step, self.options.steps)
        for optimizer in optimizers:
            optimizer.zero_grad()
            for group in optimizer.param_groups:
                initial = group.setdefault("initial_lr", group["lr"])
                group["lr"] = initial * factor
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            with seeded(derive_seed(self.options.seed, step, distributed.world()[0])):
                terms = [self._backward(batch, weight) for batch, weight in batches]
            self._check(step, terms, self._gradient_norm())
            with uninterrupted(), seeded(derive_seed(self.options.seed, step)):
                self._update(step, factor)
        except BaseException:
            if self.run.step == step:  # the forward pass has already moved BatchNorm's statistics
                for buffer, value in buffers:
                    buffer.data.copy_(value)
            raise

    def _backward(self, batch: Batch, weight: float) -> Terms:
        batch = batch.to(device_of(self.model))
        batch = channels_last(batch) if self.options.channels_last else batch
        with self.accelerator.autocast():
            output, on_labels = self.task(batch)
            terms = self.run.terms(batch, output, on_labels)
        if self.identity:
            self.identity.note_loss(output, batch.labels, on_labels)
        loss = total(terms)
        if not loss.requires_grad:
            raise ThinnerError(
                "The loss depends on no trainable parameter. Unfreeze some, or freeze them all."
            )
        self.accelerator.backward(loss * weight)
        return {name: term.detach() for name, term in terms.items()}

    def _gradient_norm(self) -> Tensor:
        """Average the gradients over processes and clip them."""
        parameters = parameters_of(self.run.optimizer)
        average_gradients(parameters)
        self.accelerator.unscale_gradients(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad.to_dense() for p in parameters if p.grad is not None])
        if self.options.clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.options.clip_norm, norm)
        return norm

    def _check(self, step: int, terms: list[Terms], norm: Tensor) -> None:
        """Stop every process if any of them met NaN or infinity."""
        loss = torch.stack([total(part) for part in terms]).sum()
        distributed.all_reduce([loss])
        if not loss.isfinite():
            names = (name for part in terms for name, term in part.items() if not term.isfinite())
            what = next((f"the loss term {name!r}" for name in names), "the loss summed over processes")
            raise NonFiniteError(step + 1, what, self.model)
        if self.accelerator.scaler is None and not norm.isfinite():
            raise NonFiniteError(step + 1, f"the gradient of {' + '.join(terms[0])}", self.model)

    def _update(self, step: int, factor: float) -> None:
        self.updating = True
        self.optimizer.step()
        self.run.step = step + 1  # also when the float16 scaler skipped the step
        if self.identity:
            self.identity.note_step(factor)
        self.updating = False

    def _validate(self, done: int) -> None:
        steps, count = self.options.steps, self.options.validations
        if done * count // steps != (done - 1) * count // steps:
            self.best.consider(done)

    def _parts(self) -> dict[str, Any]:
        """Whatever has a state dict, hooks first, since they may add parameters to the rest."""
        parts = {"run": self.run, "model": self.model, "optimizer": self.run.optimizer, "best": self.best}
        optional = {"scaler": self.accelerator.scaler, "identity": self.identity}
        return parts | {name: part for name, part in optional.items() if part}

    def _resume(self, batches: Iterator[tuple[Batch, float]]) -> int:
        """Read the batches of the steps that a checkpoint has done, and load it if it is this run's."""
        if not (self.checkpoint and self.identity and (state := self.checkpoint.load())):
            return 0
        self.checkpoint.check(self.identity.differences_at_start(state["identity"]))
        for step in range(state["run"]["step"]):
            list(islice(batches, self.options.accumulate))
            self.identity.note_step(self.options.schedule(step, self.options.steps))
        self.checkpoint.check(
            self.identity.differences_so_far(state["identity"]) if distributed.is_main() else []
        )
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])
        return self.run.step

    def _save(self) -> None:
        if self.checkpoint:
            with uninterrupted():
                self.checkpoint.save({name: part.state_dict() for name, part in self._parts().items()})
        self.saved_at = time.monotonic()
