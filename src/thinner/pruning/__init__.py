"""Structured pruning: criteria score each group's units from evidence, and the lowest are cut."""

from thinner.pruning import criteria
from thinner.pruning.evidence import Evidence
from thinner.pruning.scoring import Criterion, check_criterion, score_groups

__all__ = ["Criterion", "Evidence", "check_criterion", "criteria", "score_groups"]
