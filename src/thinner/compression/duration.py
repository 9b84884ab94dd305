"""Guessing how long a job will take, for the lines of progress."""

from functools import partial

from thinner.calibration.context import ModelContext
from thinner.core.outputs import outputs_on
from thinner.core.progress import expect, is_shown
from thinner.core.timing import seconds_of
from thinner.core.weights import device_of

_PASSES, _SECONDS_AN_OP = {False: 5, True: 10}, {False: 0.1, True: 0.5}
"""A job's forward passes over the sample, and its fixed cost, by whether its budget is in time."""
_PASSES_A_STEP = 5


def expect_job(context: ModelContext, budgets: int, steps: int, *, in_time: bool) -> None:
    """Time one batch, and tell the display of progress what the job should take."""
    if is_shown():
        sample, batch = context.sample, context.sample.largest_batch
        seconds = seconds_of(partial(outputs_on, context.original, [batch]), device_of(context.original))
        passes = _PASSES[in_time] * len(sample.fitting + sample.unseen + sample.reserved)
        fixed = _SECONDS_AN_OP[in_time] * len(context.graph.traces[0].ops) * min(seconds / 0.05, 1)
        expect((passes * seconds + fixed) * (1 + budgets) / 2 + _PASSES_A_STEP * steps * budgets * seconds)
