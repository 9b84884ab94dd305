"""The module that stands in the place of a removed block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Bypass(nn.Module):
    """A stand-in for a removed block, which returns its first tensor argument or zeros like it.

    Args:
        passes: Whether to return the input, as for a block that held its own residual sum, or zeros.
        length: The length of the tuple that the block returned, if it returned one.
        echoes: For each further item of the tuple, the position or keyword of the argument to hand on.

    >>> Bypass(passes=False, length=2)(torch.ones(2))
    (tensor([0., 0.]), None)
    """

    def __init__(self, passes: bool, length: int | None, echoes: Sequence[int | str | None] = ()) -> None:
        super().__init__()
        self.passes, self.length, self.echoes = passes, length, tuple(echoes)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))
        y = x if self.passes else torch.zeros_like(x)
        if self.length is None:
            return y
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        return y, *map(given.get, self.echoes or [None] * (self.length - 1))

    def extra_repr(self) -> str:
        return "input" if self.passes else "zeros"
