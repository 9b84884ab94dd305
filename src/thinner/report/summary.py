"""The report on a new model, as it is printed, shown in a notebook and saved."""

from collections.abc import Iterator
from typing import Any

from pydantic import SerializerFunctionWrapHandler, computed_field, model_serializer
from rich.console import RenderableType
from rich.text import Text

from thinner.core.printable import Printable
from thinner.report import wording
from thinner.report.analysis import frozen_table
from thinner.report.chart import Chart
from thinner.report.findings import Findings
from thinner.report.page import templates_of
from thinner.report.verdict import Quality, quality, verdict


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
        """Return the report as one page that needs no other file, no network and no script."""
        return self._render("page.html")

    def _repr_html_(self) -> str:
        return self._render("fragment.html")

    def _render(self, name: str) -> str:
        template = templates_of("thinner.report").get_template(name)
        chart, frozen = Chart(self) if self.curve else None, list(frozen_table(self.frozen))
        return template.render(
            report=self, wording=wording, verdict=verdict(self), chart=chart, frozen=frozen
        )
