"""How much each prediction of a detector or a segmenter counts, so that background does not drown objects."""

import torch
from torch import Tensor

_FAINTEST = 0.02
"""The least that a prediction of background counts, beside one of an object."""
_SMALLEST = 0.1
"""A side counts as at least this share of the longest, or a few tiny boxes would decide everything."""


def is_object(logits: Tensor) -> Tensor:
    """False for the rows that predict a class which most of the rows do."""
    classes = logits.argmax(-1)
    is_common = 2 * classes.flatten().bincount() > classes.numel()
    return ~is_common[classes]


def has_background(logits: Tensor) -> bool:
    """Whether one class takes most of the softmax, as it does not where each has a sigmoid of its own."""
    return bool(logits.softmax(-1).flatten(0, -2).mean(0).max() > 0.5)


def row_weights(logits: Tensor) -> Tensor:
    """Weights of mean 1, under which all the background counts at most half as much as the objects."""
    objects = is_object(logits)
    background = (objects.sum() / (2 * (~objects).sum())).clamp(_FAINTEST, 1)
    weights = torch.where(objects, 1.0, background).to(logits.dtype)
    return weights / weights.mean()


def score_weight(scores: Tensor) -> Tensor:
    """One over the squared size of some probabilities, plus an object's worth for images that have none."""
    return 1 / (1 + scores.square().sum())


def box_weights(boxes: Tensor, confidence: Tensor) -> Tensor:
    """For each coordinate: errors count as shares of the box's side, and by the squared confidence."""
    first, second = boxes.chunk(2, -1)
    sides = second - first if (second >= first).all() else second  # corners, or a centre and sides
    sides = sides.clamp(min=_SMALLEST * float(sides.max()) + 1e-9) if sides.numel() else sides
    return confidence[..., None].square() * score_weight(confidence) / torch.cat([sides, sides], -1).square()


def confidence_of(boxes: Tensor, logits: list[Tensor], scores: list[Tensor]) -> Tensor:
    """How sure each box is to hold an object, by whichever of the other outputs has a row for each."""
    rows = boxes.shape[:-1]
    found = [is_object(t).to(boxes.dtype).clamp(min=_FAINTEST) for t in logits if t.shape[:-1] == rows]
    found += [t if t.shape == rows else t.amax(-1) for t in scores if rows in (t.shape, t.shape[:-1])]
    return found[0] if found else boxes.new_ones(rows)
