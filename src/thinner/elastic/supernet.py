"""Building a supernet: a copy of a model that can be switched to run on slices of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from thinner.core.distributed import broadcast
from thinner.core.errors import ThinnerError, brief
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.weights import named_tensors
from thinner.elastic.followers import Choices, Followers, TrialCut, find_followers
from thinner.elastic.parts import Stage, find_norms
from thinner.elastic.sorting import harmless, reorder
from thinner.elastic.subnets import switch_of
from thinner.graph import Axis, Graph, Group
from thinner.graph.edits import apply_edits
from thinner.graph.edits.plan import MakeElastic
from thinner.nn.switch import Follower, Layout, Switch
from thinner.strategies.weights import Scores
from thinner.transforms.kernel_size import Conv


@dataclass(frozen=True)
class Supernet:
    """An elastic copy of a graph's model, with its most important units first."""

    model: nn.Module
    orders: dict[Group, Tensor]
    """For each elastic group, the original's unit at each place."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        choices: Choices,
        scores: Scores,
        *,
        listed: Sequence[float] = (),
        private: bool = False,
        stages: Sequence[Stage] = (),
        convs: Sequence[Conv] = (),
        resolutions: Sequence[float] = (),
    ) -> Self:
        """Sort the units by `scores` and install a switch. A group that cannot be switched stays whole."""
        choices = {group: sizes for group, sizes in choices.items() if len(sizes) > 1}
        followers, trial = find_followers(graph, choices)
        choices = {group: sizes for group, sizes in choices.items() if not group.frozen}
        layout = _layout(graph, choices, followers)
        _check(graph, layout, list(choices), trial)
        layout = replace(
            layout,
            norms=find_norms(graph.model, graph.protected),
            listed=list(listed),
            private=private,
            kernels={conv.name: list(conv.sizes) for conv in convs},
            resolutions=list(resolutions),
        )
        orders = harmless(
            graph, {g: broadcast(scores[g].argsort(descending=True, stable=True)) for g in choices}
        )
        model = clone(graph.model)
        reorder(named_tensors(model), orders)
        apply_edits(model, [MakeElastic(layout=layout, stages=[list(stage.values()) for stage in stages])])
        return cls(model, {group: orders.get(group, torch.arange(group.width)) for group in choices})

    @property
    def switch(self) -> Switch:
        """The controller that runs the model as one of its subnets."""
        return switch_of(self.model)

    @property
    def scores(self) -> Scores:
        """A score for each of the original's units, higher for those that come first."""
        return {group: -order.argsort() for group, order in self.orders.items()}

    def weights(self) -> dict[str, Tensor]:
        """Return a copy of the tensors, with the units in the original's order."""
        tensors = {name: tensor.detach().clone() for name, tensor in named_tensors(self.model).items()}
        reorder(tensors, {group: order.argsort() for group, order in self.orders.items()})
        return tensors


def _layout(graph: Graph, choices: Choices, followers: Followers) -> Layout:
    """Return the layout of the elastic widths, with no elastic kernels, norms or resolutions yet."""
    number = np.full(sum(group.width for group in graph.groups) + 1, -1)
    units = [unit for group in choices for unit in range(group.start, group.start + group.width)]
    number[units] = np.arange(len(units))
    axes: dict[tuple[int, ...], int] = {}

    def index(axis: Axis | None) -> int | None:
        if axis is None or choices.keys().isdisjoint(graph.groups_on(axis)):
            return None
        return axes.setdefault(tuple(number[graph.units(axis)].tolist()), len(axes))

    tensors = {name: list(map(index, row)) for name, row in graph.tensors.items()}
    sizes = [Follower(*key, list(map(index, row))) for key, row in followers.items()]
    return Layout(
        groups={group.name: list(map(int, widths)) for group, widths in choices.items()},
        axes=list(map(list, axes)),
        tensors={name: row for name, row in tensors.items() if any(axis is not None for axis in row)},
        followers=sizes,
        norms=[],
        listed=[],
        private=False,
        kernels={},
        resolutions=[],
    )


def _check(graph: Graph, layout: Layout, groups: list[Group], trial: TrialCut) -> None:
    """Check that the model, switched to a verified cut's widths, gives the outputs of that cut."""
    switch = Switch(clone(graph.model, share_weights=True), layout, [])
    widths = tuple(group.width - len(trial.cut.removed.get(group, ())) for group in groups)
    switch.active, why = switch.whole._replace(widths=widths), "its outputs differ from a real cut's"
    try:
        if same_outputs(outputs_on(switch.model, graph.batches), outputs_on(trial.model, graph.batches)):
            return
    except Exception as error:
        why = brief(error)
    raise ThinnerError(
        f"The model cannot run on slices of its weights ({why}). Pass ignore= for the modules that keep "
        "copies of their weights or sizes, or compress it to each size without an elastic method."
    )
