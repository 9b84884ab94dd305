"""Meeting each budget of a job, and reporting on the results."""

from collections.abc import Sequence

from thinner.calibration.context import ModelContext
from thinner.compression.analyze import describe_groups, graph_notes
from thinner.compression.budget import Budget
from thinner.compression.fastest import FastestSearch
from thinner.compression.file_size import least_share, within_bytes
from thinner.compression.finish import Candidate
from thinner.compression.job import Job
from thinner.compression.judge import Judge
from thinner.compression.notes import describe_changes
from thinner.compression.precisions import enough_for
from thinner.compression.space import SearchSpace
from thinner.compression.speedup import SpeedupSearch
from thinner.compression.within_drop import DropSearch
from thinner.core.errors import BudgetError
from thinner.core.state import set_modes
from thinner.report import Point, Scores
from thinner.report.result import Result, compare

STEERED = "eval_data steered the choice of size, so its score flatters. Confirm it on other data."


def solve_budgets(
    budgets: Sequence[Budget], job: Job, context: ModelContext, steps: int, judge: Judge | None = None
) -> list[Result]:
    """Return a result for each budget, after checking them all. One in lost quality needs a `judge`."""
    if judge and budgets[0].is_default and not job.harness.remote_table:
        search = FastestSearch(job, judge, budgets[0].value, steps)
        result = _result(search.run(), budgets[0], job, context, judge)
        result.report.curve, result.report.choice = search.curve, search.choice
        return [result]
    try:
        _check_reach(budgets, job)
    except BudgetError as error:
        raise BudgetError(f"{error}{_without_portable(job, budgets[0])}{_left_alone(job)}") from None
    finally:
        job.harness.kernel_times.save()
    if context.evaluator:  # so that a metric fails before the long work
        context.evaluator.score(context.original)
    results = []
    for number, budget in enumerate(budgets):
        if judge:
            candidate = DropSearch(job, judge, budget.value, steps, number).run()
        elif budget.name == "speedup":
            candidate = job.at_speed(budget.value, steps, number)
        elif budget.name == "max_bytes":
            candidate = within_bytes(budget, job, steps, number)
        else:
            candidate = job.within(budget.value, steps, number)
        results.append(_result(candidate, budget, job, context, judge))
    if len(results) > 1:
        curve = list(map(point_of, budgets, results))
        for result in results:
            result.report.curve = curve
    return results


def point_of(budget: Budget, result: Result) -> Point:
    """Return a result's place on the curve of quality against size."""
    report = result.report
    assert report.speedup
    return Point(
        budget=str(budget),
        speedup=report.speedup,
        macs=report.after.macs / max(report.before.macs, 1),
        agreement=report.agreement,
        metric=report.metric.after if report.metric else None,
    )


def _result(
    candidate: Candidate, budget: Budget, job: Job, context: ModelContext, judge: Judge | None
) -> Result:
    changes, scores = describe_changes(candidate.config, job.shrinker.parts), candidate.scores
    if evaluator := context.evaluator:
        before, after = (
            evaluator.score(context.original),
            scores.after if scores else evaluator.score(candidate.served),
        )
        if judge and judge.by_eval_data:
            before, after = map(evaluator.with_error, (context.original, candidate.served), (before, after))
            candidate.notes.append(STEERED)
        scores = Scores(before=before, after=after, on="eval_data")
    result = compare(
        job.harness,
        candidate.model,
        context.sample,
        context.outputs,
        artifact=candidate.artifact,
        times=candidate.times,
        agreement=candidate.agreement,
        metric=scores,
        by_length=job.aims_at_time and context.example is context.sample.typical,
        frozen=[group for group in describe_groups(context.graph) if group.frozen],
        training=candidate.training,
        requested=budget.value if budget.name == "speedup" else None,
        predicted=candidate.predicted,
        portable=bool(job.portable),
        notes=graph_notes(context.graph) + candidate.notes + changes.pop("notes"),
        **changes,
    )
    if result.model is candidate.model:  # a back end's own module may only do inference
        modes = {new: context.modes[old] for old, new in candidate.names.items() if old in context.modes}
        set_modes(result.model.train(context.modes[""]), modes)
    return result


def _check_reach(budgets: Sequence[Budget], job: Job) -> None:
    """Refuse what cannot be met, and narrow the parts to what the lowest budget needs."""
    shrinker, shares = job.shrinker, [budget.share or 0.5 for budget in budgets]
    if budgets[0].name == "speedup":
        request = max(budget.value for budget in budgets)
        if enough_for(request, job.roundings):
            return
        if job.roundings:
            job.round_as(max(job.roundings, key=lambda rounding: rounding.speedup))
        job.search.check_reach(request, shrinker.space(), shrinker.shims)
        shrinker.aim_at(job.search.share_for(request))
        job.search.floor = shrinker.floor
    elif budgets[0].name == "max_bytes":
        shrinker.aim_at(min(least_share(budget, job) for budget in budgets))
    elif min(shares) < 1:
        for budget in budgets:
            budget.check_reach(shrinker.floor, shrinker.graph)
        shrinker.aim_at(min(shares))


def _without_portable(job: Job, budget: Budget) -> str:
    """Say what would be within reach without `portable`, if that is more."""
    shrinker = job.shrinker
    if not shrinker.wider:
        return ""
    least = SearchSpace(shrinker.wider, shrinker.cost, shrinker.grids[-1]).floor()
    if least >= shrinker.floor:
        return ""
    reach = f"{least:.3f}"
    if budget.name == "speedup":
        reach = f"about {SpeedupSearch(job.harness, least).predicted(least):.2g}x"
    return f" That is with portable=True; without it, {reach} is within reach."


def _left_alone(job: Job) -> str:
    """Say why the model's positions cannot shrink, if there is a reason."""
    parts = job.shrinker.parts
    transforms = parts.in_order(parts.of_positions(parts.found))
    return "".join(f" {note}" for each in transforms for note in each.report_fields({})["notes"])
