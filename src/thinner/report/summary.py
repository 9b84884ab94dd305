"""The reports that verbs return. That on a new model opens with a verdict, which puts bad news first."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import SerializerFunctionWrapHandler, computed_field, model_serializer
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from thinner.calibration.agreement import Agreement
from thinner.core.printable import Printable
from thinner.report import wording
from thinner.report.findings import Findings, GroupInfo, Scores
from thinner.report.page import Chart, templates_of
from thinner.report.wording import kept, likeness

Quality: TypeAlias = Literal["kept", "much lost", "mostly gone"]

NOTICEABLE = 1.05
"""A smaller speed-up counts as none."""
SHORTFALL = 0.97
"""A requested speed-up counts as met from this share of it, as timings do not repeat more closely."""
_MOST, _NEXT_TO_NOTHING = 0.5, 0.2
"""Agreement under the second share is believed whatever the metric says, unless that has improved."""
_MUCH_OF_METRIC, _MUCH_OF_AGREEMENT = 0.9, 0.75
"""Agreement falls faster than a metric, since the answers that change first were often wrong anyway."""
_KERNELS, _FLOATS = 4, 8
"""So many kinds of kernel are printed for each type, and so many of the layers in float."""
_LEADS = {"mostly gone": "Most of the quality is gone", "much lost": "Much of the quality is lost"}


class Analysis(Printable):
    """The groups of channels in a model, and the smallest size that it can reach."""

    groups: list[GroupInfo]
    """The groups that can be cut."""
    frozen: list[GroupInfo]
    smallest: dict[str, float]
    """The least share of "macs" and of "params" that `compress` can reach."""
    unknown_ops: dict[str, str]
    """Each op without a rule, with a module that runs it."""
    notes: list[str]

    def sections(self) -> Iterator[RenderableType]:
        macs, params = self.smallest["macs"], self.smallest["params"]
        yield Text(
            f"{len(self.groups)} groups can be cut and {len(self.frozen)} are frozen. "
            f"The smallest reachable model keeps {macs:.1%} of the MACs or {params:.1%} of the parameters.",
            style="bold",
        )
        if self.groups:
            yield wording.groups_table(self.groups)
        yield from wording.frozen_table(self.frozen)
        yield from map(Text, self.notes)


class Report(Findings, Printable):
    """What a verb gained and what that cost, with a verdict. It prints as tables, and converts to JSON."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        """Quality beside speed in a sentence, bad news first, and then the size."""
        return verdict(self).text

    @computed_field  # type: ignore[prop-decorator]
    @property
    def quality(self) -> Quality:
        """The verdict on the quality as one of three values, for programs to read."""
        return quality(self)

    @model_serializer(mode="wrap")
    def _verdict_first(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        return {name: fields[name] for name in ("verdict", "quality") if name in fields} | fields

    def sections(self) -> Iterator[RenderableType]:
        yield Text(self.verdict, style="bold" if self.quality == "kept" else "bold red")
        yield wording.comparison(self)
        yield from map(Text, wording.remarks(self))
        if self.texts:
            yield wording.texts(self)
        if self.answers:
            yield wording.answers(self)
        if self.weight_types:
            yield wording.weight_types(self)
        if self.curve:
            yield wording.budgets(self)
        yield from map(Text, wording.choice(self))
        if self.lengths:
            yield wording.lengths(self)
        if self.parts:
            yield wording.parts(self)
        if self.compilation:
            yield self.compilation.table()
        if self.kernels:
            runs = (
                f"In {dtype}: {wording.first_few(ops, _KERNELS)}."
                for dtype, ops in wording.kernels(self).items()
            )
            yield Text(f"{wording.KERNELS}. {' '.join(runs)}")
        if self.unquantized:
            yield Text(f"{wording.LEFT_IN_FLOAT}: {wording.first_few(wording.in_float(self), _FLOATS)}.")
        yield from wording.frozen_table(self.frozen)
        yield from map(Text, self.notes)

    def to_html(self) -> str:
        """Return the report as one page that needs no other file, no network and no script."""
        return self._render("page.html")

    def _repr_html_(self) -> str:
        return self._render("fragment.html")

    def _render(self, name: str) -> str:
        template = templates_of("thinner.report").get_template(name)
        chart, frozen = Chart(self) if self.curve else None, list(wording.frozen_table(self.frozen))
        return template.render(
            report=self, wording=wording, verdict=verdict(self), chart=chart, frozen=frozen
        )


class Verdict(NamedTuple):
    """The outcome in a few sentences."""

    text: str
    slow: bool
    """Whether the speed is bad news."""
    lossy: bool


def quality(report: Findings) -> Quality:
    """Grade how much is left of the original's lead over guessing, by the labels or else by agreement."""
    share, much = _share_left(report)
    return "mostly gone" if share < _MOST else "much lost" if share < much else "kept"


def _share_left(report: Findings) -> tuple[float, float]:
    """Return the share of that lead which is left, and the share under which much counts as lost."""
    metric, agreement = report.metric, report.agreement.kept
    # A metric may not see that one of several outputs or columns is ruined.
    if not metric or (agreement < _MOST and (report.agreement.output or report.agreement.worst_column)):
        return agreement, _MUCH_OF_AGREEMENT
    before, after = metric.before, metric.after
    # A caller's own metric may be upside down, so without training its rise excuses nothing.
    if _has_improved(metric) and (before.chance is not None or report.training):
        return 1.0, _MUCH_OF_METRIC
    if (by_metric := after.kept_of(before)) is not None and agreement >= _NEXT_TO_NOTHING:
        return by_metric, _MUCH_OF_AGREEMENT if after.is_agreement else _MUCH_OF_METRIC
    if before.chance is None and after.higher_is_better and before.value > 0 and not after.is_agreement:
        return min(agreement, after.value / before.value), _MUCH_OF_AGREEMENT
    return agreement, _MUCH_OF_AGREEMENT


def _has_improved(metric: Scores) -> bool:
    """Tell whether the new model is surely the better, as one that was trained may be."""
    if not metric.interval or metric.after.higher_is_better is None:
        return False
    return metric.interval[0] > 0 if metric.after.higher_is_better else metric.interval[1] < 0


def verdict(report: Findings) -> Verdict:
    """Sum a report up. Lost quality comes first, and then a speed that was not delivered."""
    lead, speed, slow = _speed(report)
    size = (
        f"The model keeps {kept(report, 'macs'):.1%} of the MACs and {kept(report, 'parameters'):.1%} of the "
        "parameters."
    )
    if report.weight_types:
        size = f"The file takes {decimal(report.after.bytes)}, {kept(report, 'bytes'):.1%} of the 16-bit one."
    for runtime, speedup in report.elsewhere.items():
        size += f" In {runtime}, it runs at {speedup} the original's speed there."
    if report.instead_of_int8:
        size += f" It is in float, since {report.instead_of_int8}"
    answers, worst = _answers(report), _worst(report.agreement)
    if loss := _LEADS.get(quality(report)):
        rest = f"{lead}. " if lead else ""
        return Verdict(f"{loss}: {answers}{worst}, while {speed}. {rest}{size}", slow, lossy=True)
    first = f"{lead}: {speed}" if lead else speed[0].upper() + speed[1:]
    return Verdict(f"{first}, and {answers}{worst}.{'' if report.outcome else ' ' + size}", slow, lossy=False)


def _speed(report: Findings) -> tuple[str, str, bool]:
    """Return what to say first (or ""), the measured speed in words, and whether that is bad news."""
    speedup, requested = report.speedup, report.requested
    if not speedup:
        return "", "the speed was not measured", False
    speed = f"the measured speed is {speedup} the original's{_where(report)}"
    if report.outcome:
        return report.outcome, speed, False
    if report.choice and report.choice.index is None:
        return "Nothing faster keeps the quality, so this is the original", speed, True
    if predicted := report.predicted:
        lead = f"The table predicts {predicted:.2f}x on its machine"
        return lead, f"here {speed}", predicted < SHORTFALL * (requested or 0)
    if requested and speedup.median < SHORTFALL * requested:
        return f"The request of {requested:g}x was missed", speed, True
    if speedup.median < min(NOTICEABLE, SHORTFALL * (requested or 2)):
        lead = "Fewer MACs bought no time" if report.after.macs < report.before.macs else "No time was saved"
        return lead, speed, True
    if speedup.low <= 1:
        return "The timing was too noisy to show a gain", speed, True
    return "", speed, False


def _where(report: Findings) -> str:
    runtime = report.after.latency.runtime if report.after.latency else "eager"
    if runtime == "sparse":
        return " with the sparse kernels"
    if runtime == "eager":
        return ""
    if not report.precision:
        return f" in {runtime}"
    rest = "" if report.float_type in ("float32", report.precision) else f" and {report.float_type}"
    return f" in {runtime} with {report.precision}{rest}"


def _answers(report: Findings) -> str:
    """Describe the task's metric, and the agreement unless the metric says it all."""
    metric, agreement = report.metric, report.agreement
    if not metric:
        return _agreement(agreement)
    tells = metric.interval and metric.after.kept_of(metric.before) is not None
    if tells and agreement.kept >= _MOST:
        return _metric(metric)
    return f"{_metric(metric)} and {_agreement(agreement)}"


def _metric(metric: Scores) -> str:
    before, after, digits = metric.before, metric.after, metric.before.digits
    start = f"{before.value:.{digits}f}{', which is chance,' if before.is_at_chance else ''}"
    text = f"{before.name} goes from {start} to {after.value:.{digits}f}"
    if not metric.interval:
        return text
    low, high = metric.interval
    return f"{text} (a change of {low:+.{digits}f} to {high:+.{digits}f})"


def _agreement(agreement: Agreement) -> str:
    where = f" in {agreement.output!r}" if agreement.output else ""
    alike = likeness(agreement)
    figure = f"{alike.figure} ({alike.interval or 'too few samples to judge'})"
    if agreement.top1 is not None:
        rare = ", but few of the rarer ones" if agreement.kept < _MOST and agreement.top1 > 80 else ""
        return f"{figure} of the predictions{where} stay the same{rare}"
    text = f"R² against the original{where} is {figure}"
    if agreement.worst_column:
        column, r2 = agreement.worst_column
        return f"{text} but {r2:.4f} in column {column}"
    if agreement.rank_correlation is not None:
        return f"{text}, with a rank correlation of {agreement.rank_correlation:.4f}"
    return text if agreement.cosine is None else f"{text}, with a mean cosine of {agreement.cosine:.4f}"


def _worst(agreement: Agreement) -> str:
    if not agreement.worst:
        return ""
    *others, last = (str(one.sample) for one in agreement.worst)
    return f", worst on samples {', '.join(others)} and {last}" if others else f", worst on sample {last}"
