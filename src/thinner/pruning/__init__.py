"""Structured pruning: criteria score each group's units from evidence, and the lowest are cut."""

from thinner.pruning import criteria  # noqa: F401 (they register themselves)
from thinner.pruning.evidence import Evidence  # noqa: F401
from thinner.pruning.scoring import Criterion, check_criterion, score_groups  # noqa: F401
