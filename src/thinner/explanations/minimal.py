"""Minimal images: removing an image's segments for as long as it is still recognised."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.errors import DataError, check_count
from thinner.explanations.classifier import (
    as_background,
    as_images,
    choose_classes,
    inspecting,
    log_probabilities,
)
from thinner.registry import register

PAPER = "Object Detectors Emerge in Deep Scene CNNs, Zhou 2015"

_SIDE, _COMPACTNESS = 56, 3.0


@dataclass(frozen=True)
class Minimal:
    """What is left of an image."""

    image: Tensor
    kept: Tensor
    """True at the pixels that are left."""
    removed: list[int]
    """The segments that went, in order."""
    probability: float


def segment(image: Tensor, count: int = 16) -> Tensor:
    """Divide an image (colours, height, width) into `count` connected regions, and return each pixel's."""
    from sklearn.cluster import AgglomerativeClustering  # slow to import
    from sklearn.feature_extraction.image import grid_to_graph

    check_count("The number of segments", count, 2)
    size = [min(side, _SIDE) for side in image.shape[1:]]
    colours = F.adaptive_avg_pool2d(image.detach().cpu().float(), size)  # type: ignore[arg-type]
    places = torch.stack(torch.meshgrid(*(torch.linspace(0, _COMPACTNESS, n) for n in size), indexing="ij"))
    pixels = torch.cat([colours / (colours.std() + 1e-12), places]).flatten(1).T
    regions = AgglomerativeClustering(min(count, len(pixels)), connectivity=grid_to_graph(*size))
    labels = torch.from_numpy(regions.fit_predict(pixels.numpy())).view(1, 1, *size)
    return F.interpolate(labels.float(), image.shape[1:], mode="nearest-exact")[0, 0].long()


@register("minimal-image", "explanation", paper=PAPER, needs=("data",))
def minimal_image(
    model: nn.Module,
    image: Tensor,
    target: int | None = None,
    *,
    segments: int | Tensor = 16,
    reference: float | Tensor = 0.0,
) -> Minimal:
    """Keep removing the segment that least lowers the class's score, and stop before a misclassification.

    `segments` is their number, or each pixel's segment. A removed segment is filled with the reference, where
    the paper smooths it over by solving Poisson's equation.
    """
    with inspecting(model) as model:
        (image,) = as_images(model, image[None])
        scores = log_probabilities(model, image[None])
        target = int(choose_classes(scores, target))
        regions = (segments if isinstance(segments, Tensor) else segment(image, segments)).to(image.device)
        if regions.shape != image.shape[1:]:
            raise DataError(f"The segments are {list(regions.shape)} and the image {list(image.shape[1:])}.")
        background = as_background(reference, image)
        left, removed, kept = regions.unique().tolist(), [], torch.ones_like(regions, dtype=torch.bool)
        score = scores[0, target]
        while len(left) > 1:
            trials = torch.stack([kept & (regions != region) for region in left])
            scores = log_probabilities(model, image.where(trials[:, None], background))
            best = int(scores[:, target].argmax())
            if scores[best].argmax() != target:
                break
            kept, score = trials[best], scores[best, target]
            removed.append(left.pop(best))
        return Minimal(image.where(kept, background), kept, removed, float(score.exp()))
