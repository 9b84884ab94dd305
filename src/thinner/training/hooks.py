"""Training-time methods as hooks, and the object that drives them from any training loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.core.batches import Batch, read_batches
from thinner.core.errors import ThinnerError
from thinner.core.state import unwrap
from thinner.core.weights import is_finite
from thinner.training.replicas import average_gradients, copy_from_main

Terms: TypeAlias = dict[str, Tensor]
"""The named parts of a loss. Their sum is minimised."""

TASK = "task"
"""The name of the term that the labels give."""


class Hook:
    """A method that acts during training. Override what it needs; each default does nothing.

    >>> class Lasso(Hook):
    ...     def loss(self, batch, output, terms):
    ...         return terms | {"lasso": 0.01 * output.abs().mean()}
    >>> Lasso().loss(None, torch.ones(2), {})
    {'lasso': tensor(0.0100)}
    """

    optimizer: Optimizer | None = None
    """The optimizer of the hook's own parameters. The run averages their gradients, steps and saves it."""
    needs_labels: bool = False

    def setup(self, run: "Run") -> None:
        """Prepare, once, before the first step. New parameters of the model go into `run.optimizer`."""

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        """Add to, or replace, the terms so far. For further passes over the batch, call the model again."""
        return terms

    def after_backward(self) -> None:
        """Act when the gradients of a step are complete."""

    def after_step(self) -> None:
        """Act when the weights have been updated."""

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors and plain values from which the hook can resume."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state_dict`, after `setup` and before the model and the optimizers are loaded."""

    def finish(self) -> None:
        """Take off whatever the hook attached. This is called after an error too."""

    def __repr__(self) -> str:
        """Name the hook and its settings. A checkpoint resumes only under the same text."""
        return type(self).__name__


class Run:
    """Runs hooks inside your own training loop, by listening to the forward pass and the optimizer's step.

    Args:
        model: The model that the loop trains.
        optimizer: The model's optimizer.
        hooks: The methods to apply, such as a Distiller, a Pruner or a Sparsifier.
        steps: The number of optimizer steps that the loop will take.

    >>> model = nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with Run(model, optimizer, [Hook()], steps=2) as run:
    ...     run.loss(model(torch.ones(4)).square().sum()).backward()
    ...     optimizer.step()
    >>> run.progress
    0.5
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, hooks: Sequence[Hook], *, steps: int) -> None:
        if steps < 1:
            raise ThinnerError(f"steps must be the number of optimizer steps, at least 1; got {steps}.")
        self.model = unwrap(model)
        # Accelerate and Lightning wrap the optimizer that does the work.
        self.optimizer: Optimizer = getattr(optimizer, "optimizer", optimizer)
        self.hooks = list(hooks)
        self.steps = steps
        self.step = 0
        self._forward: tuple[tuple[Any, ...], dict[str, Any], Any] | None = None
        self._in_loss = False

        # A closure, so that a deep copy of the model neither copies the run nor reports to it.
        def remember(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if module is self.model and self.listening:
                self._forward = (args, kwargs, output)

        with ExitStack() as stack:
            for hook in self.hooks:
                hook.setup(self)
                stack.callback(hook.finish)
            stack.enter_context(self.model.register_forward_hook(remember, with_kwargs=True))
            stack.enter_context(self.optimizer.register_step_pre_hook(self._before_step))
            stack.enter_context(self.optimizer.register_step_post_hook(self._after_step))
            self._cleanup = stack.pop_all()
        copy_from_main(parameters_of(*self.own_optimizers))

    @property
    def progress(self) -> float:
        """The share of the steps that is done."""
        return min(self.step / self.steps, 1.0)

    @property
    def listening(self) -> bool:
        """Whether a forward pass now is a training pass, rather than validation or a hook's own."""
        return torch.is_grad_enabled() and not self._in_loss

    @property
    def own_optimizers(self) -> list[Optimizer]:
        """The optimizers of the hooks' own parameters."""
        return [hook.optimizer for hook in self.hooks if hook.optimizer]

    def loss(self, task: Tensor | None = None, *, labels: Any = None) -> Tensor:
        """Return the total loss of the model's last forward pass: `task`, plus what the hooks add."""
        if self._forward is None:
            raise ThinnerError(
                "The model has not run with gradients since the last loss. Call the model that the run "
                "was given, as model(x) rather than model.forward(x), before each loss."
            )
        args, kwargs, output = self._forward
        batch = Batch(args, kwargs) if args else next(read_batches(self.model, [kwargs]))
        batch = batch if labels is None else replace(batch, labels=labels)
        return total(self.terms(batch, output, task))

    def terms(self, batch: Batch, output: Any, task: Tensor | None) -> Terms:
        """Return the parts of the loss, after every hook has added its own."""
        terms = {} if task is None else {TASK: task}
        self._forward, self._in_loss = None, True
        try:
            for hook in self.hooks:
                terms = hook.loss(batch, output, terms)
        finally:
            self._in_loss = False
        if not terms:
            raise ThinnerError(
                "There is no loss to minimise. Pass data with labels, or a hook that adds one."
            )
        return terms

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the hooks, to save beside the model's and the optimizer's."""
        return {
            "step": self.step,
            "hooks": [hook.state_dict() for hook in self.hooks],
            "optimizers": [optimizer.state_dict() for optimizer in self.own_optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state_dict`."""
        self.step = state["step"]
        for hook, saved in zip(self.hooks, state["hooks"], strict=True):
            hook.load_state_dict(saved)
        for optimizer, saved in zip(self.own_optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def close(self) -> None:
        """Finish the hooks and stop listening."""
        self._forward = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Call `after_backward`. Under Lightning, that must wait until the step's closure has run."""
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._after_backward()

        def evaluate() -> Any:
            loss = closure()
            self._after_backward()
            return loss

        return args[:1], kwargs | {"closure": evaluate}

    def _after_backward(self) -> None:
        average_gradients(parameters_of(*self.own_optimizers))
        for hook in self.hooks:
            hook.after_backward()

    def _after_step(self, *_: Any) -> None:
        for optimizer in self.own_optimizers:
            # A float16 loss scaler overflows now and then, and knows only the model's optimizer.
            if all(is_finite(p.grad) for p in parameters_of(optimizer) if p.grad is not None):
                optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        for hook in self.hooks:
            hook.after_step()


def total(terms: Terms) -> Tensor:
    """Add up the terms of a loss."""
    first, *others = terms.values()
    return sum(others, first)


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """List every parameter that the optimizers update."""
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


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
