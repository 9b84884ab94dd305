"""thinner's file, through its public API alone."""

import sys
from pathlib import Path

from benchmarks.cost import timed
from benchmarks.field.standings import FLOAT32, OURS, by_tool, rival_of
from benchmarks.results import Row
from benchmarks.serving import PRECISIONS
from benchmarks.tasks import Inputs, Task

LEAST_SPEEDUP = 1.01


def request(tool: str, target: float, rows: list[Row]) -> float:
    """The speed-up over the float32 original in the tool's runtime that is `target` times the best rival."""
    original = by_tool(rows)[FLOAT32[OURS[tool].runtime]]
    return max(LEAST_SPEEDUP, round(target * rival_of(tool, rows)["speed"] / original["speed"], 2))


def make(tool: str, task: Task, example: Inputs, speedup: float, file: Path) -> Row:
    """Compress and export. The row holds what the report says, or the refusal."""
    import thinner

    options = {"speedup": speedup, "example": example, **OURS[tool]._asdict()}
    try:
        result, seconds = timed(lambda: thinner.compress(task.model, task.calibration, threads=1, **options))
        result.export(file, overwrite=True)
    except thinner.ThinnerError as error:
        return {"precision": "", "asked": speedup, "error": str(error)}
    report = result.report
    print(report, file=sys.stderr)
    return {
        "precision": PRECISIONS[report.float_type] if options["runtime"] == "openvino" else "f32",
        "asked": speedup,
        "seconds": seconds,
        "macs": report.after.macs / report.before.macs,
        "reported_precision": report.precision,
        "unquantized": len(report.unquantized),
        "damage": report.agreement.damage,
        "simulated_damage": report.simulated_damage,
    }
