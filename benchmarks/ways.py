"""What each way to shrink is worth at half the MACs, by leaving it out, beside the plain alternatives."""

import sys

from torch import nn

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import share_of_macs, timed
from benchmarks.field.models import FIELD, is_transformer
from benchmarks.peers.fewer_positions import TokenMerging, resized
from benchmarks.results import Results, cell, markdown_table
from benchmarks.tasks import Task

TASKS = ("deit", "mobilenetv2", "efficientnet")
WAYS = ("resolution", "tokens", "channels", "rank", "blocks")
TOOLS = ("original", "plain", "thinner", *(f"no-{way}" for way in WAYS))
MACS, SIDE, MERGED = 0.5, 160, 16
"""The budget, and the side and the merges in each layer with which the plain ways come nearest to it."""


def make(task: Task, tool: str) -> nn.Module:
    if tool == "original":
        return task.model
    if tool == "plain":
        return TokenMerging(task.model, MERGED) if is_transformer(task) else resized(task.model, SIDE)
    using = None if tool == "thinner" else [way for way in WAYS if tool != f"no-{way}"]
    result = thinner.compress(task.model, task.calibration, macs=MACS, using=using)
    print(result.report, file=sys.stderr)
    return result.model


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--tasks", TASKS)
    add_names(parser, "--tools", TOOLS)
    options = parser.parse_args()
    results = Results(options.results, keys=("task", "tool"))
    for name in options.tasks:
        task = FIELD[name].load(options.data)
        for tool in options.tools:
            model, seconds = timed(lambda task=task, tool=tool: make(task, tool))
            found = {"score": task.score(model), "macs": share_of_macs(model, task), "seconds": seconds}
            results.add(task=name, tool=tool, **found)
    columns = {
        "Top-1": ("score", "{:.2f}"),
        "MACs kept": ("macs", "{:.3f}"),
        "Seconds": ("seconds", "{:.0f}"),
    }
    lines = [
        [FIELD[name].title, tool, *(cell(row, *column) for column in columns.values())]
        for name in TASKS
        for tool in TOOLS
        for row in results.find(task=name, tool=tool)
    ]
    print(markdown_table(["Model", "Tool", *columns], lines))


if __name__ == "__main__":
    main()
