"""Low-rank factorization as a transform: the forms and ranks on offer, their cost and their damage."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.core.progress import track
from thinner.graph import Cut, Graph
from thinner.graph.costs import Charge, Cost, Kernel, Length, Stage, Widths, kernels_along
from thinner.graph.edits import apply_edits
from thinner.graph.edits.substitutions import replaceable, shortenable
from thinner.graph.layers import Layer, Table, find_layers, find_tables
from thinner.graph.zeros import sparse_weights
from thinner.transforms.calibrator import Calibrator, tail_sums
from thinner.transforms.channels import kept_entries
from thinner.transforms.config import SlicedModel
from thinner.transforms.lowrank.factorize import analyse, blank, factorize
from thinner.transforms.lowrank.form import Factorization, Forms
from thinner.transforms.lowrank.separable import Separable
from thinner.transforms.lowrank.spatial import SpatialSplit
from thinner.transforms.lowrank.svd import LowRank, TableRank
from thinner.transforms.transform import TRANSFORMS, ChangedLayers, Pricing, SizeGrid, Transform


class Rank(NamedTuple):
    """One way to factorize a layer."""

    form: type[Factorization]
    rank: int


class LowRankFactorization(Transform[Layer, Rank]):
    """Replaces a layer, or a table of tokens, by thinner factors in one of `forms`."""

    name, by_default, order, writes_weights = "rank", True, 2, False

    def __init__(
        self, forms: Sequence[type[Factorization]] = (LowRank, SpatialSplit, Separable, TableRank)
    ) -> None:
        self.forms = forms

    def forms_of(self, layer: Layer) -> list[type[Factorization]]:
        """Return the forms that a layer can take."""
        return [TableRank] if isinstance(layer, Table) else [f for f in self.forms if f.suits(layer.window)]

    def find_parts(self, graph: Graph) -> list[Layer]:
        """Return the layers that can be replaced, and then the tables. Factors would fill in sparse ones."""
        layers = replaceable(graph, find_layers(graph))
        if TableRank in self.forms:
            layers += shortenable(graph, find_tables(graph))
        sparse = sparse_weights(graph.model)
        return [layer for layer in layers if layer.weight not in sparse]

    def check_alone(self, graph: Graph, found: Sequence[Layer]) -> None:
        """Refuse a model that has layers, none of which can be factorized in these forms."""
        if not found and sparse_weights(graph.model):
            raise ThinnerError(
                "The model is sparse, and factorizing its layers would fill in their zeros. Allow "
                "using='channels', or factorize first and sparsify afterwards."
            )
        if found and not any(map(self.forms_of, found)):
            raise ThinnerError(
                "This method factorizes dense convolutions that are larger than 1x1, and the model has none "
                "that can be replaced. Choose 'svd', which takes linear layers too."
            )

    def options(self, part: Layer, grid: SizeGrid) -> list[Rank]:
        options = []
        for form in self.forms_of(part):
            most = form.most(stage_of(part))
            step = grid.step(most * 2)
            options += [Rank(form, rank) for rank in range(most // step * step, 0, -step)]
        return options

    def pricing(
        self, part: Layer, options: Sequence[Rank], charges: Sequence[Charge], graph: Graph, cost: Cost
    ) -> Pricing:
        """Price the factors as a constant, plus a rate for each of the layer's inputs and outputs."""
        inputs, outputs = Length.of(graph, part.inputs), Length.of(graph, part.outputs)
        columns = [np.zeros((3, 1))]
        for form, alike in groupby(options, lambda option: option.form):
            ranks = [option.rank for option in alike]
            is_table = isinstance(part, Table)
            columns.append(
                _table_rates(part, ranks, charges, cost) if is_table else _rates(part, form, ranks, cost)
            )
        rates = np.hstack(columns)

        def cost_of(number: Any, unchanged: Any, widths: Widths) -> Any:
            fixed, per_input, per_output = rates[:, number]
            whole = np.where(number == 0, unchanged, 0.0)
            return whole + fixed + per_input * inputs(widths) + per_output * outputs(widths)

        return Pricing(list(inputs.slopes | outputs.slopes), cost_of)

    def nearest(self, options: Sequence[Rank], option: Rank) -> int | None:
        places = [place for place, other in enumerate(options) if other.form is option.form]
        return min(places, key=lambda place: abs(options[place].rank - option.rank), default=None)

    def calibrated(self, parts: Sequence[Layer], calibrator: Calibrator) -> list[Layer]:
        return [p for p in parts if p in calibrator.statistics.moments or p in calibrator.statistics.tables]

    def damage(self, part: Layer, options: Sequence[Rank], calibrator: Calibrator) -> list[float]:
        return calibrator.once(_analysis, part).damage(options)

    def damage_after_cut(
        self, part: Layer, options: Sequence[Rank], calibrator: Calibrator, sliced: SlicedModel
    ) -> list[float]:
        return _analysis_in(sliced, calibrator, part).damage(options)

    def adjusted(self, part: Layer, option: Rank, cut: Cut) -> Rank | None:
        return option if option.rank < option.form.full_rank(stage_of(part, cut)) else None

    def apply(self, sliced: SlicedModel, part: Layer, option: Rank) -> None:
        """Put in factors that hold noise."""
        old, generator = set(sliced.model.parameters()), torch.Generator().manual_seed(0)
        apply_edits(sliced.model, [blank(part, option.form.stages(stage_of(part, sliced.cut), option.rank))])
        for parameter in sliced.model.parameters():
            if parameter not in old:
                scale = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
                parameter.detach().copy_(torch.randn(parameter.shape, generator=generator) * scale)

    def apply_fitted(self, sliced: SlicedModel, calibrator: Calibrator) -> ChangedLayers:
        last_factors = {}
        for layer, (form, rank) in track(sliced.config[self.name].items(), "Factorizing"):
            forms = _analysis_in(sliced, calibrator, layer).forms()
            last_factors[layer] = factorize(sliced.model, layer, forms[form], rank)
        if any(isinstance(layer, Table) and layer.is_looked_up for layer in last_factors):
            return {layer: layer for layer in calibrator.layers} | last_factors  # all their inputs change
        return last_factors

    def describe(self, part: Layer, option: Rank) -> tuple[str, int, int]:
        return option.form.label, option.form.full_rank(stage_of(part)), option.rank


TRANSFORMS.add(LowRankFactorization.name, LowRankFactorization)


def stage_of(layer: Layer, cut: Cut | None = None) -> Stage:
    """Return the sizes of a layer, in the original or after a cut."""
    length = cut.length if cut else len
    return Stage(layer.window, length(layer.inputs), length(layer.outputs))


class _Analysis:
    """A layer's factorizations. They are larger than the layer, so a large model keeps only their damages."""

    def __init__(self, forms: Callable[[], Forms], *, keep: bool) -> None:
        self.forms = cache(forms) if keep else forms
        self._damage: dict[type[Factorization], Any] = {}

    def damage(self, options: Sequence[Rank]) -> list[float]:
        if missing := {form for form, _ in options} - self._damage.keys():
            forms = self.forms()
            self._damage |= {form: tail_sums(forms[form].lost) for form in missing}
        return [self._damage[form][min(rank, len(self._damage[form]) - 1)] for form, rank in options]


def _analysis(calibrator: Calibrator, layer: Layer) -> _Analysis:
    forms = partial(_forms, calibrator, layer, calibrator.graph.model, None)
    return _Analysis(forms, keep=calibrator.statistics.in_memory)


def _analysis_in(sliced: SlicedModel, calibrator: Calibrator, layer: Layer) -> _Analysis:
    if stage_of(layer, sliced.cut) == stage_of(layer):
        return calibrator.once(_analysis, layer)
    forms = partial(_forms, calibrator, layer, sliced.model, sliced.cut)
    return sliced.cache.setdefault((_Analysis, layer), _Analysis(forms, keep=calibrator.statistics.in_memory))


def _forms(calibrator: Calibrator, layer: Layer, model: nn.Module, cut: Cut | None) -> Forms:
    statistics = calibrator.statistics
    moments = statistics.tables[layer] if isinstance(layer, Table) else statistics.moments[layer]
    return analyse(model, layer, moments.of(*kept_entries(cut, layer)) if cut else moments)


def _rates(layer: Layer, form: type[Factorization], ranks: list[int], cost: Cost) -> np.ndarray:
    """Return, for each rank, the factors' cost as a constant and a slope for inputs and for outputs."""
    whole = stage_of(layer)
    widest = form.stages(whole, form.most(whole))
    sizes = np.array([[stage[1:3] for stage in form.stages(whole, rank)] for rank in ranks], float)
    costs = np.zeros((3, len(ranks)))  # as it is, with half of the inputs, with half of the outputs
    sizes = np.stack([sizes] * 3)
    sizes[1, :, 0, 0] /= 2
    sizes[2, :, -1, 1] /= 2
    for x in layer.reads:
        kernels = kernels_along(widest, Kernel.on(layer.window, x.shape).places)
        for index, (kernel, stage) in enumerate(zip(kernels, widest, strict=True)):
            surface = cost.surface(layer, kernel, stage.inputs, stage.outputs)
            costs += surface(sizes[:, :, index, 0], sizes[:, :, index, 1])
    slopes = 2 * (costs[0] - costs[1:]).clip(0)
    slopes *= np.minimum(1, costs[0] / (slopes.sum(0) + 1e-300))
    return np.stack([costs[0] - slopes.sum(0), slopes[0] / whole.inputs, slopes[1] / whole.outputs])


def _table_rates(table: Any, ranks: list[int], charges: Sequence[Charge], cost: Cost) -> np.ndarray:
    """Return a table's rates. Its own cost falls with the length of its rows, and each use gains a layer."""
    width, sizes = len(table.inputs), np.array(ranks, float)
    added = sum(
        cost.surface(use, Kernel.on(use.window, x.shape), width, width)(width, sizes)
        for use in table.uses
        for x in use.reads
    )
    return np.stack([sum(charge.at({}) for charge in charges) * sizes / width, added / width, 0 * sizes])
