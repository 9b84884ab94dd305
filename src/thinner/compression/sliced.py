"""A design's cut and removed blocks, carried out and verified. Nothing here needs data."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from thinner.compression.config import CompressionConfig
from thinner.core.state import clone
from thinner.graph import Cut, Graph, Group
from thinner.graph.cost.kernels import Stage
from thinner.graph.edits import apply_edits, cut_safely
from thinner.graph.edits.blocks import drop, droppable
from thinner.graph.layers import Layer
from thinner.transforms.lowrank import blank


@dataclass(frozen=True)
class SlicedModel:
    """A model with the design's widths and blocks, whose layers are neither repaired nor factorized yet."""

    design: CompressionConfig
    model: nn.Module
    cut: Cut

    @classmethod
    def of(
        cls,
        graph: Graph,
        plan: Callable[[], CompressionConfig],
        order: Callable[[Group], Tensor] = lambda group: torch.arange(group.width),
        *,
        shims: bool = True,
    ) -> "SlicedModel":
        """Remove each group's first units in `order`. If a part has to be frozen, `plan` is asked again."""
        design = CompressionConfig()

        def choose() -> Cut:
            nonlocal design
            design = plan()
            widths = {g: width for g, width in design.widths.items() if width < g.width and not g.frozen}
            return Cut(graph, {group: order(group)[: group.width - width] for group, width in widths.items()})

        while True:
            model, cut = cut_safely(graph, choose, shims=shims)
            if drop(model, design.dropped, graph.runs):
                return cls(within_ranks(design, cut), model, cut)
            culprits = [block for block in design.dropped if not droppable(graph, [block])]
            for block in culprits or design.dropped:
                assert not block.frozen, "a plan leaves frozen blocks alone"
                block.frozen = True

    def stage(self, layer: Layer) -> Stage:
        """A layer as the cut leaves it."""
        return _stage(layer, self.cut)

    def mock(self) -> nn.Module:
        """A model that takes as long as the finished one will, with noise for its factors."""
        model, generator = clone(self.model, share_weights=True), torch.Generator().manual_seed(0)
        ranks, old = self.design.ranks, set(model.parameters())
        apply_edits(
            model, [blank(layer, f.stages(self.stage(layer), rank)) for layer, (f, rank) in ranks.items()]
        )
        for parameter in [parameter for parameter in model.parameters() if parameter not in old]:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.detach().copy_(noise * (parameter[0].numel() ** -0.5 if noise.ndim > 1 else 0.1))
        return model


def within_ranks(design: CompressionConfig, cut: Cut) -> CompressionConfig:
    """The design without the factorizations whose rank the cut has brought their layers down to."""
    idle = {
        layer for layer, (form, rank) in design.ranks.items() if rank >= form.full_rank(_stage(layer, cut))
    }
    return replace(
        design,
        ranks={layer: rank for layer, rank in design.ranks.items() if layer not in idle},
        damage={part: damage for part, damage in design.damage.items() if part not in idle},
    )


def _stage(layer: Layer, cut: Cut) -> Stage:
    return Stage(layer.window, cut.length(layer.inputs), cut.length(layer.outputs))
