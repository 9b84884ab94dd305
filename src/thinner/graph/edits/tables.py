"""Giving a table of tokens shorter rows, and proving that the model takes them."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.ties import Ties
from thinner.graph import Graph
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import FactorizeTable
from thinner.graph.tables import Table


def set_table(model: nn.Module, weight: str, basis: Tensor, rows: Tensor) -> None:
    """Replace the table, in place and in all its uses, by the product of `rows` and `basis`."""
    holders = Ties(model).holders(model.get_parameter(weight))
    apply_edits(model, [FactorizeTable(weight=weight, rank=len(basis))])
    for name, table in holders.items():
        first, second = model.get_submodule(name).children()
        linear = second if first is table else first
        linear.get_parameter("weight").detach().copy_(basis.T if first is table else basis)
        table.get_parameter("weight").detach().copy_(rows)


def shortenable(graph: Graph, tables: Sequence[Table]) -> list[Table]:
    """The tables whose features can be reversed and doubled, and put back by the basis, with no effect."""
    want = outputs_on(graph.model, graph.runs) if tables else []
    passed = []
    for table in tables:
        twin, rows = clone(graph.model, share_weights=True), table.matrix(graph.model)
        with suppress(Exception):  # other code reads the table, or its module does more than look up
            set_table(twin, table.weight, torch.eye(rows.shape[1]).flip(0) / 2, 2 * rows.flip(1))
            if same_outputs(outputs_on(twin, graph.runs), want):
                passed.append(table)
    return passed
