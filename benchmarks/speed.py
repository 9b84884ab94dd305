"""Accuracy against speed-up in ONNX Runtime, on one thread at batch 1, beside the pruning peers.

Every file is scored and timed afresh by `serving.py`. With `--files`, the files stay, so that tools can run
apart, in environments of their own, and `--tools ""` can then time all of them in one run. For int8,
see `benchmarks.field`.
"""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks import serving
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import forward_seconds, share_of_macs, timed
from benchmarks.results import Results, Row, cell, markdown_table
from benchmarks.tasks import TASKS, Inputs, Task, load_task


@dataclass(frozen=True)
class Case:
    """What is asked of one model."""

    speedups: list[float]
    macs: list[float]
    """The budgets of the tools that count MACs."""


CASES = {
    "resnet20": Case([1.5, 2], [0.5, 0.33]),
    "resnet18": Case([1.5, 2], [0.6]),
    "mobilenet": Case([1.25], [0.75]),
    "distilbert": Case([3], [0.25]),
}
PEERS = ("torch-pruning", "aimet", "fastnas")
TOOLS = ("original", "thinner", "thinner-macs", *PEERS)


@dataclass
class Bench:
    """One model's files."""

    task: Task
    case: Case
    folder: Path
    device: str

    @cached_property
    def example(self) -> Inputs:
        return serving.example_of(self.task.calibration)

    @cached_property
    def original(self) -> Path:
        file = self.file("original")
        return file if file.exists() else serving.export(self.task.model, self.example, file)

    def file(self, tool: str, index: int = 0) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{tool}-{index}.onnx"

    def speedup(self, file: Path) -> float:
        works = (serving.Session(path, self.device).work(self.example) for path in (self.original, file))
        return serving.speedup(*works)

    def files(self, tool: str) -> Iterator[tuple[Path, Row]]:
        """Each file that a tool makes, with what is known of it so far."""
        if tool == "original":
            yield self.original, {"asked": ""}
        elif tool == "thinner":
            yield from self._ours("speedup", self.case.speedups)
        elif tool == "thinner-macs":
            yield from self._ours("macs", self.case.macs)
        else:
            for macs in self.case.macs:
                yield self._peers(tool, macs)

    def _ours(self, budget: str, values: list[float]) -> Iterator[tuple[Path, Row]]:
        from thinner import compress

        options: dict[str, Any] = {budget: values, "example": self.example, "threads": 1}
        options["using"] = ["channels", "rank", "blocks"]  # as the peers change only weights
        if budget == "speedup":
            options |= {"runtime": "onnxruntime" if self.device == "cpu" else "CUDAExecutionProvider"}
        one_pass = forward_seconds(self.task, batches=4)
        results, seconds = timed(lambda: compress(self.task.model, self.task.calibration, **options))
        for value, result in zip(values, results, strict=True):
            result.export(file := self.file("draft"), overwrite=True)
            kept = result.report.after.macs / result.report.before.macs
            yield file, {"asked": f"{budget}={value:g}", "macs": kept, "passes": seconds / one_pass}

    def _peers(self, tool: str, macs: float) -> tuple[Path, Row]:
        peer, task = import_module(f"benchmarks.peers.{tool.replace('-', '_')}"), self.task
        task.macs = macs
        file = self.file("draft")
        if hasattr(peer, "fastest"):
            model = peer.fastest(task, lambda model: self.speedup(serving.export(model, self.example, file)))
        else:
            model = peer.compress(task)
        return serving.export(model, self.example, file), {
            "asked": f"macs={macs:g}",
            "macs": share_of_macs(model, task),
        }


def table(results: Results, folder: Path) -> str:
    """One line for each file."""
    columns = {
        "Speed-up": ("speedup", "{:.2f}"),
        "Top-1": ("score", "{:.2f}"),
        "MACs kept": ("macs", "{:.2f}"),
        "Forward passes": ("passes", "{:.0f}"),
    }
    lines = [
        [
            TASKS[name](folder).title if tool == "original" else "",
            tool,
            row["asked"],
            *(cell(row, *column) for column in columns.values()),
        ]
        for name in CASES
        for tool in TOOLS
        for row in sorted(results.find(task=name, tool=tool), key=lambda row: row["index"])
    ]
    return markdown_table(["Model", "Tool", "Asked for", *columns], lines)


def run(name: str, bench: Bench, tools: list[str], results: Results) -> None:
    """Make and score the tools' files. Then time those or, with no tools, all that there are."""
    for tool in tools:
        if name == "distilbert" and tool in ("aimet", "fastnas"):
            continue  # they take convolutional networks
        print(f"{name}: {tool}", file=sys.stderr)
        torch.manual_seed(0)
        for index, (made, row) in enumerate(bench.files(tool)):
            file = made.replace(bench.file(tool, index))
            score = bench.task.score(serving.Session(file, bench.device))
            results.add(task=name, tool=tool, index=index, score=score, **row)
    for row in results.find(task=name):
        if row["tool"] in (tools or TOOLS) and (file := bench.file(row["tool"], row["index"])).exists():
            results.add(**row | {"speedup": bench.speedup(file)})


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--tasks", CASES)
    add_names(parser, "--tools", TOOLS)
    parser.add_argument("--files", type=Path, help="a folder in which to keep the ONNX files")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the files run")
    options = parser.parse_args()
    results = Results(options.results, keys=("task", "tool", "index"))
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.tasks:
            folder = Path(options.files or scratch, name)
            run(
                name,
                Bench(load_task(name, options.data), CASES[name], folder, options.device),
                options.tools,
                results,
            )
    print(table(results, options.data))


if __name__ == "__main__":
    main()
