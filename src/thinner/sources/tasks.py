"""Tell a model's task from its output, and choose the metric that follows from it."""

import logging
from typing import Any

from thinner.calibration.decoder_targets import generates, with_start_token
from thinner.calibration.metrics import MetricSpec, WordErrorRate
from thinner.calibration.metrics.score import PERPLEXITY, TOP1
from thinner.calibration.metrics.vision import holds_boxes
from thinner.calibration.metrics.words import are_texts
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.nests import ROOT, walk
from thinner.core.state import evaluating
from thinner.core.weights import device_of
from thinner.sources.labels import are_binary
from thinner.sources.loaded import LoadedModel, ModelTask

log = logging.getLogger(__name__)


def detect_task(loaded: LoadedModel, batch: Batch) -> ModelTask:
    """Run the model on a batch, and record in `loaded` the task that its output shows."""
    loaded.task = _task(loaded, batch, output_of(loaded, batch))
    return loaded.task


def output_of(loaded: LoadedModel, batch: Batch) -> Any:
    """Run the model on a batch, and blame the data if it fails."""
    with evaluating(loaded.model):
        return with_start_token(loaded.model, batch.to(device_of(loaded.model))).attempt(loaded.model)


def metric_for(loaded: LoadedModel, data: Any, stated: MetricSpec = None) -> MetricSpec:
    """Choose the metric for data from `open_data`: as stated, else as its labels or the task call for."""
    metric = stated or loaded.options.metric
    labels = labels_of(data)
    if labels is None and metric != PERPLEXITY:
        metric = metric or (loaded.task.metric if loaded.task else None)
        if not metric:
            raise DataError(
                "The model gives no classes, numbers, tokens, boxes, images or vectors, so it has no metric. "
                "`compress` without --eval-data reports its agreement with the original."
            )
        log.info("The data to score on has no labels, so the score is the agreement with the original.")
    if labels is not None and not metric and _only_ranks(loaded, data.collate_fn.labels):
        return "spearman"
    if are_texts(labels):
        metric = metric or "wer"
        if metric == "wer" and loaded.tokenizer is None:
            raise DataError(
                "The data has transcripts, but the model has no tokenizer. Name one with --tokenizer."
            )
    return WordErrorRate(loaded.tokenizer) if metric == "wer" else metric


def labels_of(data: Any) -> Any:
    """Return the labels of the first sample of data from `open_data`, or None if it has none."""
    return data.collate_fn([0]).labels


def _only_ranks(loaded: LoadedModel, labels: Any) -> bool:
    """Tell whether the one output is a logit or a cross-encoder's score, not on the labels' scale."""
    if labels is None or not loaded.task or loaded.task.values not in ((), (1,)):
        return False
    return loaded.task.metric == "spearman" or are_binary(labels)


def _task(loaded: LoadedModel, batch: Batch, output: Any) -> ModelTask:
    found = dict(walk(output))
    if generates(loaded.model):
        return ModelTask("wer")
    if holds_boxes(output) or "pred_boxes" in found:
        return ModelTask("map", takes_list=holds_boxes(output))
    named = [tensor for name, tensor in found.items() if name.endswith("logits") or name == "out"]
    first = next(iter(named or found.values()), None)
    if first is None or first.ndim not in (1, 2, 3, 4):
        return ModelTask()
    if first.ndim == 1 or (first.ndim == 2 and (first.shape[1] == 1 or loaded.is_regressor)):
        problem = getattr(getattr(loaded.model, "config", None), "problem_type", "regression")
        return ModelTask("r2" if problem == "regression" else "spearman", values=tuple(first.shape[1:]))
    if first.ndim == 2:
        return ModelTask(TOP1, classes=first.shape[1])
    if first.ndim == 3:
        if loaded.takes_audio and (named or ROOT in found):
            return ModelTask("wer")
        return ModelTask(TOP1 if named else "cosine")
    given = batch.tensors[0]
    return ModelTask("psnr" if not named and first.shape[1:2] == given.shape[1:2] else "miou")
