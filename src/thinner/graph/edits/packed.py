"""The edit that puts a layer with packed weights in the place of a linear layer or an embedding."""

from typing import Literal, Self

from pydantic import model_validator
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.graph.edits.base import Length, Strict, tensor_at
from thinner.nn.packed import PackedLinear, PackedTable
from thinner.nn.weight_formats import FORMATS


class Pack(Strict):
    """Replace a layer by one in a weight format, which may be narrower. Its weights are yet to be set."""

    edit: Literal["pack"] = "pack"
    module: str
    format: str
    rows: Length
    columns: Length
    vocabulary: Length | None = None
    """The original's number of tokens, if the rows stand for only some of them."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.format not in FORMATS or self.columns % FORMATS[self.format].block:
            raise ValueError("there is no such format for rows of this length")
        return self

    def apply(self, model: nn.Module) -> None:
        old, weight = model.get_submodule(self.module), tensor_at(model, f"{self.module}.weight")
        if max(self.rows, self.vocabulary or 0) * self.columns > weight.numel():
            raise ThinnerError(f"{self.module} would grow")
        kind = PackedTable if isinstance(old, nn.Embedding) else PackedLinear
        new = kind(self.format, self.rows, self.columns, self.vocabulary, device=weight.device)
        bias = getattr(old, "bias", None)
        new.register_parameter("bias", None if bias is None else nn.Parameter(bias.new_zeros(self.rows)))
        model.set_submodule(self.module, new.train(old.training))
