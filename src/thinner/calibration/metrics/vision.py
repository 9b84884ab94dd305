"""The metrics of models that return images or boxes: mean IoU, PSNR and mean average precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.calibration.metrics.score import Metric, counted_outputs, torchmetrics
from thinner.core.batches import IGNORED, Batch
from thinner.core.errors import DataError, require
from thinner.core.nests import walk
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.weights import check_finite_output, is_finite

VOID = 255
"""How a mask of bytes marks a pixel that does not count."""
_IDENTICAL = 100.0
"""The PSNR of two equal images, in dB."""
Objects: TypeAlias = dict[str, Tensor]
"""One image's `boxes`, as (left, top, right, bottom) in pixels, `labels` and, if predicted, `scores`."""

_MOST = 100
"""COCO counts so many detections in an image."""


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


@dataclass(frozen=True)
class MeanAveragePrecision(Metric):
    """The metric "map": COCO's mean average precision of boxes, over IoU from 0.5 to 0.95, in percent.

    A model returns a dict of `boxes`, `scores` and `labels` for each image, or `logits` and `pred_boxes` for
    a fixed set of queries. An image's label holds `boxes` and `labels` in the first manner, or `boxes` and
    `class_labels` in the second.

    Args:
        confidence: Without labels, the original's detections count as objects from this score up.

    >>> found = {"boxes": torch.tensor([[0.0, 0, 8, 8]]), "labels": torch.tensor([1])}
    >>> MeanAveragePrecision().value([(found | {"scores": torch.tensor([0.9])}, found)])
    100.0
    """

    confidence: float = 0.5

    name = "map"
    chance, perfect = 0.0, 100.0

    def predict(self, model: nn.Module, batch: Batch, outputs: Outputs | OutputSpec) -> list[Objects]:
        output = batch.attempt(model)
        if holds_boxes(output) and all({"scores", "labels"} <= found.keys() for found in output):
            return [_objects(found["boxes"], found["labels"], scores=found["scores"]) for found in output]
        found = dict(walk(output))
        logits, boxes = found.get("logits", found.get("pred_logits")), found.get("pred_boxes")
        if logits is None or boxes is None:
            raise DataError(
                f"map needs detections, but the model returns {', '.join(found)}. Wrap it to return a dict "
                "of boxes, scores and labels for each image, or pass your own metric(model, data)."
            )
        # Without an entry for "no object", each class has a sigmoid of its own.
        exclusive = logits.shape[-1] != getattr(getattr(model, "config", None), "num_labels", None)
        chances = logits.float().softmax(-1)[..., :-1] if exclusive else logits.float().sigmoid()
        return [
            _best(chance, _in_pixels(box, size), exclusive)
            for chance, box, size in zip(chances, boxes, _sizes(batch), strict=True)
        ]

    def targets(self, batch: Batch) -> list[Objects]:
        labels = batch.labels
        if not holds_boxes(labels) or not all({"labels", "class_labels"} & one.keys() for one in labels):
            raise DataError("map needs a label for each image that is a dict of boxes and labels.")
        return [_labelled(one, size) for one, size in zip(labels, _sizes(batch), strict=False)]

    def as_target(self, prediction: Objects) -> Objects:
        sure = prediction["scores"] >= self.confidence
        return {key: prediction[key][sure] for key in ("boxes", "labels")}

    def record(self, prediction: Objects, target: Objects) -> tuple[Objects, Objects]:
        return prediction, target

    def value(self, records: list[tuple[Objects, Objects]]) -> float:
        if not any(len(target["boxes"]) for _, target in records):
            raise DataError(
                "There are no objects to find: none is labelled or, without labels, the original gives none "
                f"a score of {self.confidence:g}. Pass other images, or MeanAveragePrecision(confidence=)."
            )
        require("faster_coco_eval", "metrics")
        coco = torchmetrics("detection").MeanAveragePrecision(
            backend="faster_coco_eval", sync_on_compute=False
        )
        coco.warn_on_many_detections = False
        coco.update(*map(list, zip(*records, strict=True)))
        return 100 * float(coco.compute()["map"])


def holds_boxes(value: Any) -> bool:
    """Return whether this is a list with a dict of boxes for each image."""
    return isinstance(value, Sequence) and all(isinstance(v, Mapping) and "boxes" in v for v in value)


def _objects(boxes: Any, labels: Any, **further: Any) -> Objects:
    found = {key: torch.as_tensor(v).cpu() for key, v in dict(boxes=boxes, labels=labels, **further).items()}
    found = {key: t.float() if key in ("boxes", "scores") else t.long() for key, t in found.items()}
    return found | {"boxes": found["boxes"].reshape(-1, 4)}


def _best(chances: Tensor, boxes: Tensor, exclusive: bool) -> Objects:
    """Pick the likeliest pairs of a query and a class. If classes exclude each other, a query names one."""
    if exclusive:
        scores, labels = chances.max(-1)
        return _objects(boxes, labels, scores=scores)
    scores, pairs = chances.flatten().topk(min(_MOST, chances.numel()))
    return _objects(boxes[pairs // chances.shape[1]], pairs % chances.shape[1], scores=scores)


def _in_pixels(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Convert boxes to corners in pixels, from centres and extents as shares of this height and width."""
    centre, extent = boxes.float().reshape(-1, 4).chunk(2, -1)
    return torch.cat([centre - extent / 2, centre + extent / 2], -1) * centre.new_tensor([*size[::-1]] * 2)


def _labelled(label: Mapping[str, Any], size: Sequence[int]) -> Objects:
    if "labels" in label:
        return _objects(label["boxes"], label["labels"], **{k: label[k] for k in {"iscrowd"} & label.keys()})
    canvas = torch.as_tensor(label.get("size", size)).tolist()  # a processor that pads states the padded size
    return _objects(_in_pixels(label["boxes"], canvas), label["class_labels"])


def _sizes(batch: Batch) -> list[tuple[int, ...]]:
    """Return the height and width of each image, without its padding."""
    if (mask := batch.kwargs.get("pixel_mask")) is not None:
        return [(int(one.any(1).sum()), int(one.any(0).sum())) for one in mask.bool()]
    first = batch.tensors[0]
    images = first if first.ndim == 4 else [tensor for tensor in batch.tensors if tensor.ndim == 3]
    return [tuple(image.shape[-2:]) for image in images]
