"""thinner's file, through its public API alone."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from unittest.mock import patch

from benchmarks.cost import PeakMemory, forward_seconds
from benchmarks.field.models import Goal
from benchmarks.field.standings import FLOAT32, OURS, Request, by_tool, rival_of
from benchmarks.results import Row
from benchmarks.serving import PRECISIONS, tensors_of
from benchmarks.tasks import Inputs, Task


def budget_for(tools: dict[str, Goal], rows: list[Row]) -> dict[str, list[float]]:
    """The budget of one call, with a value for each tool.

    To match the rivals, thinner is told no speed, as they are not, and an embedder only the best one's size.
    The tool that names no runtime gets no budget either.
    A speed-up is over the float32 original in the tool's runtime.
    """
    tool, goal = next(iter(tools.items()))
    if not OURS[tool].runtime:
        return {}
    rival, original = rival_of(tool, rows), by_tool(rows)[FLOAT32[OURS[tool].runtime]]
    if goal.target == 1:
        return {"max_bytes": [rival["bytes"]]} if "long" in rival else {"macs": [1]}
    return {
        "speedup": [round(goal.target * rival["speed"] / original["speed"], 2) for goal in tools.values()]
    }


def make(
    request: Request, task: Task, example: Inputs, budget: dict[str, list[float]], files: list[Path]
) -> list[Row]:
    """Compress with an empty cache, and export each result. A row holds its figures, or the refusal."""
    import thinner

    options = {**budget, "example": example, "threads": 1, **request._asdict()}
    one_pass = forward_seconds(task)
    try:
        with (
            TemporaryDirectory() as cache,
            patch.dict(os.environ, THINNER_CACHE=cache),
            PeakMemory() as memory,
        ):
            start = process_time()
            results = thinner.compress(task.model, task.calibration, **options)
            seconds = process_time() - start
    except thinner.ThinnerError as error:
        return [{"runtime": request.runtime, "precision": "", "error": str(error)} for _ in files]
    batches = [*task.calibration, *(inputs for inputs, _ in task.test)]
    data_bytes = sum(tensor.nbytes for batch in batches for tensor in tensors_of(batch))
    rows = []
    for file, result in zip(files, results if budget else [results], strict=True):
        result.export(file, overwrite=True)
        print(report := result.report, file=sys.stderr)
        runtime = "onnxruntime" if report.after.latency.runtime == "eager" else report.after.latency.runtime
        rows.append(
            {
                "runtime": runtime,
                "precision": PRECISIONS[report.float_type] if runtime == "openvino" else "f32",
                "asked": report.requested,
                "seconds": seconds,
                "passes": seconds / one_pass,
                "gigabytes": (memory.most - data_bytes) / 1e9,
                "estimate": report.agreement.drop.points,
                "macs": report.after.macs / report.before.macs,
                "reported_precision": report.precision,
                "unquantized": len(report.unquantized),
                "damage": report.agreement.damage,
                "simulated_damage": report.simulated_damage,
            }
        )
    return rows
