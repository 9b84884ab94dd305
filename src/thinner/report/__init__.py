"""What the verbs tell the user: plain data that prints as tables and converts to JSON."""

from thinner.report.analysis import Analysis, GroupInfo
from thinner.report.exported import Exported
from thinner.report.measurement import Latency, Measurement, Speedup
from thinner.report.summary import Figure, Part, Point, Report, Scores
from thinner.report.verdict import NOTICEABLE, SHORTFALL

__all__ = [
    "NOTICEABLE",
    "SHORTFALL",
    "Analysis",
    "Exported",
    "Figure",
    "GroupInfo",
    "Latency",
    "Measurement",
    "Part",
    "Point",
    "Report",
    "Scores",
    "Speedup",
]
