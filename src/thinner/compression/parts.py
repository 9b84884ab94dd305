"""The parts of a model that may shrink."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from thinner.compression.config import Rank
from thinner.core.errors import ThinnerError
from thinner.graph import Graph, Group
from thinner.graph.blocks import Block, find_blocks
from thinner.graph.edits.blocks import droppable
from thinner.graph.edits.replaceable import replaceable
from thinner.graph.edits.tables import shortenable
from thinner.graph.layers import Layer, find_layers
from thinner.graph.tables import Table, find_tables
from thinner.graph.zeros import sparse_weights
from thinner.transforms.lowrank import USUAL_FORMS, Factorization, TableRank

WAYS = ("channels", "rank", "blocks")


class Tie(NamedTuple):
    """Groups that must keep one width, of those that it `allows`."""

    groups: Sequence[Group]
    allows: Callable[[int], bool]


@dataclass(frozen=True)
class PrunableParts:
    """Groups to cut, layers to factorize in any of `forms`, and blocks to remove."""

    graph: Graph
    layers: Sequence[Layer]
    """All that can be fitted to data, in the order in which they run."""
    groups: Sequence[Group]
    factorable: Sequence[Layer]
    """Those of the layers that can be replaced, and then the tables of tokens."""
    blocks: Sequence[Block]
    forms: Sequence[type[Factorization]] = USUAL_FORMS
    round_to: int | None = None
    pays: Callable[[Layer, Rank], bool] | None = None
    """Narrows the factorizations on offer."""
    ties: Sequence[Tie] = ()

    @classmethod
    def of(
        cls,
        graph: Graph,
        ways: Collection[str] = WAYS,
        forms: Sequence[type[Factorization]] = USUAL_FORMS,
        round_to: int | None = None,
    ) -> Self:
        """All that verifies. A group counts only if it matters in eval mode, where its damage can be seen."""
        layers, evaluated = find_layers(graph), set(graph.traces[0].ops)
        groups = [group for group in graph.free if any(op in evaluated for op, _ in group.sinks)]
        blocks = droppable(graph, find_blocks(graph)) if "blocks" in ways else []
        factorable = replaceable(graph, layers) if "rank" in ways else []
        if "rank" in ways and TableRank in forms:
            outside = [t for t in find_tables(graph) if not any(b.holds(op) for b in blocks for op in t.ops)]
            factorable += shortenable(graph, outside)
        sparse = sparse_weights(graph.model)  # factors are dense, so they would fill the zeros in
        dense = [layer for layer in factorable if layer.weight not in sparse]
        if factorable and not dense and set(ways) == {"rank"}:
            raise ThinnerError(
                "The model is sparse, and factorizing its layers would fill in their zeros. Allow "
                "using='channels', or factorize first and sparsify afterwards."
            )
        return cls(graph, layers, groups if "channels" in ways else [], dense, blocks, forms, round_to)

    def forms_of(self, layer: Layer) -> list[type[Factorization]]:
        """The forms that a layer can take."""
        return [TableRank] if isinstance(layer, Table) else [f for f in self.forms if f.suits(layer.window)]
