"""thinner's file, through its public API alone."""

import sys
from pathlib import Path

from benchmarks.cost import timed
from benchmarks.field.models import Goal
from benchmarks.field.standings import FLOAT32, OURS, Request, by_tool, rival_of
from benchmarks.results import Row
from benchmarks.serving import PRECISIONS
from benchmarks.tasks import Inputs, Task


def budget_for(tools: dict[str, Goal], rows: list[Row]) -> dict[str, list[float]]:
    """The budget of one call, with a value for each tool.

    To match the rivals, thinner is told no speed, as they are not, and an embedder only the best one's size.
    A speed-up is over the float32 original in the tool's runtime.
    """
    tool, goal = next(iter(tools.items()))
    rival, original = rival_of(tool, rows), by_tool(rows)[FLOAT32[OURS[tool].runtime]]
    if goal.target == 1:
        return {"max_bytes": [rival["bytes"]]} if "long" in rival else {"macs": [1]}
    return {
        "speedup": [round(goal.target * rival["speed"] / original["speed"], 2) for goal in tools.values()]
    }


def make(
    request: Request, task: Task, example: Inputs, budget: dict[str, list[float]], files: list[Path]
) -> list[Row]:
    """Compress in one call, and export each result. A row holds what its report says, or the refusal."""
    import thinner

    options = {**budget, "example": example, "threads": 1, **request._asdict()}
    try:
        results, seconds = timed(lambda: thinner.compress(task.model, task.calibration, **options))
    except thinner.ThinnerError as error:
        return [{"precision": "", "error": str(error)} for _ in files]
    rows = []
    for file, result in zip(files, results, strict=True):
        result.export(file, overwrite=True)
        print(report := result.report, file=sys.stderr)
        rows.append(
            {
                "precision": PRECISIONS[report.float_type] if request.runtime == "openvino" else "f32",
                "asked": report.requested,
                "seconds": seconds,
                "macs": report.after.macs / report.before.macs,
                "reported_precision": report.precision,
                "unquantized": len(report.unquantized),
                "damage": report.agreement.damage,
                "simulated_damage": report.simulated_damage,
            }
        )
    return rows
