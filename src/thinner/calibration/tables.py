"""The moments of a table of tokens, for all its uses together.

Changing row v by d_v does the damage sum_v w_v d_v A d_v^T, so G is the diagonal w. Where the table scores
tokens, A is the second moment of its inputs; where it is looked up, that of the gradient at its output.
Both uses stress the frequent tokens, so they share one w and their matrices add up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from thinner.calibration.moments import Gram, Moments
from thinner.core.distributed import all_reduce
from thinner.core.linalg import damp, definite
from thinner.graph.layers import Layer

_EVEN = 0.1
"""The share of w that all tokens get alike, since the sample misses most of the rare ones."""


class TableSums:
    """The sums behind each table's A and w."""

    def __init__(self, model: nn.Module, tables: Sequence[Layer], samples: int) -> None:
        self.samples = samples
        self.features = {table: Gram(len(table.inputs), table.matrix(model)) for table in tables}
        self.tokens = {
            table: table.matrix(model).new_zeros(2, len(table.outputs), dtype=torch.float64)
            for table in tables
        }

    def observe(self, table: Layer, x: Tensor, g: Tensor) -> None:
        """Take in one use: its input, and the gradient at its output."""
        g = g.reshape(-1, g.shape[-1]).to(torch.promote_types(g.dtype, torch.float32))
        scored, looked_up = self.tokens[table]
        if x.is_floating_point():
            scored += g.norm(dim=0).square()
            rows = x.reshape(len(g), -1) * g.norm(dim=1, keepdim=True)
        else:
            looked_up.index_put_((x.flatten().long(),), g.norm(dim=1).square().double(), accumulate=True)
            rows = g
        self.features[table].add(rows, 1 / self.samples)

    def finish(self) -> dict[Layer, Moments]:
        """The moments of the tables on which anything depends."""
        all_reduce(
            [*self.tokens.values(), *(tensor for gram in self.features.values() for tensor in gram.sums)]
        )
        moments = {}
        for table, gram in self.features.items():
            if shares := [use / use.sum() for use in self.tokens[table] if use.sum() > 0]:
                weights = (1 - _EVEN) * torch.stack(shares).mean(0) + _EVEN / len(table.outputs)
                mean, matrix = gram.scatter(centred=False)
                moments[table] = Moments(mean, definite(damp(matrix, 0.01, 1e-3)), weights.to(matrix))
        return moments
