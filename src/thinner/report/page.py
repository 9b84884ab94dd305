"""A report as HTML."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from thinner.report import wording
from thinner.report.analysis import frozen_table
from thinner.report.chart import Chart
from thinner.report.verdict import verdict

if TYPE_CHECKING:
    from thinner.report.summary import Report

TEMPLATES = Environment(
    loader=PackageLoader("thinner.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["percent"] = "{:.1%}".format


def render(template: str, report: Report) -> str:
    """Fill in "page.html" or "fragment.html"."""
    return TEMPLATES.get_template(template).render(
        report=report,
        wording=wording,
        verdict=verdict(report),
        chart=Chart(report) if report.curve else None,
        frozen=list(frozen_table(report.frozen)),
    )
