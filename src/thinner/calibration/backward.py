"""Taking the gradients of random projections of a model's output, which give its Fisher matrix.

That needs no labels, and works through models that were written for inference or to train only in part.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.overrides import TorchFunctionMode

from thinner.calibration.sample import some_of
from thinner.calibration.taps import Taps
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.errors import ThinnerError, brief
from thinner.core.nests import tensors_in
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import differentiating, evaluating, observing, seeded
from thinner.core.weights import check_finite_output
from thinner.graph.layers import Layer

_SIGN_ROWS = 256
_GUESSED_SHARE = 0.05
"""Where logits were only guessed, their plain values weigh this much too, in case they are not."""
K = TypeVar("K", bound=Hashable)

_SAMPLES = 96
_RUINED = 1e12
"""The damage that stands for outputs that are not finite."""


class Probe:
    """A source of directions v such that E[(v . dy)^2] is the damage of a small change dy, up to a factor."""

    def __init__(self, outputs: Outputs, selected: dict[str, Tensor]) -> None:
        self.outputs = outputs
        self.temperatures = {
            name: temperature(selected[name].detach())
            for name, kind in outputs.kinds.items()
            if kind == "logits"
        }

    def project(self, selected: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        """Return the sum of v . y over the selected outputs y, to call backward on."""
        for y in selected.values():
            check_finite_output(y)
        total = next(max(1, t.shape[:-1].numel()) for t in selected.values())
        weights, terms = self.outputs.weights(selected), []
        for name, y in selected.items():
            rows = y.reshape(-1, y.shape[-1]) if y.ndim and y.numel() else y.reshape(-1, 1)
            with torch.no_grad():
                if self.outputs.kinds[name] in ("scores", "boxes"):
                    v = _signs(rows, generator).view(y.shape).mul_((total * weights[name]).sqrt())
                else:
                    v = self._direction(name, y, rows, generator).mul_((total / max(len(rows), 1)) ** 0.5)
                    v = v.mul_(weights[name].reshape(-1, 1).sqrt()) if name in weights else v
            terms.append(torch.dot(v.flatten(), rows.flatten()))
        return torch.stack(terms).sum()

    def _direction(self, name: str, y: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
        if name not in self.temperatures:
            return self._along_values(name, y, rows, generator)
        # The covariance of v is diag(p) - p p^T, the Fisher matrix of the softened prediction p.
        p = (rows / self.temperatures[name]).softmax(-1)
        v = _signs(rows, generator).mul_(p.sqrt())
        # Softening shrinks a divergence about in proportion, which must not let boxes outweigh their classes.
        softening = self.temperatures[name] ** (0.5 if self.outputs.finds_objects else 1)
        v.addcmul_(p, v.sum(-1, keepdim=True), value=-1).div_(softening)
        if self.outputs.guessed:
            v.add_(self._along_values(name, y, rows, generator), alpha=_GUESSED_SHARE**0.5)
        return v

    def _along_values(self, name: str, y: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Draw random signs, each divided by the spread of its column."""
        weights = self.outputs.spreads[name].weights(y) / rows.shape[1]
        return _signs(rows, generator).view(y.shape).mul_(weights.sqrt()).view_as(rows)


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw random signs. Rows are reused under new signs, since a vocabulary makes drawing them all slow."""
    rows, width = like.shape
    table = torch.randint(2, (min(rows, _SIGN_ROWS), width), generator=generator, dtype=torch.int8) * 2 - 1
    flips = torch.randint(2, (rows, 1), generator=generator, dtype=torch.int8) * 2 - 1
    return (table[torch.arange(rows) % _SIGN_ROWS] * flips).to(like)


def temperature(logits: Tensor) -> float:
    """Return the least temperature at which the top class holds about half of what lies above chance.

    A classifier is so sure of its training data that its own Fisher matrix would rest on a few samples.
    """
    logits = logits.reshape(-1, logits.shape[-1])[:_SIGN_ROWS]
    goal = 0.5 + 0.5 / logits.shape[-1]
    candidates = (1.25**step for step in range(40))
    return next((t for t in candidates if (logits / t).softmax(-1).amax(-1).mean() <= goal), 1.0)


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
        weights: Collection[Tensor] = (),
        watch: Callable[[Layer, Tensor, Tensor], None] | None = None,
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
        own = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        found = self.gradients(batch, lambda ys: torch.stack([y.sum() for y in ys.values()]).sum(), own)
        return all(gradient is not None for gradient in found[len(own) :])


class _IgnoreDetach(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (Tensor.detach, torch.detach) and args[0].grad_fn:
            return args[0]
        with torch.enable_grad():
            return function(*args, **kwargs or {})


class Trial(NamedTuple):
    """A replacement to try: `output(x)` is what `module` would give for its first input x."""

    module: str
    output: Callable[[Tensor], Tensor]


def try_out(
    backward: Backward, trials: Mapping[K, Trial], batches: Sequence[Batch], seed: int
) -> dict[K, float]:
    """Estimate each trial's damage alone, to first order and unrepaired, in the unit of `Moments.damage`."""
    model, outputs, batches = backward.model, backward.outputs, some_of(batches, _SAMPLES)
    totals = [0.0] * len(trials)
    changed: dict[int, Tensor] = {}
    generator = torch.Generator().manual_seed(seed)

    def enter(index: int, trial: Trial, module: nn.Module, args: Any, kwargs: Any) -> None:
        changed[index] = trial.output(tensors_in((args, kwargs))[0].detach().clone()).detach()

    def leave(index: int, module: nn.Module, args: Any, output: Any) -> None:
        y = tensors_in(output)[0]
        if y.requires_grad and y.numel():
            y.register_hook(partial(weigh, index, changed.pop(index) - y.detach()))

    def weigh(index: int, change: Tensor, gradient: Tensor) -> None:
        totals[index] += float(_by_sample(change.float() * gradient, size).square().sum())

    with observing(model), differentiating(model, ()), seeded(seed), ExitStack() as hooks:
        probe = Probe(outputs, outputs.select(batches[0].run(model), batches[0]))
        for index, trial in enumerate(trials.values()):
            module = model.get_submodule(trial.module)
            before = partial(enter, index, trial)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, index)))
        for batch in track(batches if trials else [], "Trying changes"):
            size = batch.size
            backward.gradients(batch, partial(probe.project, generator=generator))
    samples = sum(batch.size for batch in batches)
    return {key: total / samples for key, total in zip(trials, broadcast(totals), strict=True)}


def measure_damage(
    original: nn.Module, changed: nn.Module, batches: Sequence[Batch], outputs: Outputs, seed: int
) -> float:
    """Run a changed model on a few samples, and return its damage in the unit of `Moments.damage`."""
    batches, generator = some_of(batches, _SAMPLES), torch.Generator().manual_seed(seed)
    total, probe = 0.0, None
    with observing(original), evaluating(changed), seeded(seed):
        for batch in batches:
            want, got = (outputs.select(batch.run(model), batch) for model in (original, changed))
            probe = probe or Probe(outputs, want)
            with torch.enable_grad():
                leaves = {name: y.detach().requires_grad_() for name, y in want.items()}
                directions = torch.autograd.grad(probe.project(leaves, generator), list(leaves.values()))
            pairs = zip(want, directions, strict=True)
            slopes = sum(_by_sample((got[name] - want[name]) * v, batch.size) for name, v in pairs)
            total += float(torch.as_tensor(slopes).square().sum().nan_to_num(_RUINED, _RUINED))
    return broadcast(total / sum(batch.size for batch in batches))


def _by_sample(values: Tensor, samples: int) -> Tensor:
    return values.reshape(samples if values.numel() % samples == 0 else 1, -1).sum(1)
