"""What a model is for, as its output shows, and the metric that follows from that."""

import logging
from typing import Any

from thinner.calibration.metrics import MetricSpec, WordErrorRate
from thinner.calibration.metrics.detection import holds_boxes
from thinner.calibration.metrics.score import PERPLEXITY, TOP1
from thinner.calibration.metrics.words import are_texts
from thinner.calibration.targets import generates, started
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.output_spec import ROOT
from thinner.core.outputs import walk
from thinner.core.state import device_of, evaluating
from thinner.sources.loaded import Loaded, Task
from thinner.sources.values import are_binary

log = logging.getLogger(__name__)


def try_on(loaded: Loaded, batch: Batch) -> Task:
    """Run the model on a batch, and note in `loaded` what it does."""
    loaded.task = _task(loaded, batch, output_of(loaded, batch))
    return loaded.task


def output_of(loaded: Loaded, batch: Batch) -> Any:
    """Run the model on a batch, and blame the data if it fails."""
    with evaluating(loaded.model):
        return started(loaded.model, batch.to(device_of(loaded.model))).attempt(loaded.model)


def metric_for(loaded: Loaded, data: Any, stated: MetricSpec = None) -> MetricSpec:
    """The metric for data that `open_data` gave: as stated, else as its labels or the task call for."""
    metric = stated or loaded.options.metric
    labels = labels_of(data)
    if labels is None and metric != PERPLEXITY:
        if not (metric := metric or (loaded.task.metric if loaded.task else None)):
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
    """The labels of the first sample of data that `open_data` gave, if it has any."""
    return data.collate_fn([0]).labels


def _only_ranks(loaded: Loaded, labels: Any) -> bool:
    """Whether the one output is a logit or a cross-encoder's score, which is not on the labels' scale."""
    if labels is None or not loaded.task or loaded.task.values not in ((), (1,)):
        return False
    return loaded.task.metric == "spearman" or are_binary(labels)


def _task(loaded: Loaded, batch: Batch, output: Any) -> Task:
    found = dict(walk(output))
    if generates(loaded.model):
        return Task("wer")
    if holds_boxes(output) or "pred_boxes" in found:
        return Task("map", takes_list=holds_boxes(output))
    named = [tensor for name, tensor in found.items() if name.endswith("logits") or name == "out"]
    first = next(iter(named or found.values()), None)
    if first is None or first.ndim not in (1, 2, 3, 4):
        return Task()
    if first.ndim == 1 or (first.ndim == 2 and (first.shape[1] == 1 or loaded.regresses)):
        problem = getattr(getattr(loaded.model, "config", None), "problem_type", "regression")
        return Task("r2" if problem == "regression" else "spearman", values=tuple(first.shape[1:]))
    if first.ndim == 2:
        return Task(TOP1, classes=first.shape[1])
    if first.ndim == 3:
        spells = loaded.hears and (named or ROOT in found)
        return Task("wer" if spells else TOP1 if named else "cosine")
    given = batch.tensors[0]
    return Task("psnr" if not named and first.shape[1:2] == given.shape[1:2] else "miou")
