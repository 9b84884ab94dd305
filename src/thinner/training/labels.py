"""Computing the loss on labels, and checking that the labels fit the model's output."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import IGNORED, Batch
from thinner.core.errors import DataError
from thinner.core.nests import walk

Loss: TypeAlias = Callable[[Any, Any], Tensor]
"""A function from the model's output and the labels to one number."""


def label_loss(output: Any, labels: Any) -> Tensor:
    """Return the model's own loss if it gives one, else cross-entropy for classes or MSE for values."""
    found = dict(walk(output))
    if "loss" in found:
        return found["loss"]
    scores = scores_of(output)
    if isinstance(labels, Tensor) and labels.is_floating_point() and labels.numel() == scores.numel():
        targets = labels.to(scores.dtype).reshape(scores.shape)
        criterion = F.cross_entropy if _are_probabilities(targets) else F.mse_loss
        return criterion(scores, targets)
    rows, classes = class_rows(scores, labels)
    return F.cross_entropy(rows, classes, reduction="sum") / (classes != IGNORED).sum().clamp(min=1)


def scores_of(output: Any) -> Tensor:
    """Pick the output that labels are about: the logits if one is named so, else the first."""
    found = {name: t for name, t in walk(output) if t.is_floating_point() and name != "loss"}
    if not found:
        raise DataError("The model returns no floating-point tensor to compare with labels. Pass loss=.")
    return found.get("logits", next(iter(found.values())))


def classes_last(scores: Tensor) -> Tensor:
    """Move the classes to the last axis. Only dense maps hold them elsewhere, on axis 1."""
    return scores.movedim(1, -1) if scores.ndim > 3 else scores


def class_rows(scores: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
    """Reshape scores to (rows, classes) and labels to (rows,), and check them against each other."""
    rows = classes_last(scores).flatten(0, -2) if scores.ndim > 1 else scores[None]
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.numel() != len(rows):
        got = f"{labels.dtype}{list(labels.shape)}" if isinstance(labels, Tensor) else type(labels).__name__
        raise DataError(
            f"The labels ({got}) do not fit the model's output {list(scores.shape)}. Pass a tensor of class "
            "indices, or floats in the output's shape, or your own loss=."
        )
    classes = labels.flatten().long().to(rows.device)
    wrong = classes[(classes != IGNORED) & ((classes < 0) | (classes >= rows.shape[1]))]
    if len(wrong):
        raise DataError(
            f"The label {int(wrong[0])} is out of range: the model has {rows.shape[1]} classes. "
            f"Number them from 0 to {rows.shape[1] - 1}, with {IGNORED} for no label."
        )
    return rows, classes


def _are_probabilities(targets: Tensor) -> bool:
    """Tell whether float labels are shares of classes, as mixup makes them."""
    if targets.ndim != 2 or targets.shape[1] == 1:
        return False
    return bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 0.01).all())


class Task:
    """Runs a model on a batch and scores it against the labels, where there are labels and a loss."""

    def __init__(self, model: nn.Module, loss: Loss | None) -> None:
        self.model, self.loss = model, loss
        # A model that takes labels knows best what they mean: a language model shifts them.
        self.passes_labels = loss is label_loss and "labels" in inspect.signature(model.forward).parameters

    def __call__(self, batch: Batch) -> tuple[Any, Tensor | None]:
        batch = batch.map(Tensor.clone)  # a model may write into its input
        if self.loss is None or batch.labels is None:
            return batch.feed(self.model), None
        kwargs = batch.kwargs | {"labels": batch.labels} if self.passes_labels else batch.kwargs
        output = self.model(*batch.args, **kwargs)
        return output, self.loss(output, batch.labels)

    def check(self, batch: Batch) -> None:
        """Refuse labels that do not fit the output, also where the model would compute the loss itself."""
        if self.loss is label_loss and isinstance(batch.labels, Tensor):
            scores = scores_of(batch.attempt(self.model))
            if not self.passes_labels or (
                batch.labels.shape == classes_last(scores).shape[:-1] and scores.shape[-1] > 1
            ):
                label_loss(scores, batch.labels)
