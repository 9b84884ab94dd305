"""Meeting each budget of a job, and reporting on it."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from thinner.backends.latency_cost import LatencyCost
from thinner.calibration.metrics import Evaluator, Score
from thinner.compression.analyze import describe_groups, graph_notes
from thinner.compression.budget import Budget
from thinner.compression.job import Candidate, Job
from thinner.compression.space import SearchSpace
from thinner.compression.speedup import SpeedupSearch
from thinner.core.errors import BudgetError
from thinner.core.state import set_modes
from thinner.report import Point, Scores
from thinner.report.result import Result, compare

STEERED = "eval_data steered the choice of size, so its score flatters. Confirm it on other data."


def solve_budgets(
    budgets: Sequence[Budget], job: Job, steps: int, evaluator: Evaluator | None, modes: dict[str, bool]
) -> list[Result]:
    """A result for each budget, in the original's `modes`. All of them are checked before the long work."""
    shrinker, graph = job.shrinker, job.shrinker.graph
    job.harness.kernel_times.save()
    try:
        pace = _take_aim(budgets, job)
    except BudgetError as error:
        raise BudgetError(f"{error}{_without_portable(job, budgets[0])}") from None
    before = evaluator.score(graph.model) if evaluator else None
    results = []
    for index, budget in enumerate(budgets):
        scores = None
        if evaluator and before and budget.name == "max_drop":
            found = job.within_drop(evaluator, before, budget.value, steps, index)
            found.notes.append(STEERED)
            scores = _with_errors(evaluator, graph.model, before, found)
        else:
            make = partial(job.at_speed, pace) if pace else job.within
            found = make(budget.value, steps, index)
            if evaluator and before:
                scores = Scores(before=before, after=evaluator.score(found.scored), on="eval_data")
        result = compare(
            job.harness,
            found.model,
            shrinker.sample,
            shrinker.outputs,
            artifact=found.artifact,
            times=found.times,
            agreement=found.agreement,
            metric=scores,
            parts=found.parts,
            frozen=[group for group in describe_groups(graph) if group.frozen],
            training=found.training,
            requested=budget.value if budget.name == "speedup" else None,
            predicted=pace.predicted(found.share) if pace and job.harness.remote_table else None,
            portable=bool(job.portable),
            notes=graph_notes(graph) + found.notes,
        )
        set_modes(
            result.model.train(modes[""]), {found.names[n]: modes[n] for n in found.names.keys() & modes}
        )
        results.append(result)
    add_curve(budgets, results)
    return results


def add_curve(budgets: Sequence[Budget], results: Sequence[Result]) -> None:
    """Put the outcomes of several budgets in each one's report."""
    if results[1:]:
        curve = list(map(point_of, budgets, results))
        for result in results:
            result.report.curve = curve


def _take_aim(budgets: Sequence[Budget], job: Job) -> SpeedupSearch | None:
    """Refuse what cannot be met, and narrow the menu to what the lowest budget needs."""
    shrinker, pace = job.shrinker, None
    shares = [budget.share or 0.5 for budget in budgets]
    if isinstance(shrinker.cost, LatencyCost):
        pace = SpeedupSearch(job.harness, shrinker.floor)
        if requests := [budget.value for budget in budgets if budget.name == "speedup"]:
            pace.check_reach(max(requests), shrinker.space(), shrinker.shims)
            shares = [pace.share_for(max(requests))]
    for budget in budgets:
        if budget.name != "speedup":
            budget.check_reach(shrinker.floor, shrinker.graph)
    shrinker.aim_at(min(shares))
    if pace:
        pace.floor = shrinker.floor
    return pace


def _without_portable(job: Job, budget: Budget) -> str:
    if not (wider := job.shrinker.wider):
        return ""
    if (
        least := SearchSpace(wider, job.shrinker.cost, job.shrinker.grains[-1]).floor()
    ) >= job.shrinker.floor:
        return ""
    reach = (
        f"about {SpeedupSearch(job.harness, least).predicted(least):.2g}x"
        if budget.name == "speedup"
        else f"{least:.3f}"
    )
    return f" That is with portable=True; without it, {reach} is within reach."


def _with_errors(evaluator: Evaluator, original: nn.Module, before: Score, found: Candidate) -> Scores:
    after = evaluator.with_error(found.scored, found.score or before)
    return Scores(before=evaluator.with_error(original, before), after=after, on="eval_data")


def point_of(budget: Budget, result: Result) -> Point:
    """A result's place on a curve."""
    report = result.report
    return Point(
        budget=str(budget),
        speedup=report.speedup,
        macs=report.after.macs / max(report.before.macs, 1),
        agreement=report.agreement,
        metric=report.metric.after if report.metric else None,
    )
