"""The last step of a verb: measuring the new model beside the original, to make its report."""

from typing import Any

from torch import nn

from thinner.backends import read_backend
from thinner.backends.harness import LatencyHarness
from thinner.calibration.context import ModelContext
from thinner.core.state import set_modes
from thinner.report.findings import Scores
from thinner.report.result import Result, compare


def finish(context: ModelContext, model: nn.Module, **fields: Any) -> Result:
    """Time and score a model in eager PyTorch, and hand it over in the modes that the caller's model had.

    `fields` are further fields of the Report, such as `training` and `notes`.
    """
    if evaluator := context.evaluator:
        before, after = evaluator.score(context.original), evaluator.score(model)
        fields["metric"] = Scores(before=before, after=after, on="eval_data")
    harness = LatencyHarness(read_backend(), context.original, context.example)
    result = compare(harness, model, context.sample, context.outputs, **fields)
    set_modes(model, context.modes)
    return result
