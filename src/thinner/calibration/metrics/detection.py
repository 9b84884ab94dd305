"""Mean average precision, for detectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from thinner.calibration.metrics.metric import Metric, torchmetrics
from thinner.core.batches import Batch
from thinner.core.errors import DataError, require
from thinner.core.nests import walk
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs

Objects: TypeAlias = dict[str, Tensor]
"""One image's `boxes`, as (left, top, right, bottom) in pixels, `labels` and, if predicted, `scores`."""

_MOST = 100
"""COCO counts so many detections in an image."""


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
        return [
            _objects(one["boxes"], one["labels"], **{key: one[key] for key in {"iscrowd"} & one.keys()})
            if "labels" in one
            else _objects(_in_pixels(one["boxes"], _canvas(one, size)), one["class_labels"])
            for one, size in zip(labels, _sizes(batch), strict=False)
        ]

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


def _canvas(label: Mapping[str, Any], size: Sequence[int]) -> Sequence[int]:
    """Return the size that a label's boxes are shares of. A processor that pads states the padded `size`."""
    return torch.as_tensor(label["size"]).tolist() if "size" in label else size


def _sizes(batch: Batch) -> list[tuple[int, ...]]:
    """Return the height and width of each image, without its padding."""
    if (mask := batch.kwargs.get("pixel_mask")) is not None:
        return [(int(one.any(1).sum()), int(one.any(0).sum())) for one in mask.bool()]
    first = batch.tensors[0]
    images = first if first.ndim == 4 else [tensor for tensor in batch.tensors if tensor.ndim == 3]
    return [tuple(image.shape[-2:]) for image in images]
