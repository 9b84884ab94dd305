"""The report on a model whose cost depends on its input."""

from thinner.backends.measure import Latency, Measurement
from thinner.report.summary import Report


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
