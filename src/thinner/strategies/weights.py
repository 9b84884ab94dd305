"""Moving weights between a cut model and tensors of the original's shapes, and ranking units by them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from thinner.core.weights import named_tensors
from thinner.graph import Cut, Graph, Group, Member
from thinner.pruning.units import unit_rows

Weights: TypeAlias = Mapping[str, Tensor]
Scores: TypeAlias = Mapping[Group, Tensor]
"""For each group, a score for each unit. The lowest goes first."""


def magnitudes(
    graph: Graph,
    groups: Iterable[Group],
    members: Callable[[Graph, Group], Sequence[Member]],
    power: int,
    weights: Weights | None = None,
) -> dict[Group, Tensor]:
    """Return the L1 or L2 norm of each unit's `filters` or `outlets`."""
    weights = weights or named_tensors(graph.model)
    return {group: unit_rows(members(graph, group), weights).norm(power, dim=1).cpu() for group in groups}


def load_kept(weights: Weights, small: nn.Module, cut: Cut) -> None:
    """Give a cut model its part of the weights."""
    for name, tensor, index in _places(small, cut):
        tensor.copy_(weights[name].detach()[index])


def with_zeros(small: nn.Module, cut: Cut) -> dict[str, Tensor]:
    """Return a cut model's weights in the original's shapes, with zeros for what has gone."""
    weights = {name: tensor.detach().clone() for name, tensor in named_tensors(cut.graph.model).items()}
    for name, tensor, index in _places(small, cut):
        weights[name].zero_()[index] = tensor
    return weights


def _places(small: nn.Module, cut: Cut) -> Iterator[tuple[str, Tensor, Any]]:
    for name, tensor in named_tensors(small).items():
        if name in cut.graph.tensors and tensor.is_floating_point():
            kept = (np.arange(len(a)) if (k := cut.kept(a)) is None else k for a in cut.graph.tensors[name])
            yield name, tensor.detach(), tuple(map(torch.as_tensor, np.ix_(*kept)))
