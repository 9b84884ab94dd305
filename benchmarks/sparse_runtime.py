"""Accuracy beside speed for `runtime="sparse"`, the default `compress` and stock int8, at batch 1.

The models stay in `--files`, so that `--tools ""` can time all of them afresh in one run.
"""

from pathlib import Path

import torch

import thinner
from benchmarks import dense_rivals, serving
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import timed
from benchmarks.kernels import time_pair
from benchmarks.results import Results, cell, markdown_table
from benchmarks.speed import Bench, Case
from benchmarks.tasks import TASKS, ImageNetSample

MODELS = {
    "resnet50": (lambda folder: ImageNetSample(folder, "ResNet-50", "resnet50.a1_in1k", 0.5), 128),
    "distilbert": (TASKS["distilbert"], 256),
}
"""Each task, with its number of calibration samples."""
TOOLS = {"original": None, "sparse": "sparse", "default": "eager", "onnx": None, "stock-int8": None}
"""Those of thinner have a runtime."""


def make(bench: Bench, tool: str, speedup: float, samples: int) -> dict:
    """Write a tool's model, and score it."""
    task = bench.task
    if not TOOLS[tool]:
        return {} if tool == "onnx" else {"score": task.score(opened(bench, tool))}
    options = {"speedup": speedup, "runtime": TOOLS[tool], "example": bench.example, "samples": samples}
    result, seconds = timed(lambda: thinner.compress(task.model, task.calibration, **options))
    result.save(bench.folder / tool, overwrite=True)
    kept = result.report.after.macs / result.report.before.macs
    return {"asked": speedup, "macs": kept, "seconds": seconds, "score": task.score(result.model)}


def opened(bench: Bench, tool: str) -> torch.nn.Module:
    if TOOLS[tool]:
        return thinner.load(bench.folder / tool, bench.task.model)
    if tool == "original":
        return bench.task.model
    if tool == "onnx":
        return serving.Session(bench.original)
    if not (file := bench.file(tool)).exists():
        serving.stock_int8(bench.original, bench.task.calibration, file)
    return serving.Session(file)


def time_all(name: str, bench: Bench, results: Results) -> None:
    rows, works = results.find(task=name), {}
    for tool in {"original", *(row["tool"] for row in rows)}:
        model = opened(bench, tool)
        in_onnx = isinstance(model, serving.Session)
        works[tool] = model.work(bench.example) if in_onnx else serving.eager_work(model, bench.example)
    times = time_pair(works)
    for row in rows:
        results.add(
            **row | {"ms": 1000 * times[row["tool"]], "speedup": times["original"] / times[row["tool"]]}
        )


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--tasks", MODELS)
    add_names(parser, "--tools", TOOLS)
    parser.add_argument("--speedup", type=float, default=3)
    parser.add_argument("--files", type=Path, required=True)
    options = parser.parse_args()
    dense_rivals.keep_freed_memory()
    results = Results(options.results, keys=("task", "tool"))
    for name in options.tasks:
        task, samples = MODELS[name]
        bench = Bench(task(options.data), Case([], []), options.files / name, "cpu")
        for tool in options.tools:
            results.add(task=name, tool=tool, **make(bench, tool, options.speedup, samples))
        if not options.tools:
            time_all(name, bench, results)
    columns = {"asked": "{:g}", "ms": "{:.1f}", "speedup": "{:.2f}", "score": "{:.2f}", "macs": "{:.2f}"}
    lines = [
        [name, tool, *(cell(row, *column) for column in columns.items())]
        for name in MODELS
        for tool in TOOLS
        for row in results.find(task=name, tool=tool)
    ]
    print(markdown_table(["Model", "Tool", "Asked for", "ms", "Speed-up", "Top-1", "MACs kept"], lines))


if __name__ == "__main__":
    main()
