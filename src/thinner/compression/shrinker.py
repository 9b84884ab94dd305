"""Shrinking without training: calibrate once, then choose, build and refit a model for any budget."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from thinner.calibration.agreement import Agreement
from thinner.calibration.heads import find_heads, match_heads
from thinner.calibration.refit import Pair, refit
from thinner.calibration.sample import Sample
from thinner.compression.allocate import Array
from thinner.compression.choose import choose
from thinner.compression.parts import CORE, SLICING, Kind, PrunableParts
from thinner.compression.space import COARSE, FINE, SearchSpace, Variable
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError, brief
from thinner.core.outputs import Outputs
from thinner.core.products import fast_products
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.core.weights import device_of
from thinner.graph import Cut, Group
from thinner.graph.costs import Cost, Counted, count_macs
from thinner.graph.edits.plan import by_edits_only
from thinner.graph.layers import Layer, find_layers
from thinner.transforms.calibrator import Calibrator, least_damaged
from thinner.transforms.channels import kept_positions, removal_orders
from thinner.transforms.config import CompressionConfig, SlicedModel, name_of
from thinner.transforms.positions.base import Reference

_CLOSE = 0.005
"""If coarse sizes land further than this under the budget, fine ones are tried."""
_PROMISED = 0.0195
"""With fine sizes, a choice this close to the budget is preferred to any that is further under it."""
_WITHOUT_NORMED = 0.8
"""The share of all that could be removed, past which groups under a norm are cut as well."""


class BuiltModel(NamedTuple):
    """A model with all of a config's changes made."""

    model: nn.Module
    config: CompressionConfig
    pairs: list[Pair]
    """The layers from the first change onwards, each with the original's, for the refit."""


class RefittedModel(NamedTuple):
    """A model after the refit, and how it follows the original on the held-out samples."""

    model: nn.Module
    agreement: Agreement
    notes: list[str]
    damage_of_weights: float
    """The softened damage that it had with all its positions."""


@dataclass
class Shrinker:
    """The steps from a model's parts to a smaller model: `choose`, `slice`, `build` and `refit_if_better`."""

    parts: PrunableParts
    cost: Cost
    sample: Sample
    outputs: Outputs
    refit: bool = True
    """Whether the remaining weights may change to make up for what is removed."""
    shims: bool = True
    seed: int = 0
    scorer: Callable[[Sequence[Group]], dict[Group, Tensor]] | None = None
    """Scores the units of each group, if a pruning criterion is to order them."""
    wider: PrunableParts | None = None
    """More parts than may be used, which are calibrated too, so that the price of the limit can be told."""
    correction: float = 1.0
    """The factor on the predicted damage of every change to the weights."""

    def __post_init__(self) -> None:
        self.graph = self.parts.graph
        self.grids = (COARSE, FINE) if self.cost.step == 1 else (COARSE,)
        """The numbers of steps in a part's size that are tried, in turn."""

    @cached_property
    def floor(self) -> float:
        """The least share of the cost that can be reached."""
        return self.space(self.grids[-1]).floor()

    def aim_at(self, share: float) -> None:
        """Leave the groups under a norm alone if the lowest budget allows, as their damage is unsure."""

        def exact_only(parts: PrunableParts) -> PrunableParts:
            return parts.with_parts(channels=[group for group in parts["channels"] if group.exact])

        if all(group.exact for group in self.parts["channels"]):
            return
        exact = exact_only(self.parts)
        if 1 - share <= _WITHOUT_NORMED * (1 - SearchSpace(exact, self.cost).floor(dropped=())):
            self.parts, self.wider = exact, self.wider and exact_only(self.wider)
            self.floor = self.space(self.grids[-1]).floor()

    def discount(self, gains: Mapping[Kind, float]) -> None:
        """From now on, credit some kinds of option with only a share of the cost that they seem to save."""
        self.parts.gains.update(gains)
        self.floor = self.space(self.grids[-1]).floor()

    def varied(self, *, way: str | None = None, correction: float = 1.0) -> Self:
        """Return a shrinker with the same calibration that has a correction, and may use only one way."""
        other = copy(self)
        other.calibrator, other.correction, other.wider = self.calibrator, correction, None
        if way:
            other.parts = self.parts.with_parts(**{each: [] for each in self.parts.found if each != way})
            other.floor = other.space(self.grids[-1]).floor()
        return other

    @cached_property
    def calibrator(self) -> Calibrator:
        """What is known of the original from the data."""
        found, layers = (self.wider or self.parts).found, find_layers(self.graph)
        return Calibrator(
            self.graph, layers, found, self.sample, self.outputs, self.refit, self.seed, self.scorer
        )

    def space(self, steps: int = COARSE) -> SearchSpace:
        """Return the options as they stand. A group that has failed to verify is no longer among them."""
        return SearchSpace(self.parts, self.cost, steps)

    def calibrated(self, parts: PrunableParts) -> PrunableParts:
        """Return the parts whose damage can be predicted."""
        found = {way: parts.transform(way).calibrated(parts[way], self.calibrator) for way in parts.found}
        return parts.with_parts(**found)

    def choose(self, budget: float, parts: PrunableParts | None = None) -> CompressionConfig:
        """Return the config that does the least damage within a share of the cost."""
        return self._choose(budget, self.calibrated(parts or self.parts))

    def slice(self, choose: Callable[[], CompressionConfig]) -> SlicedModel:
        """Remove the channels and blocks of the config that `choose` gives, the least useful units first."""

        def order(group: Group) -> Tensor:
            return broadcast(removal_orders(self.calibrator)[group].order)

        return self.parts.slice(choose, order, shims=self.shims)

    def build(
        self, sliced: SlicedModel, budget: float | None = None, parts: PrunableParts | None = None
    ) -> BuiltModel:
        """Make the rest of a config's changes to a copy of the sliced model, fitted to the data.

        With a `budget`, the options of the other transforms are chosen again for what the slicing left. If
        the cut has spoilt options that the budget needs, all is chosen anew, among `parts` without those.
        """
        sliced = replace(sliced, model=clone(sliced.model))
        changed: dict[Layer, Layer | None] = {}

        def apply(ways: set[str]) -> None:
            for transform in self.parts.in_order(ways):
                with by_edits_only(sliced.model, transform.name), fast_products(device_of(sliced.model)):
                    successors = transform.apply_fitted(sliced, self.calibrator)
                for layer, successor in successors.items():
                    if changed.get(layer, layer) is not None:
                        changed[layer] = successor

        apply(sliced.config.options.keys() & SLICING)
        if budget is not None:
            parts = parts or self.parts
            left = parts.surviving(sliced.cut)
            try:
                sliced.config = self._choose_again(budget, sliced, left)
            except BudgetError:
                if self._count_options(left) == self._count_options(parts):
                    raise
                return self.build(self.slice(partial(self.choose, budget, left)), budget, left)
        apply(sliced.config.options.keys() - SLICING)
        others = sliced.config.options.keys() - CORE
        if budget is not None and others - self.parts.of_positions(others):
            self._check_count(sliced, budget)

        pairs = []
        for layer in dropwhile(lambda layer: layer not in changed, self.calibrator.layers):
            if successor := changed.get(layer, layer):
                pairs.append(Pair(layer, successor, kept_positions(sliced.cut, layer.outputs)))
        return BuiltModel(sliced.model, sliced.config, pairs)

    def refit_if_better(self, built: BuiltModel) -> RefittedModel:
        """Refit a copy by least squares, front to back, and go on with it if the held-out damage falls.

        The model then gets its config's fewer positions.
        """
        models, notes = [built.model], []
        if self.refit and built.pairs:
            refitted, backward = clone(built.model), self.calibrator.backward
            try:
                with fast_products(device_of(refitted)), self.calibrator.roughly():
                    trace = self.graph.traces[0]
                    refit(backward, refitted, built.pairs, trace, self.sample.fitting, self.seed)
                models.append(refitted)
            except RuntimeError as error:  # as when forward keeps one call's tensors on the module
                notes.append(f"The final refit was left out: batches cannot run in turns ({brief(error)}).")
        best = partial(least_damaged, self.graph.model, sample=self.sample, outputs=self.outputs)
        positions = self.parts.of_positions(built.config.options)
        if positions and positions == built.config.options.keys():
            return RefittedModel(*best(self._with_fewer_positions(built.model, built)), notes, 0.0)
        model, agreement = best(models)
        of_weights = agreement.softened
        if positions:
            model, agreement = best(self._with_fewer_positions(model, built))
        return RefittedModel(model, agreement, notes, of_weights)

    def _with_fewer_positions(self, model: nn.Module, built: BuiltModel) -> list[nn.Module]:
        """Return a copy with the config's positions and, if it has any heads, another with them matched."""
        model = self._shrink_positions(clone(model), built.config)
        successors = {pair.original: pair.small for pair in built.pairs}
        heads = find_heads(self.graph, self.calibrator.layers, self.outputs) if self.refit else {}
        heads = {name: successors.get(layer, layer) for name, layer in heads.items()}
        if not (heads := {name: layer for name, layer in heads.items() if layer.bias in model.state_dict()}):
            return [model]
        matched, reference = clone(model), self.calibrator.once(Reference)
        match_heads(matched, heads, reference.batches, reference.wanted, self.outputs)
        return [model, matched]

    def _shrink_positions(self, model: nn.Module, config: CompressionConfig) -> nn.Module:
        sliced = SlicedModel(config, model, Cut(self.graph, {}))
        for transform in self.parts.in_order(self.parts.of_positions(config.options)):
            for part, option in config[transform.name].items():
                transform.apply(sliced, part, option)
        return model

    def _choose_again(self, budget: float, sliced: SlicedModel, parts: PrunableParts) -> CompressionConfig:
        """Choose for a sliced model. With fewer positions, whose shares are estimates, count its MACs."""
        parts, config, aim = self.calibrated(parts), sliced.config, budget
        left = {
            way: [part for part in parts[way] if not config.drops(name_of(part))]
            for way in parts.found.keys() - SLICING
        }
        while True:
            config = parts.adjusted(self._choose(aim, parts.with_parts(**left), sliced), sliced.cut)
            if not parts.of_positions(config.options):
                return config
            _, kept = self._counted(parts.mock(replace(sliced, config=config)))
            if kept <= budget * (1 + 1e-9):
                return config
            aim = min(aim, self.space().share(config)) * budget / kept

    def _count_options(self, parts: PrunableParts) -> int:
        return sum(len(v.options) for v in SearchSpace(parts, self.cost, self.grids[-1]).variables)

    def _counted(self, model: nn.Module) -> tuple[str, float]:
        """Return the resource that a budget counts, and a model's share of it. Any other cost gives 0."""
        if not isinstance(self.cost, Counted) or len(self.cost.weights) > 1:
            return "", 0.0
        ((resource, rate),) = self.cost.weights.items()
        if resource == "macs":
            return resource, rate * count_macs(model, self.graph.batches[0])
        return resource, rate * sum(parameter.numel() for parameter in model.parameters())

    def _check_count(self, sliced: SlicedModel, budget: float) -> None:
        """Refuse a model that is over a budget of MACs or parameters, which its options' prices had met."""
        resource, kept = self._counted(
            self._shrink_positions(clone(sliced.model, share_weights=True), sliced.config)
        )
        if kept > budget * (1 + 1e-9):
            ways = " and ".join(map(repr, sorted(sliced.config.options.keys() - CORE)))
            raise BudgetError(
                f"{resource}={budget:g} was missed: with {ways}, the model keeps {kept:.3f}. A transform's "
                "cost_share must be what its apply leaves, and the shares of two on one layer must multiply."
            )

    def _choose(
        self, budget: float, parts: PrunableParts, sliced: SlicedModel | None = None
    ) -> CompressionConfig:
        """Choose among calibrated parts. The widths and blocks of a `sliced` model stand."""
        budget *= 1 + 1e-13  # an exact hit must not be lost to rounding
        widths, dropped = (sliced.config["channels"], sliced.config["blocks"]) if sliced else (None, {})
        removal = parts.transform("blocks")
        block_damage = {
            block: self.correction * float(np.sum(removal.damage(block, [True], self.calibrator)))
            for block in (dropped if sliced else parts["blocks"])
        }
        for steps in self.grids:
            space = SearchSpace(parts, self.cost, steps, widths)
            with fast_products(device_of(self.graph.model)):
                damage = {v: self._damage(v, sliced) for v in track(space.variables, "Predicting damage")}
            config = choose(
                space, damage, block_damage, budget, _PROMISED if steps == FINE else np.inf, dropped
            )
            if budget - _CLOSE <= space.share(config) <= budget:
                break
        if space.share(config) > budget:
            raise BudgetError(
                f"A budget of {budget:g} cannot be met: {space.floor():.3f} is the least that can."
            )
        return config

    def _damage(self, variable: Variable, sliced: SlicedModel | None) -> Array:
        """Return a row for each of the variable's parts, with the damage of each option."""
        transform, options = variable.transform, variable.options
        if transform.name == "channels":
            rows = [transform.damage(group, options, self.calibrator) for group in variable.parts]
            return self.correction * np.array(rows)
        if sliced:
            damage = transform.damage_after_cut(variable.part, options[1:], self.calibrator, sliced)
        else:
            damage = transform.damage(variable.part, options[1:], self.calibrator)
        return np.append(0.0, damage)[None] * (1 if transform.shrinks_positions else self.correction)
