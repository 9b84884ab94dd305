"""Rendering tensors as small pictures, in data URIs that a page can hold."""

import base64
import io

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.core.errors import require

_LONGEST, _LOSSLESS_UP_TO = 320, 96
_HEAT_COLOURS = torch.tensor([[0.35, 0.05, 0.55], [0.9, 0.2, 0.3], [1.0, 0.65, 0.05], [1.0, 1.0, 0.75]])
_DIM = 0.4


class Renderer:
    """Renders inputs. It undoes their normalisation by stretching each colour's range over `images`."""

    def __init__(self, images: Tensor) -> None:
        self.low, self.high = (
            bound[:, None, None] for bound in images.float().transpose(0, 1).flatten(1).aminmax(dim=1)
        )

    def photo(self, image: Tensor) -> str:
        """Render an input as it would look."""
        return _encoded(self._colours(image))

    def spotlight(self, image: Tensor, where: Tensor) -> str:
        """Render an input dark where a mask of pixels is zero, and fully lit where it is highest."""
        colours = self._colours(image)
        return _encoded(
            torch.lerp(_DIM * colours.mean(0), _DIM / 2 + (1 - _DIM / 2) * colours, _strength(where))
        )

    def heat(self, values: Tensor, image: Tensor | None = None) -> str:
        """Render non-negative values as a heat map, over a dark copy of an image or over black."""
        strength = _strength(values)
        shades = F.interpolate(_HEAT_COLOURS.T[None], 256, mode="linear", align_corners=True)[0]
        ground = torch.zeros(1) if image is None else _DIM * self._colours(image).mean(0)
        return _encoded(torch.lerp(ground, shades[:, (strength * 255).long()], (4 * strength).clamp(max=1)))

    def _colours(self, image: Tensor) -> Tensor:
        colours = ((image.detach().cpu().float() - self.low) / (self.high - self.low + 1e-12)).clamp(0, 1)
        return colours[:3] if len(colours) in (3, 4) else colours.mean(0).expand(3, -1, -1)


def _strength(values: Tensor) -> Tensor:
    """Scale values to the range from 0 to 1, clipping a few outliers."""
    values = values.detach().cpu().float()
    lit = values[values > 0].sort().values
    return (values / lit[int(0.98 * len(lit))]).clamp(max=1) if len(lit) else values


def _encoded(colours: Tensor) -> str:
    """Encode colours (3, height, width) from 0 to 1 as a data URI."""
    picture = require("PIL.Image", "vision").fromarray((255 * colours).round().byte().movedim(0, -1).numpy())
    picture.thumbnail((_LONGEST, _LONGEST))
    kind, file = "png" if max(picture.size) <= _LOSSLESS_UP_TO else "jpeg", io.BytesIO()
    picture.save(file, kind, quality=88, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
