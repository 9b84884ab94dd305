"""Saliency masks: the fewest pixel values, or segments, that make or break a classifier's answer."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.errors import DataError, ThinnerError, check_count
from thinner.core.progress import track
from thinner.explanations.classifier import as_images, choose_classes, inspecting, log_probabilities, rows_for
from thinner.registry import register

Game: TypeAlias = Literal["deletion", "preservation"]

DELETED, PRESERVED = 0.02, 0.9
"""The share of the class's probability that each game aims to leave."""

_STEP, _MOMENTUM, _ROUNDS = 0.3, 0.5, 4
_FIRST_PENALTY, _LEAST_PENALTY, _RAISE, _LOWER = 0.05, 0.02, 1.1, 0.9
_MISSED = 2
"""A mask that misses the aim costs at least this, and one that meets it less."""
_EACH = (1, 2, 3)
_NONLINEARITIES = frozenset(
    "relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish hardswish softplus "  # noqa: SIM905
    "tanh sigmoid hardsigmoid".split()
)
OBJECT_DETECTORS = "Object Detectors Emerge in Deep Scene CNNs, Zhou 2015"

_SEGMENTED_SIDE, _COMPACTNESS = 56, 3.0


class Bounds(TorchFunctionMode):
    """Lets gradient pass a nonlinearity only where its output is within the range of earlier plain runs."""

    def __init__(self) -> None:
        super().__init__()
        self.bounds: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}
        self.place = 0

    def __enter__(self) -> "Bounds":
        self.place = 0
        return super().__enter__()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        if getattr(function, "__name__", "").rstrip("_") in _NONLINEARITIES:
            key, self.place = (self.place, output.shape), self.place + 1
            low, high = self.bounds.get(key, (output.new_zeros(()),) * 2)
            if not output.requires_grad:
                self.bounds[key] = low.minimum(output), high.maximum(output)
            elif key in self.bounds:  # an adaptive model may take another path
                output.register_hook(partial(torch.mul, other=(low <= output) & (output <= high)))
        return output


@register(
    "fgvis",
    "explanation",
    paper="Interpretable and Fine-Grained Visual Explanations for CNNs, Wagner 2019",
    needs=("data",),
)
def fgvis(
    model: nn.Module,
    images: Tensor,
    classes: int | Sequence[int] | Tensor | None = None,
    *,
    game: Game = "deletion",
    steps: int = 100,
    reference: float | Tensor = 0.0,
) -> Tensor:
    """A mask m from 0 to 1 on each pixel and colour, for the explanation m x + (1 - m) reference.

    Preservation minimises, and deletion maximises, the loss of the class's score + lam sum m. So that the
    mask cannot invent evidence, gradient passes a nonlinearity only where its output lies between 0 and what
    it was on the image.

    The paper searches for lam over whole runs of plain gradient descent. Here there is momentum, and lam
    rises while the aim is met (2% of the probability left, or 90%) and falls otherwise. The sparsest mask
    that met the aim is returned, or else the one that came closest.

    Fading also raises some units past their bounds, and the evidence that they hold is then out of the
    gradient's sight. So, unlike in the paper, a deletion that has not met its aim after a quarter of the
    steps has its bounds widened to where the units then are, and so again after each further quarter.
    """
    check_count("steps", steps, 1)
    if game not in get_args(Game):
        raise ThinnerError(f"game is 'deletion' or 'preservation'; got {game!r}.")
    with inspecting(model) as model:
        images = as_images(model, images)
        chosen, rows = choose_classes(log_probabilities(model, images), classes), rows_for(images[0])
        check_gradients(model, images[0])
        backgrounds = _background(reference, images)
        parts = zip(images.split(rows), backgrounds.split(rows), chosen.split(rows), strict=True)
        return torch.cat([_optimize_masks(model, *part, game == "deletion", steps) for part in parts])


def has_gradients(model: nn.Module, image: Tensor) -> bool:
    """Tell whether gradients reach the image. Compiled and quantized layers pass none."""
    with suppress(RuntimeError, ThinnerError), torch.enable_grad():
        x = image[None].clone().requires_grad_()
        torch.autograd.grad(log_probabilities(model, x)[0, 0], x)
        return True
    return False


def check_gradients(model: nn.Module, image: Tensor) -> None:
    """Refuse a model on which no mask can be found."""
    if not has_gradients(model, image):
        raise ThinnerError("fgvis needs gradients, and none reach this model's input. Use 'minimal-image'.")


def _background(reference: float | Tensor, images: Tensor) -> Tensor:
    """Expand what pixels fade to (one value, one for each colour, or an image) to the images' shape."""
    given = torch.as_tensor(reference).to(images)
    try:
        return (given[:, None, None] if given.ndim == 1 else given).expand_as(images)
    except RuntimeError as error:
        raise DataError(
            f"The reference {list(given.shape)} does not fit {list(images.shape)}. "
            "Pass one value, one for each colour, or an image."
        ) from error


def _optimize_masks(
    model: nn.Module, images: Tensor, reference: Tensor, classes: Tensor, deleting: bool, steps: int
) -> Tensor:
    bounds, sign = Bounds(), -1 if deleting else 1

    def score(mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class's probability, and its log-odds, whose gradient does not fade near 0 or 1."""
        with torch.enable_grad(), bounds:
            scores = log_probabilities(model, torch.lerp(reference, images, mask.to(images.dtype)))
            own, others = scores.gather(1, classes[:, None]), scores.scatter(1, classes[:, None], -torch.inf)
            return own.detach().exp()[..., None, None], (own[:, 0] - others.logsumexp(1)).sum()

    mask = torch.ones_like(images, dtype=torch.promote_types(images.dtype, torch.float32))
    aim = score(mask)[0] * (DELETED if deleting else PRESERVED)
    best, lowest = mask, torch.full_like(aim, torch.inf)
    penalty, velocity = torch.full_like(aim, _FIRST_PENALTY), torch.zeros_like(mask)
    for step in track(range(steps), "Finding masks"):
        stuck = lowest >= _MISSED
        if step and step % math.ceil(steps / _ROUNDS) == 0 and stuck.any():
            score(mask.where(stuck, 1))  # widens the bounds
        variable = mask.clone().requires_grad_()
        probability, odds = score(variable)
        short = sign * (aim - probability)
        cost = torch.where(short > 0, _MISSED + short, sign * mask.mean(_EACH, keepdim=True))
        best, lowest = mask.where(cost < lowest, best), lowest.minimum(cost)
        slopes = sign * torch.autograd.grad(odds, variable)[0]
        can_move = torch.where(slopes > 0, mask < 1, mask > 0)
        velocity = _MOMENTUM * velocity + _normalized(slopes * can_move)
        penalty = (penalty * torch.where(short > 0, _LOWER, _RAISE)).clamp(_LEAST_PENALTY, 1)
        mask = (mask + _STEP * (_normalized(velocity) - sign * penalty)).clamp(0, 1)
    return best


def _normalized(slopes: Tensor) -> Tensor:
    return slopes / slopes.abs().amax(_EACH, keepdim=True).clamp(min=1e-30)


def shuffled(masks: Tensor, generator: torch.Generator) -> Tensor:
    """Return random masks of the same size: each one's values in another order."""
    orders = torch.stack([torch.randperm(mask.numel(), generator=generator) for mask in masks])
    return masks.flatten(1).gather(1, orders.to(masks.device)).view_as(masks)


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
    size = [min(side, _SEGMENTED_SIDE) for side in image.shape[1:]]
    colours = F.adaptive_avg_pool2d(image.detach().cpu().float(), size)  # type: ignore[arg-type]
    places = torch.stack(torch.meshgrid(*(torch.linspace(0, _COMPACTNESS, n) for n in size), indexing="ij"))
    pixels = torch.cat([colours / (colours.std() + 1e-12), places]).flatten(1).T
    regions = AgglomerativeClustering(min(count, len(pixels)), connectivity=grid_to_graph(*size))
    labels = torch.from_numpy(regions.fit_predict(pixels.numpy())).view(1, 1, *size)
    return F.interpolate(labels.float(), image.shape[1:], mode="nearest-exact")[0, 0].long()


@register("minimal-image", "explanation", paper=OBJECT_DETECTORS, needs=("data",))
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
        background = _background(reference, image)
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
