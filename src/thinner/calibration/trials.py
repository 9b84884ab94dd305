"""The damage of changes that the layers' moments cannot predict, in the same unit as those that they can."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from thinner.calibration.backward import Backward
from thinner.calibration.probe import Probe
from thinner.calibration.sample import some_of
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.nests import tensors_in
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import differentiating, evaluating, observing, seeded

K = TypeVar("K", bound=Hashable)

_SAMPLES = 96
_RUINED = 1e12
"""The damage that stands for outputs that are not finite."""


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
