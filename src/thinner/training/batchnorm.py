"""Updating BatchNorm's running statistics after a model has changed, or keeping them fixed."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.core.state import evaluating
from thinner.core.torch_private import AnyBatchNorm
from thinner.core.weights import at_least_float32
from thinner.training.hooks import Hook, Run


def match_batchnorm(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Set each BatchNorm's statistics to those of its input, and its scale and shift so that nothing changes.

    Train mode then computes what eval mode does. A layer without a trainable scale and shift is left alone.
    """
    sums = {
        module: module.weight.new_zeros(3, len(module.weight), dtype=torch.float64)
        for module in model.modules()
        if isinstance(module, AnyBatchNorm) and module.running_mean is not None and _is_trainable(module)
    }
    if not sums:
        return

    def accumulate(module: Any, args: tuple[Tensor, ...]) -> None:
        inputs = at_least_float32(args[0])
        variance, mean = torch.var_mean(inputs, dim=[0, *range(2, inputs.ndim)], correction=0)
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean.double().square()])
        sums[module] += moments * (inputs.numel() // len(mean))

    with evaluating(model), ExitStack() as stack:
        for module in sums:
            stack.enter_context(module.register_forward_pre_hook(accumulate))
        for _, batch in distributed.share(batches):
            batch.run(model)
        distributed.all_reduce(sums.values())
        for module, (count, first, second) in sums.items():
            if count[0] > 1:
                mean = first / count
                _set_statistics(module, mean, (second / count - mean.square()).clamp(min=0))


def _is_trainable(module: AnyBatchNorm) -> bool:
    return all(p is not None and p.requires_grad for p in (module.weight, module.bias))


def _set_statistics(module: Any, mean: Tensor, variance: Tensor) -> None:
    # A channel that was constant in this sample keeps its old variance, so that it is not magnified later.
    variance = torch.where(variance > 1e-6 * module.running_var, variance, module.running_var)
    slope = module.weight / (module.running_var.double() + module.eps).sqrt()
    module.bias += slope * (mean - module.running_mean)
    module.weight.copy_(slope * (variance + module.eps).sqrt())
    module.running_mean.copy_(mean)
    module.running_var.copy_(variance)


def recalibrate_batchnorm(model: nn.Module, batches: Sequence[Batch], spared: Collection[str] = ()) -> bool:
    """Measure BatchNorm's statistics anew, except the buffers in `spared`. Return whether there were any.

    Unlike `match_batchnorm` this changes the function: it undoes a drift in the size of the activations.
    """
    norms = {
        module: module.momentum
        for name, module in model.named_modules()
        if isinstance(module, AnyBatchNorm)
        and module.running_mean is not None
        and f"{name}.running_mean" not in spared
    }
    with evaluating(model):
        seen = 0
        for batch in batches:
            if not norms or batch.size < 2:
                continue
            seen += batch.size
            for module in norms:
                module.training, module.momentum = True, batch.size / seen
            batch.run(model)
        for module, momentum in norms.items():
            module.momentum = momentum
    return seen > 0


class FreezeNormStats(Hook):
    """Keeps in eval mode the modules whose buffers are named in `protected`."""

    def __init__(self, protected: Collection[str]) -> None:
        self.protected = protected

    def setup(self, run: Run) -> None:
        for name, _ in run.model.named_buffers():
            if name in self.protected:
                run.model.get_submodule(name.rpartition(".")[0]).training = False
