"""The structure of a model: which channels are coupled, and so can be removed only together.

`recorder` runs the model and notes every op. A rule for each op (`rules`) ties or freezes the axes that it
touches, and tied channels are gathered into `groups`. `edits` changes a model, and `saving` stores it.
"""

# ruff: noqa: F401
from thinner.graph.channels import Cut, Graph, Growth
from thinner.graph.coupling import Group, Member
from thinner.graph.flow import Flow
from thinner.graph.labels import Axis, Reason
from thinner.graph.rules import op_rule
from thinner.graph.runs import record
from thinner.graph.trace import Call, Op, Trace, Value
