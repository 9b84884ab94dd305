"""What the verbs tell the user: plain data that prints as tables and converts to JSON."""

# ruff: noqa: F401
from thinner.report.findings import Choice, Figure, GroupInfo, Length, Part, Point, Scores
from thinner.report.summary import NOTICEABLE, SHORTFALL, Analysis, Report
