"""The Jinja templates of reports, which each package keeps in its folder "templates"."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from thinner.report import wording
from thinner.report.analysis import frozen_table
from thinner.report.chart import Chart
from thinner.report.findings import Findings
from thinner.report.verdict import verdict


@cache
def templates_of(package: str) -> Environment:
    """Return a package's templates. They may use the shared ones, and replace "report.html", the body."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("thinner.report")])
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["percent"] = "{:.1%}".format
    return templates


def render(template: str, report: Findings) -> str:
    """Fill in "page.html" or "fragment.html" with a report."""
    return (
        templates_of("thinner.report")
        .get_template(template)
        .render(
            report=report,
            wording=wording,
            verdict=verdict(report),
            chart=Chart(report) if report.curve else None,
            frozen=list(frozen_table(report.frozen)),
        )
    )
