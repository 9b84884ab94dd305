"""Network dissection: matching a layer's units to the concepts whose masks they cover."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from thinner.core.errors import DataError, ThinnerError
from thinner.core.progress import track
from thinner.explanations.classifier import as_images, inspecting, rows_for
from thinner.explanations.concepts import Concepts
from thinner.explanations.units import choose_layer, enlarged, unit_maps
from thinner.registry import register

DETECTOR = 0.04
"""A unit whose IoU with a concept is higher detects it."""

_UNITS_AT_ONCE = 128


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
