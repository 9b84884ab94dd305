"""Running a model at a lower resolution."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.torch_private import tree_map_only


@dataclass(frozen=True)
class Rescale:
    """A hook before a model's call, which scales each batch of images among the arguments."""

    scale: float

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, self._scaled, (args, kwargs))

    def _scaled(self, x: Tensor) -> Tensor:
        is_image = x.ndim == 4 and x.is_floating_point()
        return F.interpolate(x, scale_factor=self.scale, mode="bilinear") if is_image else x
