"""Taking a metric on data: against its labels or, without any, against the original's predictions."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from thinner.calibration.metrics.classes import score_classes
from thinner.calibration.metrics.regression import ByColumn, Cosine, are_quantities, r_squared
from thinner.calibration.metrics.score import AGREEMENT, PERPLEXITY, TOP1, Metric, Score
from thinner.calibration.metrics.vision import (
    MeanAveragePrecision,
    MeanIoU,
    PeakSignalNoiseRatio,
    holds_boxes,
)
from thinner.calibration.metrics.words import WordErrorRate, are_texts
from thinner.core.batches import Batch, read_batches
from thinner.core.digests import digest_tensors
from thinner.core.errors import DataError, ThinnerError, suggest
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.progress import track
from thinner.core.state import observing, seeded, unwrap
from thinner.core.streams import repeatable
from thinner.core.uncertainty import rank_correlation, ratio_error
from thinner.core.weights import device_of

MetricSpec: TypeAlias = str | Metric | Callable[[nn.Module, Any], float] | None

METRICS: dict[str, Metric] = {
    "cosine": Cosine(),
    "map": MeanAveragePrecision(),
    "miou": MeanIoU(),
    "psnr": PeakSignalNoiseRatio(),
    "r2": ByColumn("r2", r_squared),
    "spearman": ByColumn("spearman", rank_correlation),
    "wer": WordErrorRate(),
}
_FOLDS = 8


def evaluate(
    model: nn.Module,
    data: Iterable[Any],
    metric: MetricSpec = None,
    *,
    outputs: OutputSpec = None,
    original: nn.Module | None = None,
) -> Score:
    """Score a model in eval mode, and return the metric's value with its standard error.

    Args:
        model: Any module. It is left as it was.
        data: Batches of (inputs, labels) or, with an `original`, of inputs alone.
        metric: "top-1", "perplexity", "map", "miou", "psnr", "wer", "cosine", "r2", "spearman", one of these
            with its options, or `metric(model, data)`. By default the labels decide.
        outputs: Which of the model's outputs is scored.
        original: The model whose predictions stand in where there are no labels. The score is then called
            agreement.

    >>> evaluate(nn.Identity(), [(torch.eye(4), torch.tensor([0, 1, 2, 0]))]).value
    75.0
    """
    return Evaluator(data, metric, outputs=outputs, original=original).score(model)


@dataclass
class Evaluator:
    """A metric together with the data to take it on, for scoring several models alike."""

    data: Any
    metric: MetricSpec = None
    higher_is_better: bool | None = None
    """The direction of a metric that is a function."""
    outputs: Outputs | OutputSpec = None
    """Which of the model's outputs hold the predictions."""
    original: nn.Module | None = None
    """The model whose predictions stand in for missing labels."""
    _answers: dict[str, list[Any]] = field(default_factory=dict, init=False)
    _baseline: Score | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        names = (TOP1, PERPLEXITY, *METRICS)
        if not (callable(self.metric) or isinstance(self.metric, Metric) or self.metric in (None, *names)):
            raise ThinnerError(f"There is no metric {self.metric!r}.{suggest(str(self.metric), names)}")
        self.original = None if self.original is None else unwrap(self.original)

    def score(self, model: nn.Module) -> Score:
        """Score a model in one pass over the data, and leave it as it was. The original is scored once."""
        if (model := unwrap(model)) is not self.original:
            return self._measure(model)
        self._baseline = self._baseline or self._measure(model)
        return self._baseline

    def _measure(self, model: nn.Module) -> Score:
        with seeded(0), observing(model, model if self.original is None else self.original):
            return self._by_function(model, self.metric) if callable(self.metric) else self._by_name(model)

    def with_error(self, model: nn.Module, score: Score) -> Score:
        """Give a function's score a standard error from its values on parts of the data, if it can."""
        if callable(self.metric) and isinstance(self.data, list | tuple | torch.utils.data.DataLoader):
            with suppress(Exception), seeded(0):
                batches = repeatable(iter(self.data))
                folds = [batches[i::_FOLDS] for i in range(min(_FOLDS, len(batches)))]
                values = [Evaluator(fold, self.metric).score(model).value for fold in folds]
                error = ratio_error(np.array(values), np.ones(len(values)))
                return score.model_copy(update={"standard_error": error})
        return score

    def _by_function(self, model: nn.Module, function: Callable[[nn.Module, Any], float]) -> Score:
        name = getattr(function, "__name__", "metric").replace("<lambda>", "metric")
        returned = function(model, self.data)
        try:
            value = float(returned)
        except (TypeError, ValueError):
            value = math.nan
        if not math.isfinite(value):
            raise ThinnerError(
                f"The metric {name!r} returned {returned!r:.80}. It must return a finite number."
            )
        return Score(name=name, value=value, higher_is_better=self.higher_is_better)

    def _by_name(self, model: nn.Module) -> Score:
        rest = self._batches(model)
        first = next(rest)
        batches = chain([first], rest)
        chosen: Any = self.metric or _metric_for(first.labels)
        metric = METRICS.get(chosen, chosen) if isinstance(chosen, str) else chosen
        original = self.original if first.labels is None and metric not in (None, PERPLEXITY) else None
        if isinstance(metric, Metric):
            records = [r for batch in batches for r in self._records(metric, model, batch, original)]
            score = metric.score(records)
        else:
            score = score_classes(model, batches, metric, self.outputs, original)
        return score if original is None else score.model_copy(update={"name": f"{score.name} {AGREEMENT}"})

    def _batches(self, model: nn.Module) -> Iterator[Batch]:
        for batch in track(read_batches(model, self.data), "Scoring", total=length_hint(self.data)):
            batch.check_finite("The data")
            yield batch.to(device_of(model))

    def _records(
        self, metric: Metric, model: nn.Module, batch: Batch, original: nn.Module | None
    ) -> list[Any]:
        if original is None and batch.labels is None:
            raise DataError(
                f"The data has no labels to take {metric.name} on. Pass batches of (inputs, labels), or the "
                "original= model to score the agreement with its predictions."
            )
        if original is None:
            predictions, targets = metric.predict(model, batch, self.outputs), metric.targets(batch)
        else:
            theirs = self._predicted(metric, original, batch)
            predictions = theirs if model is original else metric.predict(model, batch, self.outputs)
            targets = list(map(metric.as_target, theirs))
        if len(predictions) != len(targets):
            raise DataError(
                f"A batch gives {len(predictions)} predictions but has {len(targets)} labels. "
                "Give each sample one."
            )
        return list(map(metric.record, predictions, targets))

    def _predicted(self, metric: Metric, original: nn.Module, batch: Batch) -> list[Any]:
        """Return the original's predictions. Small ones are cached by their inputs, as loaders shuffle."""
        key, batch = batch.shapes + digest_tensors(batch.tensors), batch.to(device_of(original))
        found = self._answers.get(key) or metric.predict(original, batch, self.outputs)
        if not metric.bulky:
            self._answers[key] = found
        return found


def _metric_for(labels: Any) -> str | None:
    """Return the metric that the labels call for, if it is not one of classes."""
    if are_texts(labels):
        return "wer"
    if isinstance(labels, Tensor):
        if labels.is_floating_point() and labels.ndim == 4:
            return "psnr"
        return "r2" if are_quantities(labels) else None
    return "map" if holds_boxes(labels) else None
