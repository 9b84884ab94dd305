"""What each way to shrink is worth at half the MACs, left out and alone, beside the plain alternatives."""

import sys
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import share_of_macs, timed
from benchmarks.field.models import entry_of, is_transformer
from benchmarks.peers.fewer_positions import TokenMerging, resized
from benchmarks.results import Results, Row, cell, markdown_table
from benchmarks.tasks import BATCH, SAMPLES, Task
from thinner.core.errors import BudgetError
from thinner.core.products import fast_products

TASKS = "deit,mobilenetv2,efficientnet"
WAYS = ("resolution", "tokens", "channels", "rank", "blocks")
USING = (
    {"thinner": None}
    | {f"no-{way}": [other for other in WAYS if other != way] for way in WAYS}
    | {f"only-{way}": [way] for way in WAYS}
)
MACS, SIDE, MERGED = 0.5, 160, 16
"""The budget, and the side and the merges in each layer with which the plain ways come nearest to it."""
COLUMNS = {
    "Samples": ("samples", "{}"),
    "Top-1": ("score", "{:.2f}"),
    "Agreement": ("agreement", "{:.1f}"),
    "KL": ("kl", "{:.3f}"),
    "MACs kept": ("macs", "{:.3f}"),
    "Seconds": ("seconds", "{:.0f}"),
    "Chosen": ("chosen", "{}"),
}


def make(task: Task, tool: str, samples: int) -> tuple[nn.Module, Row]:
    """A tool's model, with what thinner chose."""
    if tool == "plain":
        return TokenMerging(task.model, MERGED) if is_transformer(task) else resized(task.model, SIDE), {}
    data = task.calibration[:: SAMPLES // samples][: samples // BATCH]
    result, seconds = timed(partial(thinner.compress, task.model, data, macs=MACS, using=USING[tool]))
    print(result.report, file=sys.stderr)
    parts = result.report.parts
    positions = [part for part in parts if part.way.startswith(("resolution", "tokens"))]
    others = Counter(part.way for part in parts if part not in positions)
    chosen = [f"{part.way} {part.after} of {part.before}" for part in positions]
    chosen += [f"{way} in {count}" for way, count in others.items()]
    return result.model, {"seconds": seconds, "chosen": "; ".join(chosen)}


@torch.no_grad()
def answers(model: nn.Module, task: Task) -> Tensor:
    """The logarithms of a model's probabilities on the test set."""
    images = (
        x.contiguous(memory_format=torch.channels_last) for batch, _ in task.test for x in batch.split(8)
    )
    with fast_products(torch.device("cpu")):
        return torch.cat(list(map(model.eval(), images))).log_softmax(1)


def scores(got: Tensor, wanted: Tensor, task: Task) -> Row:
    labels = torch.cat([labels for _, labels in task.test])
    return {
        "score": float(task.grade(got, labels).mean()),
        "agreement": float(task.grade(got, wanted.argmax(1)).mean()),
        "kl": float(F.kl_div(got, wanted, reduction="batchmean", log_target=True)),
    }


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--tasks", default=TASKS, help="image models of the field, or timm:NAME")
    add_names(parser, "--tools", ("plain", *USING))
    parser.add_argument("--samples", type=int, choices=(256, SAMPLES), default=SAMPLES)
    options = parser.parse_args()
    results = Results(options.results, keys=("task", "tool", "samples"))
    for name in options.tasks.split(","):
        task = entry_of(name).load(options.data)
        wanted = answers(task.model, task)
        results.add(task=name, tool="original", samples=0, macs=1.0, **scores(wanted, wanted, task))
        for tool in options.tools:
            keys = {"task": name, "tool": tool, "samples": 0 if tool == "plain" else options.samples}
            try:
                model, row = make(task, tool, options.samples)
                row |= scores(answers(model, task), wanted, task) | {"macs": share_of_macs(model, task)}
            except BudgetError:
                row = {"chosen": "out of reach"}
            results.add(**keys, **row)
    lines = [
        [entry_of(row["task"]).title, row["tool"], *(cell(row, *column) for column in COLUMNS.values())]
        for row in results.rows
    ]
    print(markdown_table(["Model", "Tool", *COLUMNS], lines))


if __name__ == "__main__":
    main()
