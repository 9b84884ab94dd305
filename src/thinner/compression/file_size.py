"""Meeting a budget in the bytes of the served file, by keeping ever fewer parameters."""

from thinner.compression.budget import Budget
from thinner.compression.finish import Candidate
from thinner.compression.job import Job
from thinner.core.errors import BudgetError
from thinner.core.weights import named_tensors
from thinner.graph.saving.store import saved_bytes

_ENTRY_BYTES = 112
"""At least what a header of safetensors holds on one tensor, besides its name."""


def least_share(budget: Budget, job: Job) -> float:
    """Return about the share of the parameters that a size leaves, and refuse one that is out of reach."""
    model, precision = job.harness.model, job.harness.precision
    whole = sum(values.nbytes for values in model.parameters())
    if precision and not precision.is_float:
        whole = sum(values.numel() for values in model.parameters()) * precision.weight_bits // 8
    if budget.value < (least := job.shrinker.floor * whole):
        raise _refusal(budget, f"over {least:,.0f}", job)
    return min(budget.value / whole, 1.0)


def within_bytes(budget: Budget, job: Job, steps: int, trial: int) -> Candidate:
    """Return the best model whose file fits. Nothing is cut if the precision alone is enough."""
    share, boldness, candidate = 1.0, 1.02, job.within(1)
    whole = size = _served_bytes(candidate, job)
    if size > budget.value and _round_more(job):
        candidate = job.within(1)
        whole = size = _served_bytes(candidate, job)
    floor = job.shrinker.floor + 1e-9
    while size > budget.value:
        if share <= floor:
            raise _refusal(budget, f"{size:,}", job)
        share = max(share - boldness * max((size - budget.value) / whole, 0.002), floor)
        candidate, boldness = job.within(share, check=False), 2 * boldness
        size = _served_bytes(candidate, job)
    trained = job.within(share, steps, trial, check=False) if steps else candidate
    return trained if trained is candidate or _served_bytes(trained, job) <= budget.value else candidate


def _round_more(job: Job) -> bool:
    """Go on with the rounding that leaves the fewest layers in float. Return whether that is another one."""
    quantized, before = [each for each in job.roundings if not each.precision.is_float], job.harness.options
    if quantized:
        min(quantized, key=lambda rounding: len(rounding.floats)).apply_to(job.harness)
    return (job.harness.precision, job.harness.options.floats) != (before.precision, before.floats)


def _served_bytes(candidate: Candidate, job: Job) -> int:
    """Return the size of the runtime's file or, where it has none, of the saved weights."""
    artifact = candidate.artifact or (
        job.harness.build(candidate.model) if job.harness.backend.suffix else None
    )
    if artifact and artifact.content is not None:
        return len(artifact.content)
    return saved_bytes(candidate.model) + sum(
        len(name) + _ENTRY_BYTES for name in named_tensors(candidate.model)
    )


def _refusal(budget: Budget, least: str, job: Job) -> BudgetError:
    more = "" if job.harness.precision else ", or add precision='int8'"
    return BudgetError(
        f"{budget} cannot be met: the smallest model within reach takes {least} bytes. Ask for more{more}."
    )
