"""Setting a trained adaptive model's threshold to a budget, and reporting what it then costs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from thinner.backends.harness import LatencyHarness
from thinner.backends.measure import Latency, Measurement, Speedup
from thinner.backends.pytorch import Eager
from thinner.calibration.agreement import agreements
from thinner.calibration.context import ModelContext
from thinner.calibration.data_check import check_labels
from thinner.calibration.metrics import Evaluator, Score
from thinner.calibration.metrics.score import TOP1
from thinner.calibration.sample import draw, some_of
from thinner.compression.budget import Budget
from thinner.compression.solve import STEERED
from thinner.core.batches import Batch, read_batches
from thinner.core.errors import DataError
from thinner.core.state import clone
from thinner.core.timing import Times
from thinner.core.uncertainty import Z, ratio_error
from thinner.core.weights import device_of
from thinner.dynamic.tradeoff import Tradeoff, score_inputs
from thinner.graph.costs import count_macs
from thinner.nn.routers import router_of
from thinner.report import NOTICEABLE, Point, Scores
from thinner.report.result import Result, compare
from thinner.report.summary import Report
from thinner.report.wording import plural

_RANKED, _TYPICAL, _COMPARED = 2048, 128, 256
"""How many inputs are ranked by difficulty, are counted and timed, and give the agreement."""


class MeanLatency(Latency):
    """The times of many inputs."""

    mean_ms: float

    def __str__(self) -> str:
        return f"mean {Latency.__str__(self.model_copy(update={'median_ms': self.mean_ms}))}"


class MeanMeasurement(Measurement):
    """A measurement whose `macs` are the mean over inputs, with those of gates, policies and heads."""

    latency: MeanLatency
    worst_macs: int
    """The MACs on the example, if nothing is skipped that the input decides."""

    def figures(self) -> dict[str, str]:
        parameters, macs, *others = super().figures().items()
        return dict([parameters, macs, ("worst-case MACs", f"{self.worst_macs:,}"), *others])


class AdaptiveReport(Report):
    """A report whose `speedup` is a ratio of mean times, and whose `curve` is of several thresholds."""

    before: MeanMeasurement
    after: MeanMeasurement
    method: str | None = None
    threshold: float


@dataclass
class Deployment:
    """The runtime, the inputs and the budget for which an adaptive model's threshold is set."""

    context: ModelContext
    reference: nn.Module
    """The original, on the device that trains and scores. Time is taken on `context.original`."""
    runtime: Eager
    budget: Budget | None
    evaluator: Evaluator | None

    def __post_init__(self) -> None:
        """Score the original, so that data which cannot be scored is refused before any training."""
        outputs, steers = self.context.outputs, bool(self.budget and self.budget.name == "max_drop")
        evaluator = self.evaluator and replace(self.evaluator, outputs=outputs, original=self.reference)
        self.unseen = evaluator.data if evaluator else None
        by_default = evaluator and evaluator.metric is None
        if evaluator and by_default and next(read_batches(self.reference, evaluator.data)).labels is None:
            evaluator = replace(evaluator, metric=TOP1) if outputs.logits or steers else None
        self.evaluator = evaluator
        if evaluator:
            check_labels(evaluator, outputs, steers=steers)
        self.before: Score | None = evaluator.score(self.reference) if evaluator else None

    def inputs(self, otherwise: list[Batch]) -> list[Batch]:
        """Draw the inputs on which the budget is met: of `eval_data` if that is made of batches."""
        with suppress(DataError):
            if self.unseen is not None:
                return _drawn(self.context.original, self.unseen, _RANKED)
        return _drawn(self.context.original, otherwise, _RANKED)

    def tradeoff(self, model: nn.Module, inputs: list[Batch], count: int = _TYPICAL) -> Tradeoff:
        """Prepare to measure the model's costs on `count` inputs that are typical of these."""
        scores, rows = score_inputs(model, inputs, count)
        original, example = self.context.original, self.context.example
        return Tradeoff(original, model, self.runtime, example.size, _drawn(original, rows, count), scores)

    def meet(self, tradeoff: Tradeoff, start: float, **fields: Any) -> Result:
        """Search from `start` for the setting that meets the budget, and report on the model there."""
        budget, evaluator, before = self.budget, self.evaluator, self.before
        if budget and budget.name == "max_drop" and evaluator and before:
            setting = tradeoff.within_drop(evaluator, before, budget.value)
        else:
            setting = tradeoff.within(budget, start) if budget else 0.0
        times = tradeoff.time_pair(setting)
        chosen, *others = self._points(tradeoff, setting, times)
        model = clone(tradeoff.beside_original(setting))
        metric = (
            Scores(before=before, after=chosen.metric, on="eval_data") if before and chosen.metric else None
        )
        report = compare(
            LatencyHarness(self.runtime, self.context.original, self.context.example),
            model,
            self.context.sample,
            self.context.outputs,
            times=times,
            agreement=chosen.agreement,
            metric=metric,
            requested=budget.value if budget and budget.name == "speedup" else None,
            curve=sorted([chosen, *others], key=lambda point: -point.macs) if others else [],
            training=fields.pop("training", None),
        ).report
        router = router_of(model)
        worst = count_macs(model if router.fixed_share else tradeoff.beside_original(0), self.context.example)
        fields |= {
            "before": _mean(report.before, tradeoff.whole, report.before.macs, times[0]),
            "after": _mean(report.after, tradeoff.whole * chosen.macs, worst, times[1]),
            "speedup": chosen.speedup,
            "threshold": float(router.threshold.value),
            "notes": self._notes(tradeoff, chosen) + report.notes[1:],
        }
        return Result(model, AdaptiveReport(**dict(report) | fields), self.context.example)

    def _points(self, tradeoff: Tradeoff, setting: float, times: Times) -> list[Point]:
        """Measure the chosen setting, and then a few on both sides of it."""
        around = {0.0, setting / 2, setting + (1 - setting) / 4, setting + (1 - setting) / 2} - {setting}
        settings = [setting, *sorted(around)] if router_of(tradeoff.model).branches else [setting]
        theirs, *ours = tradeoff.time_pair(*settings[1:], every=2)
        speedups = [_speedup(*times), *(_speedup(theirs, each) for each in ours)]
        models = list(map(tradeoff.at, settings))
        held_out = some_of(self.context.sample.held_out, _COMPARED)
        held_out = [batch.to(device_of(self.reference)) for batch in held_out]
        alike = agreements(self.reference, models, held_out, self.context.outputs)
        return [
            Point(
                budget=str(self.budget) if at == setting else _threshold(model, at),
                speedup=speedup,
                macs=tradeoff.share(at),
                agreement=agreement,
                metric=self.evaluator.score(model) if self.evaluator else None,
            )
            for at, model, speedup, agreement in zip(settings, models, speedups, alike, strict=True)
        ]

    def _notes(self, tradeoff: Tradeoff, chosen: Point) -> list[str]:
        budget, threads = self.budget, self.runtime.threads
        count = sum(batch.size for batch in tradeoff.inputs)
        notes = [
            f"MACs and latency are means over {count:,} typical inputs, gates and heads included, in "
            f"batches of {tradeoff.rows} in eager PyTorch on {device_of(self.context.original)} with "
            f"{plural(threads, 'thread')}. The worst case is for an input of {self.context.example.shapes}."
        ]
        if chosen.macs < 1 and chosen.speedup.median < NOTICEABLE:
            notes.append("The method saves MACs here but no time: its added calls cost what it skips.")
        if budget and budget.name == "speedup" and not tradeoff.reaches(budget.value):
            notes.append(f"No threshold gives {budget.value:g}x, so it was set to divide the MACs by that.")
        if budget and budget.name == "max_drop":
            notes.append(STEERED)
        if budget and self.unseen is None:
            notes.append(
                "The threshold was set on data. If the original was trained on that, new inputs are harder "
                "and will cost more: pass some as eval_data."
            )
        return notes


def _drawn(model: nn.Module, data: Iterable[Any], most: int) -> list[Batch]:
    """Draw up to `most` samples of the data, shuffled, in batches that are quick to run."""
    sample = draw(model, data, max(most, 2))
    return sample.fitting + sample.unseen


def _speedup(before: Times, after: Times) -> Speedup:
    """Return the ratio of the mean times, with its interval."""
    ratio, reach = before.sum() / after.sum(), Z * (ratio_error(before, after) or 0)
    return Speedup(median=ratio, low=max(ratio - reach, 0), high=ratio + reach)


def _mean(measured: Measurement, macs: float, worst: int, seconds: Times) -> MeanMeasurement:
    latency = MeanLatency(**dict(measured.latency or {}), mean_ms=1000 * np.mean(seconds))
    changed: dict[str, Any] = {"macs": round(macs), "worst_macs": worst, "latency": latency}
    return MeanMeasurement(**dict(measured) | changed)


def _threshold(model: nn.Module, setting: float) -> str:
    return f"threshold {float(router_of(model).threshold.value):.3g}" if setting else "nothing skipped"
