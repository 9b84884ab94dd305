"""Criteria that look at activations."""

import torch
from torch import Tensor

from thinner.graph import Group
from thinner.pruning.evidence import Evidence
from thinner.registry import register


@register("apoz", "criterion", paper="Network Trimming, Hu 2016", needs=("data",))
def apoz(group: Group, evidence: Evidence) -> Tensor:
    """One minus the share of zeros after a unit's ReLU, over all examples and positions.

    Negative values count as zeros, which extends the paper to GELU, SiLU and groups with no activation.
    """
    return evidence.activity(group)


@register("entropy", "criterion", paper="An Entropy-based Pruning Method, Luo 2017", needs=("data",))
def entropy(group: Group, evidence: Evidence, *, bins: int = 32) -> Tensor:
    """The entropy, across examples, of a unit's mean activation.

    The bins span each unit's own range. A group that is active in several places gets their mean.
    """
    return torch.stack([_entropy(means, bins) for means in evidence.activations(group)]).mean(0)


def _entropy(values: Tensor, bins: int) -> Tensor:
    low, high = values.aminmax(dim=0)
    span = high - low
    varies = span > 16 * torch.finfo(values.dtype).eps * high.abs()  # by more than rounding
    index = torch.where(varies, (values - low) / span * bins, 0).long().clamp(0, bins - 1)
    counts = torch.zeros(bins, values.shape[1]).double()
    counts.scatter_add_(0, index, torch.ones_like(index).double())
    return torch.special.entr(counts / len(values)).sum(0)
