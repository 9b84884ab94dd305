"""Task metrics, such as top-1, perplexity and mAP, each with its standard error."""

from thinner.calibration.metrics.evaluator import Evaluator as Evaluator
from thinner.calibration.metrics.evaluator import MetricSpec as MetricSpec
from thinner.calibration.metrics.evaluator import evaluate as evaluate
from thinner.calibration.metrics.score import Score as Score
from thinner.calibration.metrics.vision import MeanAveragePrecision as MeanAveragePrecision
from thinner.calibration.metrics.vision import PeakSignalNoiseRatio as PeakSignalNoiseRatio
from thinner.calibration.metrics.words import WordErrorRate as WordErrorRate
