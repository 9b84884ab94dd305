"""The structure of a model: which channels are coupled, and so can be removed only together.

`recorder` runs the model and notes every op. A rule for each op (`rules`) ties or freezes the axes that it
touches, and tied channels are gathered into `groups`. `edits` changes a model, and `saving` stores it.
"""

from thinner.graph.channels import Cut, Graph
from thinner.graph.flow import Flow
from thinner.graph.groups import Group, Member
from thinner.graph.growth import Growth
from thinner.graph.labels import Axis, Reason
from thinner.graph.recorder import record
from thinner.graph.rules import op_rule
from thinner.graph.trace import Call, Op, Trace, Value

__all__ = [
    "Axis",
    "Call",
    "Cut",
    "Flow",
    "Graph",
    "Group",
    "Growth",
    "Member",
    "Op",
    "Reason",
    "Trace",
    "Value",
    "op_rule",
    "record",
]
