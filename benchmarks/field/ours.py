"""thinner's file, through its public API alone."""

import sys
from pathlib import Path

from benchmarks.cost import timed
from benchmarks.field.standings import FLOAT32, OURS, Request, by_tool, rival_of
from benchmarks.results import Row
from benchmarks.serving import PRECISIONS
from benchmarks.tasks import Inputs, Task


def speedup_for(tool: str, target: float, rows: list[Row]) -> float | None:
    """The speed-up over the float32 original in the tool's runtime that is `target` times the best rival.

    To match the rivals, thinner is told no speed, as they are not, and only chooses precisions.
    """
    original = by_tool(rows)[FLOAT32[OURS[tool].runtime]]
    return round(target * rival_of(tool, rows)["speed"] / original["speed"], 2) if target > 1 else None


def make(request: Request, task: Task, example: Inputs, speedups: dict[Path, float | None]) -> list[Row]:
    """Compress for some speeds in one call, and export each to its file. A row holds what the report says."""
    import thinner

    budget = {"speedup": [*speedups.values()]} if all(speedups.values()) else {"macs": [1]}
    options = {**budget, "example": example, "threads": 1, **request._asdict()}
    try:
        results, seconds = timed(lambda: thinner.compress(task.model, task.calibration, **options))
    except thinner.ThinnerError as error:
        return [{"precision": "", "asked": speedup, "error": str(error)} for speedup in speedups.values()]
    rows = []
    for (file, speedup), result in zip(speedups.items(), results, strict=True):
        result.export(file, overwrite=True)
        print(report := result.report, file=sys.stderr)
        rows.append(
            {
                "precision": PRECISIONS[report.float_type] if request.runtime == "openvino" else "f32",
                "asked": speedup,
                "seconds": seconds,
                "macs": report.after.macs / report.before.macs,
                "reported_precision": report.precision,
                "unquantized": len(report.unquantized),
                "damage": report.agreement.damage,
                "simulated_damage": report.simulated_damage,
            }
        )
    return rows
