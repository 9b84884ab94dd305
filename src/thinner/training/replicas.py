"""Keeping the processes' copies of a model equal.

DistributedDataParallel fixes its parameters when it is built, whereas hooks bring their own, add
more in mid-run and leave some without a gradient for a whole stage.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from thinner.core import distributed


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Give every process the main process's values."""
    if distributed.world()[1] > 1:
        for tensor in tensors:
            value = tensor.detach().contiguous()
            dist.broadcast(value, src=0)
            tensor.data.copy_(value)


def true_everywhere(fact: bool) -> bool:
    """Tell whether a fact holds in every process."""
    facts = [fact] * distributed.world()[1]
    if len(facts) > 1:
        dist.all_gather_object(facts, fact)
    return all(facts)


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Average gradients over the processes, in one message. A parameter that none used keeps None."""
    size = distributed.world()[1]
    if size == 1 or not parameters:
        return
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    used = gradients[0].new_tensor([p.grad is not None for p in parameters])
    message = torch.cat([used, *(gradient.flatten() for gradient in gradients)]) / size
    distributed.all_reduce([message])
    used, *means = message.split([len(used), *(p.numel() for p in parameters)])
    for parameter, gradient, mean, share in zip(parameters, gradients, means, used.tolist(), strict=True):
        parameter.grad = gradient.copy_(mean.view(gradient.shape)) if share else None
