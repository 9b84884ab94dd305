"""Building a supernet: a copy of a model that can be switched to run on slices of its weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from thinner.core.distributed import broadcast
from thinner.core.errors import ThinnerError, brief
from thinner.core.nests import walk
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.torch_private import AnyBatchNorm
from thinner.core.weights import named_tensors
from thinner.elastic.subnets import switch_of
from thinner.graph import Axis, Cut, Graph, Group, Reason
from thinner.graph.coupling import owner
from thinner.graph.edits import apply_edits, cut_safely, plan_of
from thinner.graph.edits.blocks import Block, drop, outermost
from thinner.graph.edits.plan import MakeElastic
from thinner.graph.edits.primitives import Drop, SetSize, as_size
from thinner.nn.rescale import Rescale
from thinner.nn.switch import Follower, Layout, Switch
from thinner.strategies.context import Scores
from thinner.transforms.kernel_size import Conv

Orders: TypeAlias = Mapping[Group, Tensor]
"""For each place in a group, the unit that moves there."""
Choices: TypeAlias = Mapping[Group, Sequence[int]]
"""The widths that each group can take, largest first."""
Followers: TypeAlias = dict[tuple[str, str], list[Axis | None]]
"""For a module's attribute, the axis that each of its numbers follows."""

_FEWEST_TRIALS, _MOST_TRIALS = 2, 8
Stage = dict[Block, Drop]
"""The blocks that a stage can run without, the last first to go, with the edits that drop them."""


class TrialCut(NamedTuple):
    """A verified cut of the trailing units, and the sizes that it set."""

    model: nn.Module
    cut: Cut
    sizes: dict[tuple[str, str], list[int]]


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
        followers, trial = _find_followers(graph, choices)
        choices = {group: sizes for group, sizes in choices.items() if not group.frozen}
        layout = _layout(graph, choices, followers)
        _check_switching(graph, layout, list(choices), trial)
        layout = replace(
            layout,
            norms=find_norms(graph.model, graph.protected),
            listed=list(listed),
            private=private,
            kernels={conv.name: list(conv.sizes) for conv in convs},
            resolutions=list(resolutions),
        )
        by_score = {
            group: broadcast(scores[group].argsort(descending=True, stable=True)) for group in choices
        }
        orders = harmless(graph, by_score)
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


def _check_switching(graph: Graph, layout: Layout, groups: list[Group], trial: TrialCut) -> None:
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


def reorder(tensors: Mapping[str, Tensor], orders: Orders) -> None:
    """Move the units within a model's tensors."""
    for group, order in orders.items():
        for member in group.members:
            tensor = tensors[member.tensor].detach()
            places = torch.as_tensor(member.positions, device=tensor.device)
            moved = tensor.index_select(member.axis, places[order.to(tensor.device)].flatten())
            tensor.index_copy_(member.axis, places.flatten(), moved)


def harmless(graph: Graph, orders: Orders) -> dict[Group, Tensor]:
    """Return those orders that are seen to preserve the model's outputs, found by halving the list."""
    want = outputs_on(graph.model, graph.batches)

    def passing(groups: list[Group]) -> list[Group]:
        model = clone(graph.model)
        reorder(named_tensors(model), {group: orders[group] for group in groups})
        if same_outputs(outputs_on(model, graph.batches), want):
            return groups
        half = len(groups) // 2
        return passing(groups[:half]) + passing(groups[half:]) if half else []

    return {group: orders[group] for group in passing(list(orders))}


def _find_followers(graph: Graph, choices: Choices) -> tuple[Followers, TrialCut]:
    """Return the attributes that follow the widths, such as `groups` or a count of heads, and the last trial.

    A few trial cuts are made and verified. Each size that they change must be in proportion to one axis.
    A group is frozen if it needs a shim, or if it changes a size that follows no axis.
    """
    random, trials = np.random.default_rng(0), list[TrialCut]()
    while True:
        # Later trials leave some groups whole, which tells apart even those that have two widths.
        skip = 1 if len(trials) < _FEWEST_TRIALS else 0
        trials.append(_trial_cut(graph, {g: random.choice(sizes[skip:]) for g, sizes in choices.items()}))
        options = {key: _axes_in_proportion(graph, key, trials) for trial in trials for key in trial.sizes}
        unsure = [key for key, found in options.items() if any(len(axes) != 1 for axes in found)]
        lost = [key for key in unsure if len(trials) >= _MOST_TRIALS or not all(options[key])]
        for module, attribute in lost:
            axes = [axis for candidates in _candidate_axes(graph, module) for axis in candidates]
            for group in {group for axis in axes for group in graph.groups_on(axis)}:
                group.frozen = group.frozen or Reason(f"{attribute} follows no one width", module=module)
        if lost:
            trials.clear()
        elif len(trials) >= _FEWEST_TRIALS and not unsure:
            return {key: [axes[0] for axes in found] for key, found in options.items()}, trials[-1]


def _trial_cut(graph: Graph, widths: Mapping[Group, int]) -> TrialCut:
    def choose() -> Cut:
        removed = {group: np.arange(n, group.width) for group, n in widths.items() if not group.frozen}
        return Cut(graph, removed)

    model, cut = cut_safely(graph, choose, shims=False)
    edits = plan_of(model).edits[len(plan_of(graph.model).edits) :]
    sizes = {(edit.module, edit.attribute): _numbers(edit.new) for edit in edits if isinstance(edit, SetSize)}
    return TrialCut(model, cut, sizes)


def _axes_in_proportion(
    graph: Graph, key: tuple[str, str], trials: list[TrialCut]
) -> list[list[Axis | None]]:
    """For each number in an attribute, find the distinct axes that kept its share in every trial."""
    olds = _numbers(as_size(getattr(graph.model.get_submodule(key[0]), key[1])))

    def fitting(index: int) -> list[Axis | None]:
        old, news = olds[index], [(trial.cut, trial.sizes.get(key, olds)[index]) for trial in trials]
        if all(new == old for _, new in news):
            return [None]
        for axes in _candidate_axes(graph, key[0]):
            found = [axis for axis in axes if all(cut.length(axis) * old == n * len(axis) for cut, n in news)]
            if found:
                return list({_shares_of_groups(graph, axis): axis for axis in found}.values())
        return []

    return list(map(fitting, range(len(olds))))


def _candidate_axes(graph: Graph, module: str) -> Iterator[list[Axis]]:
    """Yield candidate axes: of the module's tensors, of all that its code sees, and of each group's part."""
    yield [axis for name, axes in graph.tensors.items() if owner(name) == module for axis in axes]
    calls = [(trace, call) for trace in graph.traces for call in trace.calls if call.module == module]
    seen = [axis for trace, call in calls for value in trace.visible(call) for axis in graph.axes[value]]
    yield seen
    members = (group.members[0] for group in dict.fromkeys(g for a in seen for g in graph.groups_on(a)))
    yield [graph.tensors[m.tensor][m.axis][m.positions[:, 0]] for m in members]


def _shares_of_groups(graph: Graph, axis: Axis) -> frozenset[tuple[Group, float]]:
    return frozenset((g, round(k / len(axis), 12)) for g, k in graph.groups_on(axis).items() if not g.frozen)


def _numbers(size: int | list[int] | None) -> list[int]:
    return [size] if isinstance(size, int) else size or []


def find_stages(graph: Graph, blocks: Sequence[Block]) -> list[Stage]:
    """Return the later half of each run of residual blocks. A like block just before the run counts too."""
    named = {block.name: block for block in outermost(blocks) if block.passes and not block.frozen}
    runs = []
    for parent in dict.fromkeys(map(owner, named)):
        children = [*graph.model.get_submodule(parent).named_children()]
        found = [named.get(f"{parent}.{key}".removeprefix(".")) for key, _ in children]
        for _, run in groupby(enumerate(found), lambda item: item[1] is None):
            if places := [(index, block) for index, block in run if block]:
                first = places[0][0]
                has_like_before = first > 0 and type(children[first - 1][1]) is type(children[first][1])
                ordered = sorted((block for _, block in places), key=lambda block: block.ops.start)
                optional = (len(ordered) + has_like_before) // 2
                runs.append(ordered[len(ordered) - optional :])
    twin = clone(graph.model, share_weights=True)
    if not drop(twin, [block for run in runs for block in run], graph.runs):
        return []
    edits = {edit.module: edit for edit in plan_of(twin).edits if isinstance(edit, Drop)}
    return [{block: edits[block.name] for block in run} for run in runs if run]


def find_resolutions(graph: Graph, scales: Iterable[float]) -> list[float]:
    """Return the scales at which the model takes the example's images, with outputs of the same shapes."""
    example, found = graph.batches[0], []

    def shapes(model: nn.Module) -> dict[str, Any]:
        return {name: tensor.shape for name, tensor in walk(outputs_on(model, [example]))}

    if not any(tensor.ndim == 4 and tensor.is_floating_point() for tensor in example.tensors):
        return []
    for scale in scales:
        twin = clone(graph.model, share_weights=True)
        twin.register_forward_pre_hook(Rescale(scale), with_kwargs=True)
        with suppress(Exception):  # the model needs its own size
            if shapes(twin) == shapes(graph.model):
                found.append(scale)
    return found


def find_norms(model: nn.Module, protected: Iterable[str] = ()) -> list[str]:
    """Return the BatchNorm layers that keep statistics, and that may change."""
    owners = set(map(owner, protected))
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, AnyBatchNorm))
    return [name for name, norm in norms if norm.running_mean is not None and name not in owners]
