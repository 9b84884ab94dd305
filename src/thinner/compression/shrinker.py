"""Shrinking without training: calibrate once, then design and build a model for any budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinner.calibration.backward import Backward
from thinner.calibration.consumers import columns_of, consumers
from thinner.calibration.refit import Pair
from thinner.calibration.refit.sparse import closest_on
from thinner.calibration.sample import Sample
from thinner.calibration.statistics import Statistics, gather
from thinner.calibration.trials import Trial, try_out
from thinner.compression.allocate import Array
from thinner.compression.analysis import Analysis, tails
from thinner.compression.choose import choose
from thinner.compression.config import CompressionConfig
from thinner.compression.parts import PrunableParts
from thinner.compression.sliced import SlicedModel, within_ranks
from thinner.compression.space import FINEST, ROUND, SearchSpace
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import clone, differentiating, evaluating, sandbox
from thinner.graph import Axis, Cut, Group
from thinner.graph.blocks import Block
from thinner.graph.cost.budgets import Cost
from thinner.graph.layers import Layer
from thinner.graph.tables import Table
from thinner.graph.zeros import sparse_weights
from thinner.nn import Bypass
from thinner.pruning.channels import RemovalOrder, removal_orders
from thinner.pruning.surgeon import compensate
from thinner.transforms.lowrank import Forms, analyse, factorize

_CLOSE = 0.005
"""If round sizes land further than this under the budget, finer ones are tried."""
_PROMISED = 0.0195
"""With the finest sizes, a choice this close to the budget is preferred to any that is further under it."""
_COMFORT = 0.8
"""The share of all that could be removed, past which groups under a norm are cut as well."""


@dataclass
class Shrunk:
    """A model that meets a budget, and how it came about."""

    model: nn.Module
    cut: Cut
    design: CompressionConfig
    pairs: list[Pair]
    """The layers from the first change onwards, for refitting."""


@dataclass
class Shrinker:
    """The steps from a menu to a smaller model."""

    menu: PrunableParts
    cost: Cost
    sample: Sample
    outputs: Outputs
    repaired: bool = True
    """Whether the layers that lose inputs make up for them."""
    shims: bool = True
    seed: int = 0
    scorer: Callable[[Sequence[Group]], dict[Group, Tensor]] | None = None
    """Orders the units in each group, if a criterion is to."""
    wider: PrunableParts | None = None
    """A menu that holds the first, to calibrate on too, so that the two can be compared."""

    def __post_init__(self) -> None:
        self.graph = self.menu.graph
        self.grains = (ROUND, FINEST) if self.cost.step == 1 else (ROUND,)
        self.floor = self.space(self.grains[-1]).floor()
        """The least share of the cost that can be reached."""

    def aim_at(self, share: float) -> None:
        """Leave the groups under a norm alone if the lowest budget allows, as their damage is unsure."""
        exact = replace(self.menu, groups=[group for group in self.menu.groups if group.exact])
        if exact != self.menu and 1 - share <= _COMFORT * (
            1 - SearchSpace(exact, self.cost).floor(dropped=())
        ):
            self.menu = exact
            self.wider = self.wider and replace(self.wider, groups=[g for g in self.wider.groups if g.exact])
            self.floor = self.space(self.grains[-1]).floor()

    def space(self, grain: int = ROUND) -> SearchSpace:
        """The options as they stand. A group that has failed to verify is no longer among them."""
        return SearchSpace(self.menu, self.cost, grain)

    def design(self, budget: float, menu: PrunableParts | None = None) -> CompressionConfig:
        """The sizes that do the least damage within a budget."""
        return self._choose(budget, self.forms, menu or self.menu)

    def outline(self, plan: Callable[[], CompressionConfig]) -> SlicedModel:
        """Carry out a design's cut, least important units first."""
        return SlicedModel.of(
            self.graph, plan, lambda group: broadcast(self.removal_orders[group].order), shims=self.shims
        )

    def build(self, outline: SlicedModel, budget: float | None = None) -> Shrunk:
        """Make up for the cut, and factorize. With a budget, ranks are chosen again for what the cut left."""
        model, cut, design = clone(outline.model), outline.cut, outline.design
        for layer in track(self.statistics.moments, "Repairing layers"):
            if self.repaired and not design.drops(layer.name) and _is_cut(cut, layer.inputs):
                self._repair(model, layer, cut)
        forms = {
            layer: self._analysis(model, layer, cut)
            if _is_cut(cut, layer.inputs) or _is_cut(cut, layer.outputs)
            else whole
            for layer, whole in self.forms.items()
            if not design.drops(layer.name)
        }
        if budget is not None:
            design = within_ranks(self._choose(budget, forms, self.menu, settled=design), cut)
        last = {
            layer: factorize(model, layer, forms[layer].forms()[form], rank)
            for layer, (form, rank) in track(design.ranks.items(), "Factorizing")
        }
        return Shrunk(model, cut, design, self._pairs(cut, design, last))

    @cached_property
    def backward(self) -> Backward:
        """How to take gradients through the original."""
        model = self.graph.model
        with sandbox(model), evaluating(model), differentiating(model, ()):
            return Backward.suited(model, self.menu.layers, self.outputs, self.sample.example)

    @cached_property
    def statistics(self) -> Statistics:
        """One pass over the fitting samples."""
        menu, fitted = self.wider or self.menu, consumers(self.graph, self.menu.layers)
        read = {layer for group in menu.groups for layer, _ in fitted.get(group, ())}
        return gather(
            self.graph.model,
            [
                layer
                for layer in dict.fromkeys([*menu.layers, *menu.factorable])
                if layer in read or layer in menu.factorable
            ],
            self.sample.fitting,
            self.outputs,
            gated=[group for group in menu.groups if group not in fitted or not group.exact],
            seed=self.seed,
            backward=self.backward,
        )

    @cached_property
    def removal_orders(self) -> dict[Group, RemovalOrder]:
        """The order in which each group's units go."""
        groups = (self.wider or self.menu).groups
        scores = self.scorer(groups) if self.scorer else None
        return removal_orders(self.graph, groups, self.statistics, scores=scores, repaired=self.repaired)

    @cached_property
    def forms(self) -> dict[Layer, Analysis]:
        """The factorizations of the original's layers."""
        known = {*self.statistics.moments, *self.statistics.tables}
        layers = [layer for layer in (self.wider or self.menu).factorable if layer in known]
        return {layer: self._analysis(self.graph.model, layer) for layer in layers}

    @cached_property
    def removal(self) -> dict[Block, float]:
        """The damage of removing each block."""
        blocks = (self.wider or self.menu).blocks
        trials = {block: Trial(block.name, Bypass(block.passes, None)) for block in blocks}
        return try_out(self.backward, trials, self.sample.fitting, self.seed)

    @cached_property
    def _sparse(self) -> set[str]:
        return sparse_weights(self.graph.model)

    def _choose(
        self,
        budget: float,
        forms: Mapping[Layer, Analysis],
        menu: PrunableParts,
        settled: CompressionConfig | None = None,
    ) -> CompressionConfig:
        """With `settled`, its widths and blocks stand."""
        budget *= 1 + 1e-13  # an exact hit must not be lost to rounding
        groups = [group for group in menu.groups if group in self.removal_orders]
        menu = replace(menu, groups=groups, factorable=[layer for layer in menu.factorable if layer in forms])
        removal = {block: self.removal[block] for block in (settled.dropped if settled else menu.blocks)}
        for grain in self.grains:
            space, slack = SearchSpace(menu, self.cost, grain), _PROMISED if grain == FINEST else np.inf
            if settled:
                space.widths |= {group: np.array([settled.widths[group]]) for group in space.widths}
            dropped = settled.dropped if settled else ()
            design = choose(space, self._damage(space, forms), removal, budget, slack, dropped)
            if budget - _CLOSE <= space.share(design) <= budget:
                break
        if space.share(design) > budget:
            raise BudgetError(
                f"A budget of {budget:g} cannot be met: {space.floor():.3f} is the least that can."
            )
        cuts = {group: float(self._lost(group)[width]) for group, width in design.widths.items()}
        return replace(design, damage={**design.damage, **cuts})  # a tie's is shared out among its groups

    def _lost(self, group: Group) -> Array:
        """Entry n is the damage of keeping n units."""
        return tails(self.removal_orders[group].damage.flip(0))

    def _damage(self, space: SearchSpace, forms: Mapping[Layer, Analysis]) -> dict[Any, Array]:
        """The damage of each option of each part."""
        damage: dict[Any, Array] = {leader: np.zeros(len(widths)) for leader, widths in space.widths.items()}
        for group, leader in space.leader.items():
            damage[leader] += self._lost(group)[space.widths[leader]]
        for layer, options in track(space.ranks.items(), "Analysing ranks"):
            lost = forms[layer].damage({option.form for option in options if option})
            damage[layer] = np.array(
                [lost[o.form][min(o.rank, len(lost[o.form]) - 1)] if o else 0.0 for o in options]
            )
        return damage

    def _analysis(self, model: nn.Module, layer: Layer, cut: Cut | None = None) -> Analysis:
        """Of the layer as it is in `model`, which has had the cut."""
        return Analysis(
            partial(_analysed, self.statistics, model, layer, cut), keep=self.statistics.in_memory
        )

    def _repair(self, model: nn.Module, layer: Layer, cut: Cut) -> None:
        """Let a sliced layer make up for its lost inputs."""
        whole, (rows, columns) = self.statistics.moments[layer], _left(cut, layer)
        before = layer.matrix(self.graph.model)[rows].to(whole.mean)
        after = compensate(before, whole.inputs, columns.to(before.device))
        if layer.weight in self._sparse:
            left = before[:, columns]
            after = closest_on(left != 0, after, whole.inputs[columns][:, columns], start=left)
        layer.set_matrix(model, after)
        layer.shift(model, before @ whole.mean - after @ whole.mean[columns])

    def _pairs(self, cut: Cut, design: CompressionConfig, last: Mapping[Layer, Layer]) -> list[Pair]:
        layers, embedded = self.menu.layers, any(isinstance(t, Table) and t.is_looked_up for t in last)
        changed = [
            embedded or layer in last or _is_cut(cut, layer.inputs) or design.drops(layer.name)
            for layer in layers
        ]
        return [
            Pair(layer, last.get(layer, layer), _kept(cut, layer.outputs))
            for layer in (layers[changed.index(True) :] if any(changed) else [])
            if not design.drops(layer.name)
        ]


def _is_cut(cut: Cut, axis: Axis) -> bool:
    return cut.kept(axis) is not None


def _kept(cut: Cut, axis: Axis) -> Tensor:
    kept = cut.kept(axis)
    return torch.arange(len(axis)) if kept is None else torch.as_tensor(kept)


def _left(cut: Cut, layer: Layer) -> tuple[Tensor, Tensor]:
    """The rows and columns of a layer's matrix that survive."""
    return _kept(cut, layer.outputs), columns_of(layer, _kept(cut, layer.inputs))


def _analysed(statistics: Statistics, model: nn.Module, layer: Layer, cut: Cut | None) -> Forms:
    moments = (statistics.tables if isinstance(layer, Table) else statistics.moments)[layer]
    return analyse(model, layer, moments.of(*_left(cut, layer)) if cut else moments)
