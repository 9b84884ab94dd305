"""Layers that hold their matrix as the bytes of a served file, and decode it as they run."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.errors import DataError
from thinner.nn.weight_formats import FORMATS, WeightFormat, row_bytes

_AT_ONCE = 2**19
"""So many weights are decoded at a time, which then stay in the processor's cache."""


class Packed(nn.Module):
    """A matrix in one of the `FORMATS`. Its rows are the outputs, or the tokens.

    With a `vocabulary`, the rows stand for some of so many tokens, which the buffer `tokens` lists in order.
    """

    bias: nn.Parameter | None
    tokens: Tensor | None

    def __init__(self, format: str, rows: int, columns: int, vocabulary: int | None, **where: Any) -> None:
        super().__init__()
        self.format_name, self.rows, self.columns, self.vocabulary = format, rows, columns, vocabulary
        blocks = torch.empty(rows, row_bytes(self.format, columns), dtype=torch.uint8, **where)
        self.blocks = nn.Parameter(blocks, requires_grad=False)
        self.register_buffer("tokens", torch.arange(rows, **where) if vocabulary else None)

    @property
    def format(self) -> WeightFormat:
        return FORMATS[self.format_name]

    def extra_repr(self) -> str:
        return f"{self.rows} x {self.columns}, {self.format_name}"


class PackedLinear(Packed):
    """A linear layer. A token that has no row gets a logit of minus infinity."""

    def forward(self, x: Tensor) -> Tensor:
        parts = self.blocks.split(max(1, _AT_ONCE // self.columns))
        y = torch.cat([F.linear(x, self.format.decode(part).to(x.dtype)) for part in parts], -1)
        y = y if self.bias is None else y + self.bias
        if self.tokens is None:
            return y
        return y.new_full((*y.shape[:-1], self.vocabulary or 0), -torch.inf).index_copy(-1, self.tokens, y)


class PackedTable(Packed):
    """An embedding, whose vectors are in float32."""

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids.flatten()
        if self.tokens is not None:
            if not torch.isin(rows, self.tokens).all():
                raise DataError(
                    "The text has a token that was cut from the vocabulary. Run the GGUF file, whose "
                    "tokenizer spells any text with the tokens that are left."
                )
            rows = torch.searchsorted(self.tokens, rows)
        return self.format.decode(self.blocks[rows]).view(*ids.shape, -1)
