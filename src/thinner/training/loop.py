"""The training loop: steps, mixed precision, validation on held-out data, and checkpoints."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.layout import channels_last
from thinner.core.products import fast_products
from thinner.core.progress import track
from thinner.core.state import drop_caches, evaluating, freezing, in_mode, seeded, unwrap
from thinner.core.weights import device_of, named_tensors
from thinner.graph.zeros import sparse_weights
from thinner.training.checkpoint import Checkpoint, InitialModel, uninterrupted
from thinner.training.hooks import Hook, KeepZeros, Run, Terms, parameters_of, total
from thinner.training.labels import Loss, Task, label_loss
from thinner.training.optimizer import Soap, default_rate
from thinner.training.options import MixedPrecision, TrainingOptions, TrainingSummary
from thinner.training.replicas import average_gradients, copy_from_main
from thinner.training.stream import check_repeatable, derive_seed, endless

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class NonFiniteError(ThinnerError):
    """Raised when training meets NaN or infinity. Its `model` holds the last good weights."""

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
    vary: Callable[[Batch], Batch] | None = None,
) -> TrainingSummary:
    """Train `model` in place, on `loss` where batches have labels and on whatever the hooks add.

    Args:
        model: Any module. If all its parameters are frozen, all are trained.
        data: Batches of inputs or of (inputs, labels), read for as many passes as the steps take.
        options: The number of steps, the optimizer, the checkpoint and so on.
        hooks: Methods that add loss terms or act between the steps.
        loss: `loss(output, labels)`. None ignores the labels.
        score: A held-out score, lower being better. The model ends with the weights that scored best.
        may_undo: Whether the weights before the first step compete for the best score.
        held_out: Batches whose rows are skipped wherever they appear in `data`.
        train_mode: Whether dropout is on and BatchNorm uses each batch's statistics.
        origin: The model that this one was derived from, by which a checkpoint recognises the run.
        vary: Changes a batch whose samples have all been trained on before.

    >>> fit(nn.Linear(4, 1), [(torch.randn(8, 4), torch.randn(8, 1))], TrainingOptions(steps=5)).steps
    5
    """
    check_repeatable(data, options.steps)
    model = unwrap(model)
    with ExitStack() as stack:
        start = InitialModel.of(model, origin) if options.checkpoint else None
        if start:
            stack.enter_context(start.remembered(model))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(freezing(model, ()))  # thaws a model that is frozen as a whole
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not parameters:
            raise ThinnerError("The model has no floating-point parameter, so there is nothing to train.")
        stack.callback(model.zero_grad)
        stack.enter_context(in_mode(model, training=train_mode))
        stack.enter_context(seeded(options.seed))
        build = options.optimizer or partial(Soap, lr=options.learning_rate or default_rate(model))
        sparse = sorted(sparse_weights(model))
        hooks = [*hooks, KeepZeros(sparse)] if sparse else hooks
        run = stack.enter_context(Run(model, build(parameters), hooks, steps=options.steps))
        checkpoint = Checkpoint(start, run, data, held_out, loss, options) if start else None
        note = checkpoint.note_batch if checkpoint else None
        batches = endless(model, data, options.seed, held_out, note, vary)
        stack.enter_context(fast_products(device_of(model)))
        best = BestWeights(model, score, may_undo)
        return _Loop(run, Task(model, loss), best, options, checkpoint).complete(batches)


def _choose_precision(model: nn.Module, wanted: MixedPrecision) -> MixedPrecision:
    """Resolve "auto" to 16 bits for a float32 model on a GPU with tensor cores, the only place they pay."""
    device = device_of(model)
    if wanted != "auto":
        return "no" if wanted == "fp16" and device.type == "cpu" else wanted
    if device.type != "cuda" or any(p.dtype != torch.float32 for p in model.parameters()):
        return "no"
    generation = torch.cuda.get_device_capability(device)[0]
    if generation < 7:
        return "no"
    return "fp16" if generation == 7 else "bf16"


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


class _Loop:
    """One run, from its start or its checkpoint to its last step."""

    def __init__(
        self, run: Run, task: Task, best: BestWeights, options: TrainingOptions, checkpoint: Checkpoint | None
    ) -> None:
        self.run, self.task, self.best, self.options, self.checkpoint = run, task, best, options, checkpoint
        self.model, self.device = run.model, device_of(run.model)
        self.precision = _choose_precision(run.model, options.precision)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.saved_at = time.monotonic()
        self.updating = False

    def complete(self, batches: Iterator[tuple[Batch, float]]) -> TrainingSummary:
        started, steps = time.monotonic(), self.options.steps
        if self.checkpoint:
            self.checkpoint.resume(self._parts(), batches)
        first = self.run.step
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
            self.checkpoint.file.remove()
        return TrainingSummary(
            steps=steps,
            seconds=time.monotonic() - started,
            held_out_before=self.best.first,
            held_out_after=self.best.lowest,
            kept_step=self.best.step,
            resumed_from=first,
            precision=self.precision,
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
            self._check_finite(step, terms, self._reduce_gradients())
            with uninterrupted(), seeded(derive_seed(self.options.seed, step)):
                self._update(step, factor)
        except BaseException:
            if self.run.step == step:  # the forward pass has already moved BatchNorm's statistics
                for buffer, value in buffers:
                    buffer.data.copy_(value)
            raise

    def _backward(self, batch: Batch, weight: float) -> Terms:
        batch = batch.to(self.device)
        batch = channels_last(batch) if self.options.channels_last else batch
        dtype = _AUTOCAST_TYPES.get(self.precision)
        with torch.autocast(self.device.type, dtype) if dtype else nullcontext():
            output, on_labels = self.task(batch)
            terms = self.run.terms(batch, output, on_labels)
        if self.checkpoint:
            self.checkpoint.note_loss(output, batch.labels, on_labels)
        loss = total(terms)
        if not loss.requires_grad:
            raise ThinnerError(
                "The loss depends on no trainable parameter. Unfreeze some, or freeze them all."
            )
        self.scaler.scale(loss * weight / self.options.accumulate).backward()
        return {name: term.detach() for name, term in terms.items()}

    def _reduce_gradients(self) -> Tensor:
        """Average the gradients over the processes, clip them, and return their norm before clipping."""
        parameters = parameters_of(self.run.optimizer)
        average_gradients(parameters)
        self.scaler.unscale_(self.run.optimizer)
        norm = nn.utils.get_total_norm([p.grad.to_dense() for p in parameters if p.grad is not None])
        if self.options.clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.options.clip_norm, norm)
        return norm

    def _check_finite(self, step: int, terms: list[Terms], norm: Tensor) -> None:
        """Stop every process if any of them met NaN or infinity."""
        loss = torch.stack([total(part) for part in terms]).sum()
        distributed.all_reduce([loss])
        if not loss.isfinite():
            names = (name for part in terms for name, term in part.items() if not term.isfinite())
            what = next((f"the loss term {name!r}" for name in names), "the loss summed over processes")
            raise NonFiniteError(step + 1, what, self.model)
        if not norm.isfinite() and not self.scaler.is_enabled():  # the scaler skips such a step
            raise NonFiniteError(step + 1, f"the gradient of {' + '.join(terms[0])}", self.model)

    def _update(self, step: int, factor: float) -> None:
        self.updating = True
        self.scaler.step(self.run.optimizer)
        self.scaler.update()
        self.run.step = step + 1  # also when the float16 scaler skipped the step
        if self.checkpoint:
            self.checkpoint.note_step(factor)
        self.updating = False

    def _validate(self, done: int) -> None:
        steps, count = self.options.steps, self.options.validations
        if done * count // steps != (done - 1) * count // steps:
            self.best.consider(done)

    def _parts(self) -> dict[str, Any]:
        """List what a checkpoint holds. Hooks come first, since they may add parameters to the rest."""
        parts = {"run": self.run, "model": self.model, "optimizer": self.run.optimizer, "best": self.best}
        return parts | {"scaler": self.scaler} if self.scaler.is_enabled() else parts

    def _save(self) -> None:
        if self.checkpoint:
            self.checkpoint.save(self._parts())
        self.saved_at = time.monotonic()
