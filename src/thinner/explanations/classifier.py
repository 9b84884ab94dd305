"""Running an image classifier for an explanation: checking its inputs and reading its scores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError
from thinner.core.state import differentiating, evaluating, sandbox, unwrap
from thinner.core.weights import device_of, dtype_of
from thinner.training.labels import scores_of

_VALUES = 1_500_000
"""The most pixel values in one batch."""


@contextmanager
def inspecting(model: nn.Module) -> Iterator[nn.Module]:
    """Put the model in eval mode and turn gradients off, and afterwards restore it."""
    model = unwrap(model)
    with torch.inference_mode(False), sandbox(model), evaluating(model), differentiating(model, ()):
        yield model


def as_images(model: nn.Module, images: Any) -> Tensor:
    """Check a tensor (images, colours, height, width), and copy it to the model's device and dtype."""
    is_batch = isinstance(images, Tensor) and images.ndim == 4 and len(images) > 0
    if not (is_batch and images.is_floating_point()):
        got = f"{images.dtype}{list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
        raise DataError(
            f"Explanations are pictures, of a model that takes a float tensor (images, colours, height, "
            f"width); got {got}."
        )
    Batch((images,)).check_finite("An image")
    return images.detach().to(device_of(model), dtype_of(model), copy=True)


def rows_for(image: Tensor) -> int:
    """Return how many images of this size make a batch."""
    return min(max(_VALUES // image.numel(), 1), 128)


def log_probabilities(model: nn.Module, images: Tensor) -> Tensor:
    """Return log-probabilities (images, classes), whether the model gives logits or probabilities."""
    parts = [scores_of(Batch((part,)).attempt(model)) for part in images.split(rows_for(images[0]))]
    scores = torch.cat(parts).to(torch.promote_types(images.dtype, torch.float32))
    rounding = max(1e-3, 2 * torch.finfo(parts[0].dtype).eps)
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise ThinnerError(f"Only a classifier can be explained, and the model returns {list(scores.shape)}.")
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < rounding).all():
        scores = scores.clamp(min=1e-30).log()
    return scores.log_softmax(1)


def choose_classes(scores: Tensor, classes: int | Sequence[int] | Tensor | None) -> Tensor:
    """Return a class for each image: the caller's, or else the model's answer."""
    if isinstance(classes, str):
        raise ThinnerError(f"Pass the index of the class {classes!r}. Only explain() knows classes' names.")
    chosen = scores.argmax(1) if classes is None else torch.as_tensor(classes, device=scores.device).flatten()
    count = scores.shape[1]
    if chosen.is_floating_point() or len(chosen) not in (1, len(scores)):
        raise ThinnerError(f"Pass one class index, or one for each of the {len(scores)} images.")
    wrong = chosen[(chosen < 0) | (chosen >= count)]
    if len(wrong):
        raise ThinnerError(f"The class {int(wrong[0])} is out of range: the model has 0 to {count - 1}.")
    return chosen.long().expand(len(scores))
