"""The metrics of a model that returns an image: mean intersection over union, and PSNR."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.calibration.metrics.metric import Metric, counted_outputs, torchmetrics
from thinner.core.batches import IGNORED, Batch
from thinner.core.errors import DataError
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs
from thinner.core.weights import check_finite_output, is_finite

VOID = 255
"""How a mask of bytes marks a pixel that does not count."""
_IDENTICAL = 100.0
"""The PSNR of two equal images, in dB."""


@dataclass(frozen=True)
class MeanIoU(Metric):
    """Each class's intersection over union on all the data, averaged over those that occur, in percent.

    Scores are scaled to the size of the mask. A single channel is the logit of the foreground.
    """

    name = "miou"
    chance, perfect = 0.0, 100.0
    bulky = True

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Tensor]:
        logits = _images(model, batch, outputs)
        return list(torch.cat([-logits, logits], 1) if logits.shape[1] == 1 else logits)

    def targets(self, batch: Batch) -> list[Tensor]:
        masks = [mask.squeeze(0) if mask.ndim == 3 else mask for mask in _label_images(batch)]
        if not all(mask.ndim == 2 and torch.equal(mask, mask.long().to(mask.dtype)) for mask in masks):
            raise DataError("miou needs a mask for each image: the index of a class at each pixel.")
        return [mask.long() for mask in masks]

    def as_target(self, prediction: Tensor) -> Tensor:
        return prediction.argmax(0)

    def record(self, prediction: Tensor, target: Tensor) -> Tensor:
        classes, target = len(prediction), target.to(prediction.device)
        chosen = F.interpolate(prediction[None], target.shape, mode="bilinear")[0].argmax(0)
        counted = (target != IGNORED) & ((target != VOID) | (classes > VOID))
        chosen, target = chosen[counted], target[counted]
        if (wrong := target[(target < 0) | (target >= classes)]).numel():
            raise DataError(f"Label {int(wrong[0])} is not one of the model's classes, 0 to {classes - 1}.")
        count = torchmetrics("functional.classification").multiclass_stat_scores
        hits, extra, _, missed, _ = count(chosen, target, classes, average=None, validate_args=False).T
        return torch.stack([hits, hits + extra + missed]).cpu()

    def value(self, records: list[Tensor]) -> float:
        intersection, union = torch.stack(records).sum(0).double()
        if not union.any():
            raise DataError(f"Every pixel is labelled {VOID} or {IGNORED}, so there is nothing to score.")
        return 100 * float((intersection / union)[union > 0].mean())


@dataclass(frozen=True)
class PeakSignalNoiseRatio(Metric):
    """The metric "psnr": the mean of the images' peak signal-to-noise ratio, in dB. Equal images score 100.

    Args:
        data_range: White minus black. By default 1, 2 or 255, as the targets span 0 to 1, -1 to 1 or 0 to
            255.

    >>> import thinner
    >>> data = [(torch.full((1, 3, 4, 4), 0.5), torch.full((1, 3, 4, 4), 0.6))]
    >>> round(thinner.evaluate(nn.Identity(), data, PeakSignalNoiseRatio(data_range=1)).value)
    20
    """

    data_range: float | None = None

    name = "psnr"
    bulky = True

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Tensor]:
        return list(_images(model, batch, outputs))

    def targets(self, batch: Batch) -> list[Tensor]:
        images = _label_images(batch)
        if not all(image.is_floating_point() and is_finite(image) for image in images):
            raise DataError("psnr needs targets of finite floating-point values, on the output's scale.")
        return images

    def record(self, prediction: Tensor, target: Tensor) -> tuple[float, float, float]:
        if prediction.shape != target.shape:
            raise DataError(
                f"The model returns images of {list(prediction.shape)}, but a target is {list(target.shape)}."
                " Crop or scale the targets to match."
            )
        ratio = torchmetrics("functional.image").peak_signal_noise_ratio
        return float(ratio(prediction, target.to(prediction), 1.0)), float(target.min()), float(target.max())

    def value(self, records: list[tuple[float, float, float]]) -> float:
        ratios, lows, highs = zip(*records, strict=True)
        unit_range = 2 if min(lows) < -0.5 else 1
        peak = self.data_range or (255 if max(highs) > 16 else unit_range)
        return fmean(min(ratio + 20 * math.log10(peak), _IDENTICAL) for ratio in ratios)


def _images(model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> Tensor:
    """Return the one output that is a batch of images, beside any of auxiliary heads."""
    found = counted_outputs(model, batch, outputs)
    names = [name for name, t in found.items() if t.ndim == 4 and not name.startswith(("aux", "hidden"))]
    if len(names) != 1:
        raise DataError(
            f"It is unclear which output holds an image for each sample, if any: {', '.join(found)}. "
            "Name it in outputs, or pass your own metric(model, data)."
        )
    check_finite_output(found[names[0]])
    return found[names[0]]


def _label_images(batch: Batch) -> list[Tensor]:
    labels = batch.labels
    images: list[Any] = list(labels) if isinstance(labels, Tensor | list | tuple) else [None]
    if not all(isinstance(image, Tensor) and image.ndim > 1 for image in images):
        raise DataError("This metric needs labels that are images: a batch of them, or a list.")
    return images
