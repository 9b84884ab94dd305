"""Looking a pruning criterion up, checking that it has the data it needs, and running it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from thinner.core.errors import DataError, ThinnerError
from thinner.core.progress import track
from thinner.core.state import seeded
from thinner.graph import Group
from thinner.pruning.evidence import PASS_DATA, PASS_LOSS, Evidence
from thinner.registry import Method, lookup

Criterion: TypeAlias = Callable[[Group, Evidence], Any]
"""Gives each unit of a group a score, as a tensor, array or list. The lowest goes first."""


def check_criterion(
    criterion: str | Criterion, *, has_data: bool, has_labels: bool = True, has_loss: bool = True
) -> Criterion:
    """Return the function behind a criterion, or refuse if it lacks the data, labels or loss it needs."""
    if callable(criterion):
        return criterion
    method = _method(criterion)
    if "data" in method.needs and not has_data:
        raise DataError(f"{method.id!r} needs data. {PASS_DATA} Or choose 'l1-norm', which needs none.")
    instead = "Or choose 'obd', which needs only inputs."
    if "labels" in method.needs and not has_labels:
        raise DataError(f"{method.id!r} needs labels. Pass batches of (inputs, labels). {instead}")
    if "loss" in method.needs and not (has_labels or has_loss):
        raise DataError(f"{method.id!r} needs a loss, and the data has no labels. {PASS_LOSS} {instead}")
    return method.implementation


def may_read_data(criterion: str | Criterion) -> bool:
    """Return whether data could be of any use to the criterion."""
    return callable(criterion) or "data" in _method(criterion).needs


def score_groups(
    criterion: str | Criterion, evidence: Evidence, groups: Iterable[Group]
) -> dict[Group, Tensor]:
    """Return the scores of each group's units, in float64 on the CPU. The lowest goes first."""
    function = check_criterion(
        criterion, has_data=evidence.has_data, has_labels=evidence.has_labels, has_loss=bool(evidence.loss)
    )
    with seeded(evidence.seed):
        return {group: _checked(function(group, evidence), group) for group in track(list(groups), "Scoring")}


def _method(criterion: Any) -> Method:
    if not isinstance(criterion, str):
        raise ThinnerError(
            f"A criterion is an id such as 'l1-norm' or a function (group, evidence) -> scores, "
            f"not a {type(criterion).__name__}."
        )
    return lookup(criterion, "criterion", "reconstruction")


def _checked(result: Any, group: Group) -> Tensor:
    wanted = f"It must return one score for each of the {group.width} units of {group.name!r}."
    try:
        scores = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ThinnerError(f"The criterion returned a {type(result).__name__}. {wanted}") from error
    if scores.shape != (group.width,):
        raise ThinnerError(f"The criterion returned shape {list(scores.shape)}. {wanted}")
    if scores.isnan().any():
        raise ThinnerError(f"The criterion returned NaN for {group.name!r}. Check it, and the data's scale.")
    return scores
