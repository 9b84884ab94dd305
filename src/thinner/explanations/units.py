"""A layer's units as maps over the image: their receptive fields, and the concepts that they detect."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import isqrt
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, check_count, suggest
from thinner.core.nests import walk
from thinner.core.progress import track
from thinner.explanations.classifier import as_images, inspecting, rows_for
from thinner.explanations.concepts import Concepts
from thinner.explanations.masks import OBJECT_DETECTORS
from thinner.graph import record
from thinner.graph.features import feature_of, is_activation
from thinner.registry import register

_MOST_EXTRA_TOKENS = 8
_LOCATING = 0.5
"""The share of an image's highest activation from which the unit counts as firing."""
DETECTOR = 0.04
"""A unit whose IoU with a concept is higher detects it."""

_UNITS_AT_ONCE = 128


def map_layers(model: nn.Module, image: Tensor) -> dict[str, int]:
    """Find the modules whose output is a map over the image, with the number of ops run when each ends."""
    trace = record(model, Batch((image[None],)))
    ends = {}
    for call in trace.calls:
        value = feature_of(call)
        if not (call.module and not call.index and value and is_activation(value) and value.shape[0] == 1):
            continue
        if as_maps(torch.empty(value.shape, device="meta"), image) is not None:
            ends[call.module] = call.stop
    return ends


def choose_layer(model: nn.Module, image: Tensor, layer: str | None) -> str:
    """Check that the named module's output is a map over the image, or choose the last such module."""
    ends = map_layers(model, image)
    if layer is None and ends:
        return max(ends, key=ends.__getitem__)
    if layer is None or layer not in ends:
        which = "No module returns a" if layer is None else f"{layer!r} is no module that returns a"
        raise ThinnerError(
            f"{which} map of features, so there are no units to show.{suggest(layer or '', ends)}"
        )
    return layer


def check_unit(unit: int, count: int, layer: str) -> None:
    if not isinstance(unit, Integral) or not 0 <= int(unit) < count:
        raise ThinnerError(f"The unit {unit!r} is out of range: {layer!r} has 0 to {count - 1}.")


def as_maps(features: Tensor, image: Tensor) -> Tensor | None:
    """View features as (images, units, height, width), from either layout or from patches' tokens."""
    height, width = image.shape[-2:]
    layouts = [features, features.movedim(-1, 1)] if features.ndim == 4 else []
    if features.ndim == 3:
        rows = isqrt(features.shape[1] * height // width)
        columns = rows * width // height
        if 0 < rows * columns >= features.shape[1] - _MOST_EXTRA_TOKENS:
            layouts = [features[:, -rows * columns :].mT.unflatten(2, (rows, columns))]

    def skew(maps: Tensor) -> float:
        """Return by how many positions the maps' sides are out of the image's proportion."""
        return abs(maps.shape[2] * width - maps.shape[3] * height) / max(height, width)

    maps = min(layouts, key=skew, default=None)
    return maps if maps is not None and skew(maps) < 1 and maps.shape[2] * maps.shape[3] > 1 else None


class _StopForward(Exception):
    """The rest of the model need not run."""


def unit_maps(model: nn.Module, layer: str, images: Tensor) -> Tensor:
    """Return the output of a module that `choose_layer` accepted, as (images, units, height, width)."""
    found: list[Any] = []

    def take(module: nn.Module, args: Any, output: Any) -> None:
        found.append(as_maps(next(t for _, t in walk(output) if t.is_floating_point()), images))
        raise _StopForward

    with model.get_submodule(layer).register_forward_hook(take):
        for part in images.split(rows_for(images[0])):
            with suppress(_StopForward):
                model(part.clone())
    return torch.cat(found).to(torch.promote_types(images.dtype, torch.float32))


def enlarged(maps: Tensor, image: Tensor) -> Tensor:
    """Resize maps (n, height, width) to the image's size."""
    return F.interpolate(maps[None], image.shape[-2:], mode="bilinear")[0]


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


@register("empirical-rf", "explanation", paper=OBJECT_DETECTORS, needs=("data",))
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
        parts = images.split(rows_for(images[0]))
        maps = torch.cat([unit_maps(model, layer, part)[:, unit].clone() for part in parts])
        peaks, best = maps.amax((1, 2)).topk(min(top, len(maps)))
        starts = [sorted({*range(0, n - occluder, stride), max(n - occluder, 0)}) for n in images.shape[2:]]
        patches = [(slice(y, y + occluder), slice(x, x + occluder)) for y, x in product(*starts)]
        generator, fields = torch.Generator().manual_seed(seed), []
        for index in best.tolist():
            place = divmod(int(maps[index].argmax()), maps.shape[2])
            drops = _drops(model, layer, images[index], (unit, *place), patches, generator)
            fields.append(_recentred(drops, place, maps.shape[1:]))
        located = enlarged(maps[best], images) > _LOCATING * peaks[:, None, None].abs()
        return Field(torch.stack(fields).mean(0), best.tolist(), peaks.tolist(), located)


def _drops(
    model: nn.Module,
    layer: str,
    image: Tensor,
    response: tuple[int, ...],
    patches: list[tuple[slice, slice]],
    generator: torch.Generator,
) -> Tensor:
    """Return, for each pixel, the mean drop of one response over the patches that cover it."""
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


@dataclass(frozen=True)
class Dissection:
    """How well each of a layer's units matches each concept."""

    layer: str
    concepts: list[str]
    iou: Tensor
    """The intersection over union, of shape (units, concepts)."""
    levels: Tensor
    """The activation from which each unit counts as firing."""
    best_images: Tensor
    """For each unit and concept, the image in which they overlap most."""

    @property
    def detectors(self) -> list[tuple[int, int, float]]:
        """Each unit that detects a concept, with the number of its best one and their IoU. The best first."""
        ious, concepts = self.iou.max(1)
        units = ious.argsort(descending=True, stable=True)[: int((ious > DETECTOR).sum())]
        return [(unit, int(concepts[unit]), float(ious[unit])) for unit in units.tolist()]


@register(
    "netdissect",
    "explanation",
    paper="Network Dissection: Quantifying Interpretability of Deep Visual Representations, Bau 2017",
    needs=("data", "labels"),
)
def netdissect(
    model: nn.Module, concepts: Concepts, layer: str | None = None, *, share: float = 0.005
) -> Dissection:
    """A unit's mask is where its enlarged activation reaches its top 0.5% level over all the images.

    Its IoU with a concept is their summed intersections over their summed unions, and above 0.04 it is a
    detector. Every image counts for every concept, where the paper skips those that were not labelled for the
    concept's category. A unit never fires at its lowest value, so a dead one matches nothing.
    """
    if not 0 < share < 1:
        raise ThinnerError(f"share must lie between 0 and 1; got {share!r}.")
    with inspecting(model) as model:
        (first,) = as_images(model, concepts.image(0)[None])
        layer = choose_layer(model, first, layer)
        levels = _levels(_each_map(model, layer, concepts), len(concepts), share)
        both = torch.zeros(len(levels), len(concepts.names), dtype=torch.float64)
        most, best_images = torch.zeros_like(both), torch.zeros_like(both, dtype=torch.long)
        fired, labelled = both[:, :1].clone(), both[0].clone()
        for index, maps in enumerate(_each_map(model, layer, concepts)):
            masks = concepts.masks(index)
            present = torch.stack([torch.ones(first.shape[1:], dtype=torch.bool), *masks.values()]).flatten(1)
            counts, which = _overlaps(maps, levels, present, first), list(masks)
            here = torch.zeros_like(both).index_copy(1, torch.tensor(which, dtype=torch.long), counts[:, 1:])
            labelled[which] += present[1:].sum(1)
            fired, both = fired + counts[:, :1], both + here
            best_images = best_images.where(here <= most, index)
            most = most.maximum(here)
        iou = both / (fired + labelled - both).clamp(min=1)
        return Dissection(layer, concepts.names, iou, levels, best_images)


def _each_map(model: nn.Module, layer: str, concepts: Concepts) -> Iterator[Tensor]:
    first = concepts.image(0)
    rows = rows_for(first)
    for start in track(range(0, len(concepts), rows), "Dissecting"):
        images = [concepts.image(index) for index in range(start, min(start + rows, len(concepts)))]
        if any(image.shape != first.shape for image in images):
            raise DataError("The concepts' images differ in size. Scale and crop them to the model's.")
        yield from unit_maps(model, layer, as_images(model, torch.stack(images)))


def _levels(maps: Iterator[Tensor], count: int, share: float) -> Tensor:
    """Find the level that each unit passes in the top `share` of positions, holding only those values."""
    top = lowest = None
    for each in maps:
        values, wanted = each.flatten(1), math.ceil(share * count * each[0].numel())
        lowest = values.amin(1) if lowest is None else lowest.minimum(values.amin(1))
        top = values if top is None else torch.cat([top, values], 1)
        top = top.topk(wanted, sorted=False).values if top.shape[1] > 2 * wanted else top
    assert top is not None and lowest is not None
    level = top.topk(wanted).values[:, -1]
    margin = 1e-6 * level.abs() + 1e-30  # enlarging a plateau rounds it either way
    return torch.where(level - margin > lowest, level - margin, level + margin)


def _overlaps(maps: Tensor, levels: Tensor, masks: Tensor, image: Tensor) -> Tensor:
    """Count, for each unit and each flat mask, the pixels in which the unit fires."""
    counts, columns = torch.zeros(len(maps), len(masks), dtype=torch.float64), masks.T.to(maps)
    for units in (maps.amax((1, 2)) >= levels).nonzero()[:, 0].split(_UNITS_AT_ONCE):
        if len(units):
            firing = enlarged(maps[units], image) >= levels[units, None, None]
            counts[units.cpu()] = (firing.flatten(1).to(columns) @ columns).cpu().double()
    return counts
