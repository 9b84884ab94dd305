"""One pass over the data, which keeps every answer and the few images that are worth a picture."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinner.core.batches import IGNORED, Batch, read_batches
from thinner.core.errors import DataError, ThinnerError
from thinner.core.progress import track
from thinner.explanations.classifier import as_images, log_probabilities
from thinner.training.labels import class_rows

POOL = 256
"""How many images are searched for those that excite a unit most."""


class Selection(NamedTuple):
    """Some of the images, with their places in the data."""

    places: Tensor
    images: Tensor


class _Highest:
    """Keeps the images with the highest keys, in that order. A key of -inf is out."""

    def __init__(self, count: int) -> None:
        self.count, self.held = count, list[Tensor]()

    def offer(self, keys: Tensor, shown: Selection) -> None:
        new = [keys, *shown]
        both = [torch.cat(pair) for pair in zip(self.held, new, strict=True)] if self.held else new
        order = both[0].argsort(descending=True, stable=True)[: self.count]
        self.held = [part[order[both[0][order] > -torch.inf]] for part in both]

    @property
    def shown(self) -> Selection:
        return Selection(*self.held[1:])


@dataclass(frozen=True)
class Predictions:
    """The labels and the answers for all the images, and some of the images, on the CPU."""

    labels: Tensor
    """For each image, its class or IGNORED."""
    answers: Tensor
    """The predicted classes, of shape (models, images)."""
    pool: Selection
    """Images drawn evenly from the data."""
    examples: Selection
    """The first of the pool, or the images that are likeliest to be of the target class."""
    flipped: Selection
    """Where the second model left the first one's answer most firmly, those that were right first."""


def images_of(model: nn.Module, batch: Batch) -> Tensor:
    """Return a batch's images, which must be all that the model needs."""
    return as_images(model, batch.tensors[0] if len(batch.tensors) == 1 else batch.tensors)


def classify(
    models: list[nn.Module], data: Iterable[Any], count: int, target: int | None, seed: int
) -> Predictions:
    """Run a model, or an original and its compressed one, over the data."""
    generator, labels, answers, seen = torch.Generator().manual_seed(seed), [], [], 0
    pool, examples, flipped = _Highest(POOL), _Highest(count), _Highest(count)
    for batch in track(read_batches(models[0], data), "Classifying"):
        images = images_of(models[0], batch).cpu()
        if pool.held and images.shape[1:] != pool.shown.images.shape[1:]:
            raise DataError("The images differ in size. Scale and crop them to one.")
        scores = [log_probabilities(model, as_images(model, images)).cpu() for model in models]
        before, after = scores[0], scores[-1]
        if before.shape != after.shape:
            raise ThinnerError(
                f"The models have {before.shape[1]} and {after.shape[1]} classes. Pass two alike."
            )
        unlabelled = torch.full((len(images),), IGNORED)
        labels.append(unlabelled if batch.labels is None else class_rows(before, batch.labels)[1])
        answer = torch.stack([each.argmax(1) for each in scores])
        answers.append(answer)
        shown = Selection(torch.arange(seen, seen + len(images)), images)
        seen += len(images)
        keys = torch.rand(len(images), generator=generator)
        pool.offer(keys, shown)
        examples.offer(keys if target is None else before[:, target], shown)
        loss = (before.exp() - after.exp()).gather(1, answer[0, :, None])[:, 0]
        loss = torch.where(answer[0] == labels[-1], loss + 2, loss)  # answers that were right come first
        flipped.offer(loss.where(answer[0] != answer[-1], -torch.inf), shown)
    return Predictions(torch.cat(labels), torch.cat(answers, 1), pool.shown, examples.shown, flipped.shown)
