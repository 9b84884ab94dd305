"""Task metrics, such as top-1, perplexity and mAP, each with its standard error."""

from thinner.calibration.metrics.classes import is_meaningful
from thinner.calibration.metrics.dense import PeakSignalNoiseRatio
from thinner.calibration.metrics.detection import MeanAveragePrecision
from thinner.calibration.metrics.evaluator import Evaluator, MetricSpec, evaluate
from thinner.calibration.metrics.score import Score
from thinner.calibration.metrics.words import WordErrorRate

__all__ = [
    "Evaluator",
    "MeanAveragePrecision",
    "MetricSpec",
    "PeakSignalNoiseRatio",
    "Score",
    "WordErrorRate",
    "evaluate",
    "is_meaningful",
]
