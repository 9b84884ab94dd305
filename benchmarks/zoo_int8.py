"""Quantize the 60 models of the zoo for each runtime, and check and time each file with `serving.py` alone.

A file agrees if, on fresh inputs, its error is at most half of what a constant answer would have. Its speed
is over the original's file in float32 in the same runtime. More than one job at once disturbs the timing.
"""

import gc
import math
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import thinner
from benchmarks import serving
from benchmarks.architectures import Architecture, Inputs, call
from benchmarks.exports import awake
from benchmarks.results import Results, Row, cell, markdown_table
from benchmarks.trial import command_line, seconds

SAMPLES, FRESH_SAMPLES = 16, 8
MOST_ERROR = 0.5
NOISE = 0.03
"""The share by which a file may be measured as slower without counting as such."""
FACTOR = 1.5
"""How far the simulated damage may be from the file's."""


def opened(runtime: str, file: Path, example: Inputs, float_type: str = "float32") -> serving.Served:
    if runtime == "onnxruntime":
        return serving.Session(file)
    return serving.OpenVinoSession(file, serving.PRECISIONS[float_type], example)


@torch.no_grad()
def error_of(served: serving.Served, model: nn.Module, samples: list[Inputs]) -> float:
    """The worst output's distance from the model's, over that of the model's outputs from their mean."""
    got = [served.outputs(sample) for sample in samples]
    want = [[leaf for leaf in tree_leaves(call(model, x)) if isinstance(leaf, Tensor)] for x in samples]
    if [tensor.shape for tensor in got[0]] != [tensor.shape for tensor in want[0]]:
        return math.inf
    got, want = ([torch.stack(same).double() for same in zip(*runs, strict=True)] for runs in (got, want))
    errors = [(a - b).norm() / (b - b.mean(0)).norm() for a, b in zip(got, want, strict=True)]
    return float(torch.stack(errors).nan_to_num(math.inf, math.inf).max())


def trial(runtime: str, architecture: Architecture) -> Row:
    """Quantize on random samples without cutting anything, and export."""
    model, example = awake(architecture), architecture.inputs()
    data = [architecture.inputs(4) for _ in range(SAMPLES // 4)]
    fresh = [architecture.inputs() for _ in range(FRESH_SAMPLES)]
    options = {"macs": 1, "precision": "int8", "runtime": runtime, "threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        try:
            result, taken = seconds(lambda: thinner.compress(model, data, **options))
            result.export(file := Path(folder, "int8.onnx"))
        except thinner.ThinnerError as refusal:
            return {"outcome": "refused", "reason": str(refusal)}
        report = result.report
        served = opened(runtime, file, example, report.float_type if runtime == "openvino" else "float32")
        error = error_of(served, model, fresh)
        row = {
            "outcome": "silently wrong"
            if error > MOST_ERROR
            else "agrees"
            if report.precision
            else "in float",
            "reason": report.instead_of_int8,
            "distance": error,
            "unquantized": len(report.unquantized) if report.precision else None,
            "damage": report.agreement.damage,
            # Only a result that was rounded has been simulated.
            "simulated_damage": getattr(report, "simulated_damage", None),
            "seconds": taken,
        }
        try:
            original = opened(runtime, serving.export(model, example, Path(folder, "float.onnx")), example)
        except Exception as failure:
            return row | {"untimed": f"the original gives no file that runs ({type(failure).__name__})"}
        return row | {"speedup": serving.speedup(original.work(example), served.work(example))}


def totals(rows: list[Row]) -> str:
    """The outcomes in one runtime."""
    counts = Counter(row.get("outcome", "failed") for row in rows)
    text = f"{', '.join(f'{outcome}: {count}' for outcome, count in counts.most_common())}."
    if speedups := [row["speedup"] for row in rows if "speedup" in row]:
        slower = sum(speedup < 1 - NOISE for speedup in speedups)
        text += f" The median speed-up is {median(speedups):.2f}, and {slower} of {len(speedups)} are slower."
    pairs = [
        (row["simulated_damage"], row["damage"]) for row in rows if row.get("simulated_damage") is not None
    ]
    if pairs:
        close = sum(max(pair) <= FACTOR * min(pair) for pair in pairs)
        text += f" The simulated damage is within a factor of {FACTOR} for {close} of {len(pairs)}."
    return text


def report(results: Results) -> str:
    """A row for each model in each runtime, then the reasons and the totals."""
    rows = sorted(results.rows, key=lambda row: (row["model"].lower(), row["trial"]))
    columns = {
        "Error": ("distance", "{:.3f}"),
        "Speed-up": ("speedup", "{:.2f}"),
        "Layers in float": ("unquantized", "{}"),
        "Simulated": ("simulated_damage", "{:.2g}"),
        "Damage": ("damage", "{:.2g}"),
        "Seconds": ("seconds", "{:.0f}"),
    }
    table = [
        (row["model"], row["trial"], row.get("outcome", "failed"), *(cell(row, *c) for c in columns.values()))
        for row in rows
    ]
    lines = [markdown_table(("Model", "Runtime", "Outcome", *columns), table), ""]
    lines += [
        f"{row['model']}, {row['trial']}: {row[field]}"
        for row in rows
        for field in ("reason", "untimed", "error")
        if row.get(field)
    ]
    lines += [f"In {name}, {totals(found)}" for name in TRIALS if (found := results.find(trial=name))]
    return "\n".join(lines)


TRIALS = {runtime: partial(trial, runtime) for runtime in ("onnxruntime", "openvino")}

if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # so that the exporter is imported once, before the forks
        serving.export(nn.Linear(2, 2), torch.ones(1, 2), Path(folder, "warm-up.onnx"))
    gc.freeze()
    print(report(command_line(__doc__, "zoo", TRIALS, timeout=600)))
