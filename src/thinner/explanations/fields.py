"""Empirical receptive fields: measuring the part of an image that a unit really responds to."""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.errors import check_count
from thinner.explanations.classifier import as_images, inspecting, rows_for
from thinner.explanations.minimal import PAPER
from thinner.explanations.units import check_unit, choose_layer, enlarged, unit_maps
from thinner.registry import register

_LOCATING = 0.5
"""The share of an image's highest activation from which the unit counts as firing."""


@dataclass(frozen=True)
class Field:
    """A unit's receptive field, as measured."""

    drops: Tensor
    """The mean drop in activation when a pixel is covered. The unit sits at the centre of this image."""
    images: list[int]
    """The images that excite the unit most, the best first."""
    peaks: list[float]
    located: Tensor
    """For each of those images, True where the unit fires."""


@register("empirical-rf", "explanation", paper=PAPER, needs=("data",))
def empirical_rf(
    model: nn.Module,
    images: Tensor,
    unit: int,
    layer: str | None = None,
    *,
    top: int = 10,
    occluder: int = 11,
    stride: int = 3,
    seed: int = 0,
) -> Field:
    """Slide a patch of noise over a unit's top images, and map how far its strongest response drops.

    Each map is recentred on the place of that response, and they are averaged. Thresholding the unit's
    activations locates what it detects. The layer is by default the last that has positions.
    """
    for name, value in (("top", top), ("occluder", occluder), ("stride", stride)):
        check_count(name, value, 1)
    with inspecting(model) as model:
        images = as_images(model, images)
        layer = choose_layer(model, images[0], layer)
        check_unit(unit, unit_maps(model, layer, images[:1]).shape[1], layer)
        maps = torch.cat(
            [unit_maps(model, layer, x)[:, unit].clone() for x in images.split(rows_for(images[0]))]
        )
        peaks, best = maps.amax((1, 2)).topk(min(top, len(maps)))
        generator, fields = torch.Generator().manual_seed(seed), []
        for index in best.tolist():
            place = divmod(int(maps[index].argmax()), maps.shape[2])
            drops = _drops(model, layer, images[index], (unit, *place), occluder, stride, generator)
            fields.append(_recentred(drops, place, maps.shape[1:]))
        located = enlarged(maps[best], images) > _LOCATING * peaks[:, None, None].abs()
        return Field(torch.stack(fields).mean(0), best.tolist(), peaks.tolist(), located)


def _drops(
    model: nn.Module,
    layer: str,
    image: Tensor,
    response: tuple[int, ...],
    occluder: int,
    stride: int,
    generator: torch.Generator,
) -> Tensor:
    """Return, for each pixel, the mean drop of one response over the occluders that cover it."""
    starts = [sorted({*range(0, n - occluder, stride), max(n - occluder, 0)}) for n in image.shape[1:]]
    patches = [(slice(y, y + occluder), slice(x, x + occluder)) for y, x in product(*starts)]
    low, high = image.aminmax()
    before = unit_maps(model, layer, image[None])[0][response]
    totals = before.new_zeros(2, *image.shape[1:])
    rows = rows_for(image)
    for start in range(0, len(patches), rows):
        some = patches[start : start + rows]
        covered = image.repeat(len(some), 1, 1, 1)
        for copy, patch in zip(covered, some, strict=True):
            noise = torch.rand(copy[:, *patch].shape, generator=generator).to(image)
            copy[:, *patch] = low + (high - low) * noise
        for after, patch in zip(unit_maps(model, layer, covered).movedim(0, -1)[response], some, strict=True):
            totals[0][patch] += (before - after).clamp(min=0)
            totals[1][patch] += 1
    return totals[0] / totals[1].clamp(min=1)


def _recentred(drops: Tensor, place: tuple[int, int], grid: torch.Size) -> Tensor:
    """Shift a map so that the pixel under a place in the grid of responses comes to the centre."""
    down, right = (n // 2 - int((i + 0.5) * n / m) for n, i, m in zip(drops.shape, place, grid, strict=True))
    return F.pad(drops, (right, -right, down, -down))
