"""Structured pruning: criteria score each group's units from evidence, and the lowest are cut."""

# ruff: noqa: F401
from thinner.pruning import criteria  # they register themselves
from thinner.pruning.evidence import Criterion, Evidence, check_criterion, score_groups
