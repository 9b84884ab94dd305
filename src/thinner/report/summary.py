"""The report on a smaller model."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, computed_field, model_serializer
from rich.console import RenderableType
from rich.text import Text

from thinner.backends.measurement import Measurement, Speedup
from thinner.calibration.agreement import Agreement
from thinner.calibration.metrics import Score
from thinner.core.printable import Printable
from thinner.core.uncertainty import Interval
from thinner.report import wording
from thinner.report.analysis import GroupInfo, frozen_table
from thinner.report.command import current_command
from thinner.report.compiled import Compilation
from thinner.report.page import render
from thinner.report.verdict import Quality, quality, verdict
from thinner.training import TrainingSummary


class Part(BaseModel):
    """What is left of one group, layer or block."""

    name: str
    way: str
    """Such as channels, block (from 1 to 0), weights (that are not zero), or a factorization's form."""
    before: int
    after: int
    damage: float | None = None
    """Its share of all the damage, as predicted before the refit."""


class Figure(BaseModel):
    """Something that one verb changes, and that a Measurement does not hold."""

    name: str
    before: int
    after: int
    unit: Literal["bytes"] | None = None

    @property
    def share(self) -> float:
        """What is left of it."""
        return self.after / max(self.before, 1)


class Scores(BaseModel):
    """The task metric, and what it was taken on."""

    before: Score
    after: Score
    on: Literal["eval_data", "held-out samples"]
    interval: Interval | None = None
    """The 95% interval of the change. Both models saw the same samples, so it is narrower than their own."""

    def model_post_init(self, context: Any) -> None:
        self.interval = self.interval or self.after.change_from(self.before)


class Point(BaseModel):
    """The outcome of one of several budgets."""

    budget: str
    """As it was asked for, such as "speedup=2"."""
    speedup: Speedup
    macs: float
    """The share kept."""
    agreement: Agreement
    metric: Score | None = None


class Report(Printable):
    """What a verb gained, and what that cost."""

    before: Measurement
    after: Measurement
    speedup: Speedup
    agreement: Agreement
    """With the original, on samples held out from fitting."""
    metric: Scores | None = None
    figures: list[Figure] = Field(default_factory=list)
    """The verb's own. On the page, the first two stand in for the shares of the MACs and the parameters."""
    outcome: str = ""
    """Where speed was not the aim, what was done. The verdict goes on from it to the measured speed."""
    sparsity: float | None = None
    """The share of zeros among the weights of the layers that were made sparse."""
    parts: list[Part] = Field(default_factory=list)
    compilation: Compilation | None = None
    """For the sparse runtime, each layer's kernel."""
    frozen: list[GroupInfo] = Field(default_factory=list)
    training: TrainingSummary | None = None
    notes: list[str] = Field(default_factory=list)
    requested: float | None = None
    """The speed-up that was asked for."""
    predicted: float | None = None
    """The speed-up on another machine, by the table that was measured there."""
    precision: Literal["int8"] | None = None
    """If set, `after`, `speedup`, `agreement` and `metric` are those of the quantized file."""
    unquantized: list[str] = Field(default_factory=list)
    """The layers that the quantized file leaves in float."""
    instead_of_int8: str | None = None
    """Why the result is in float, if int8 was asked for."""
    portable: bool = False
    """Whether the model works without thinner."""
    curve: list[Point] = Field(default_factory=list)
    """Every budget of the call, if there were several."""
    versions: dict[str, str] = Field(default_factory=dict)
    command: str = Field(default_factory=current_command)
    """The call or the command line that repeats the job."""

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
        if self.curve:
            yield wording.budgets(self)
        if self.parts:
            yield wording.parts(self)
        if self.compilation:
            yield self.compilation.table()
        if self.unquantized:
            yield Text(f"{wording.LEFT_IN_FLOAT}: {', '.join(self.unquantized)}.")
        yield from frozen_table(self.frozen)
        yield from map(Text, self.notes)

    def to_html(self) -> str:
        """As one page that needs no other file, no network and no script."""
        return render("page.html", self)

    def _repr_html_(self) -> str:
        return render("fragment.html", self)
