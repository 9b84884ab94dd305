"""Approximate morphisms, which make a model cheaper and its function somewhat worse."""

from collections.abc import Callable, Sequence
from math import prod
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.calibration.moments import Moments
from thinner.calibration.sample import Sample
from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import Shrinker
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.core.torch_private import schema_of
from thinner.graph import Graph, Group
from thinner.graph.costs import Counted
from thinner.graph.edits.blocks import Block, find_blocks, is_sum, outermost
from thinner.graph.layers import Layer
from thinner.morphism.base import Morphism, MorphSite, factor_of, plain_layers, usable
from thinner.pruning import Evidence, score_groups
from thinner.registry import register
from thinner.transforms.channels import removal_orders
from thinner.transforms.config import CompressionConfig, SlicedModel
from thinner.transforms.lowrank import Rank, Separable, analyse, factorize, stage_of

LEMONADE = "Efficient Multi-objective Neural Architecture Search via Lamarckian Evolution, Elsken 2019"


@register("approx-morph", "morphism", paper=LEMONADE)
class ApproxMorph(Morphism):
    """Remove a layer or a block, prune a `share` of a layer's filters, or make a convolution separable.

    All other weights are inherited, and with `steps` the child is distilled from its parent. The paper
    prunes at random and starts new layers from noise. Here, given data, the filters that do the least damage
    go, and the layers that follow are refitted by least squares, as in `compress`. Without data, those with
    the least L1 norm go. A separable layer is fitted to the old one, and has a 1x1 layer in front as well,
    whose width is such that a `share` of the MACs go. A skip connection is a sum inside the model's own
    code, so what goes is the branch beside it.
    """

    how: Literal["prune", "remove", "separable"] = "prune"
    share: float = Field(default=0.5, gt=0, lt=1)
    shims: bool = True

    exact: ClassVar[bool] = False

    def sites(self, graph: Graph) -> list[MorphSite]:
        if self.how == "prune":
            streams = _residual_streams(graph)
            return [
                MorphSite.of_group(group, risky=group in streams or not group.exact) for group in graph.groups
            ]
        if self.how == "remove":
            return _removable(graph)
        return [
            MorphSite([layer.name], layer, refusal or self._why_inseparable(graph, layer))
            for layer, refusal in plain_layers(graph).items()
        ]

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        scores = score_groups("l1-norm", Evidence(graph), list(self._config(sites)["channels"]))
        sliced = self._sliced(graph, sites, lambda group: scores[group].argsort(stable=True))
        for layer, (form, rank) in sliced.config["rank"].items():
            forms = analyse(sliced.model, layer, _white_noise(layer.matrix(graph.model)))
            factorize(sliced.model, layer, forms[form], rank)
        return sliced.model

    def sketch(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        return PrunableParts(graph).mock(self._sliced(graph, sites, lambda group: torch.arange(group.width)))

    def fit(self, graph: Graph, sites: Sequence[MorphSite], sample: Sample, outputs: Outputs) -> nn.Module:
        offered = {way: list(chosen) for way, chosen in self._config(sites).options.items()}
        parts = PrunableParts(graph, offered)
        shrinker = Shrinker(parts, Counted(graph, "params"), sample, outputs, shims=self.shims)
        calibrated = {part for found in shrinker.calibrated(parts).found.values() for part in found}
        for site in usable(sites):
            if self.how != "remove" and site.part not in calibrated:
                site.refusal = "no output that counts depends on it"
        sliced = self._sliced(graph, sites, lambda group: removal_orders(shrinker.calibrator)[group].order)
        return shrinker.refit_if_better(shrinker.build(sliced)).model

    def _config(self, sites: Sequence[MorphSite]) -> CompressionConfig:
        parts = [site.part for site in usable(sites)]
        if self.how == "prune":
            widths = {group: group.width - max(1, int(self.share * group.width)) for group in parts}
            return CompressionConfig({"channels": widths})
        if self.how == "remove":
            blocks = outermost([block for block in parts if not block.frozen])
            return CompressionConfig({"blocks": dict.fromkeys(blocks, True)})
        return CompressionConfig({"rank": {layer: Rank(Separable, self._rank(layer)) for layer in parts}})

    def _sliced(
        self, graph: Graph, sites: Sequence[MorphSite], order: Callable[[Group], Tensor]
    ) -> SlicedModel:
        """Return the model after the cut or the removal, and refuse the sites where that does not verify."""
        sliced = PrunableParts(graph).slice(lambda: self._config(sites), order, shims=self.shims)
        for site in usable(sites):
            if self.how == "prune":
                site.refusal = str(site.part.frozen or "")
            elif self.how == "remove" and site.part.frozen:
                site.refusal = "the model does not run soundly without it"
        return sliced

    def _rank(self, layer: Layer) -> int:
        """Return the rank that saves `share` of the MACs. The first factor runs before any stride."""
        whole = stage_of(layer)
        each = Separable.weights(whole, 1) + whole.inputs * (prod(layer.window.stride) - 1)
        return int((1 - self.share) * whole.weights / each)

    def _why_inseparable(self, graph: Graph, layer: Layer) -> str:
        if factor_of(graph, layer).groups > 1 or not Separable.suits(layer.window):
            return "only a dense convolution larger than 1x1 gains from it"
        return "" if self._rank(layer) else "it has too few weights to lose such a share"


def _residual_streams(graph: Graph) -> set[Group]:
    sums = (op.outputs[0] for op in graph.traces[0].ops if is_sum(op))
    return {group for value in sums for axis in graph.axes[value] for group in graph.groups_on(axis)}


def _removable(graph: Graph) -> list[MorphSite]:
    """List blocks and single layers. A layer is risky: those after it get inputs that they never saw."""
    sites = {block.name: MorphSite([block.name], block) for block in find_blocks(graph)}
    for layer, refusal in plain_layers(graph).items():
        block = Block(layer.name, passes=True, ops=range(layer.ops[0].index, layer.ops[0].index + 1))
        if layer.name not in sites:
            sites[layer.name] = MorphSite([layer.name], block, refusal or _why_needed(layer), risky=True)
    return list(sites.values())


def _why_needed(layer: Layer) -> str:
    if any(op.inputs[0].shape != op.outputs[0].shape for op in layer.ops):
        return "its output has another shape than its input"
    readers = [reader for op in layer.ops for reader in op.outputs[0].readers]
    overwritten = any(schema_of(reader.function).is_mutable for reader in readers)
    return "an in-place op would then overwrite its input" if overwritten else ""


def _white_noise(weight: Tensor) -> Moments:
    """Return the moments under which the damage is the plain distance between two weights."""
    like = weight.new_zeros(weight.shape[1], dtype=torch.promote_types(weight.dtype, torch.float32))
    return Moments(like, *(like.new_ones(side).diag() for side in reversed(weight.shape)))
