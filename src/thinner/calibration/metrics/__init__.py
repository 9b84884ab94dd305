"""Task metrics with their standard errors."""

from thinner.calibration.metrics.classes import is_meaningful
from thinner.calibration.metrics.dense import MeanIoU, PeakSignalNoiseRatio
from thinner.calibration.metrics.detection import MeanAveragePrecision
from thinner.calibration.metrics.evaluator import Evaluator, MetricSpec, evaluate
from thinner.calibration.metrics.metric import Metric
from thinner.calibration.metrics.score import Score
from thinner.calibration.metrics.words import WordErrorRate

__all__ = [
    "Evaluator",
    "MeanAveragePrecision",
    "MeanIoU",
    "Metric",
    "MetricSpec",
    "PeakSignalNoiseRatio",
    "Score",
    "WordErrorRate",
    "evaluate",
    "is_meaningful",
]
