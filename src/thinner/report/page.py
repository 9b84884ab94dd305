"""The Jinja templates of reports, which each package keeps in its folder "templates"."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


@cache
def templates_of(package: str) -> Environment:
    """Return a package's templates. They may use the shared ones, and replace "report.html", the body."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("thinner.report")])
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["percent"] = "{:.1%}".format
    return templates
