"""Every dynamic method beside static `compress`, at the same mean speed in eager PyTorch at batch 1.

The first rows of the test set are `eval_data`, on which thresholds are set. All figures are from later ones.
Models are made and scored, and kept under `--files`. Then all that are there are timed, with nothing beside.
"""

import multiprocessing
import sys
import time
from argparse import Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.results import Results, Row, markdown_table
from benchmarks.tasks import Cifar, Inputs, Labelled, call, load_task

ORIGINAL, STATIC = "original", "compress"


class Case(NamedTuple):
    """A request, how many of the test set's batches are `eval_data`, and the methods to run."""

    speedup: float
    seen: int
    methods: list[str]


DYNAMIC = [method.id for method in thinner.methods("dynamic")]
CASES = {
    "resnet20": Case(1.4, 10, DYNAMIC),
    "resnet56": Case(1.4, 10, DYNAMIC),
    "distilbert": Case(1.5, 7, ["multi-exit", "cascade"]),
}


def make(task: Any, method: str, seen: Labelled, options: Namespace) -> nn.Module:
    """The task's model, made faster by one method."""
    data = task.training(batch=options.batch) if isinstance(task, Cifar) else task.training()
    request: dict[str, Any] = {
        "speedup": None if method == "se" else CASES[options.task].speedup,
        "steps": options.steps,
        "train_on": options.train_on,
        "threads": 1,
    }
    if method == STATIC:
        result = thinner.compress(task.model, data, example=median_row(seen), eval_data=seen, **request)
    else:
        result = thinner.make_adaptive(task.model, data, method=method, eval_data=seen, **request)
    print(method, result.report, sep="\n", file=sys.stderr)
    return result.model


def run(task: Any, options: Namespace, method: str) -> Row:
    """Make, save and score one model."""
    first, start = CASES[options.task].seen, time.perf_counter()
    seen, test = unpadded(task.test[:first]), unpadded(task.test[first:])
    model = task.load_model() if method == ORIGINAL else make(task, method, seen, options)
    row = {"task": options.task, "method": method, "seconds": time.perf_counter() - start}
    thinner.save(model, options.files / options.task / method, overwrite=True)
    device = options.train_on or "cpu"
    return row | scored(task, model.to(device), tree_map(lambda tensor: tensor.to(device), test))


def unpadded(batches: Labelled) -> Labelled:
    """Sentences in batches of one length. Images stay as they are."""
    if not isinstance(batches[0][0], dict):
        return batches
    alike = defaultdict(list)
    for row, label in zip(rows(batches), torch.cat([labels for _, labels in batches]).split(1), strict=True):
        alike[length_of(row)].append((row, label))
    return [tree_map(lambda *column: torch.cat(column), *pairs) for pairs in alike.values()]


def rows(batches: Labelled) -> list[Inputs]:
    """Each input alone, without padding."""
    found: list[Inputs] = []
    for inputs, _ in batches:
        if isinstance(inputs, dict):
            lengths = enumerate(inputs["attention_mask"].sum(1))
            found += [{key: t[[row], :length] for key, t in inputs.items()} for row, length in lengths]
        else:
            found += inputs.split(1)
    return found


def length_of(row: Inputs) -> int:
    """The number of a sentence's tokens."""
    return row["input_ids"].numel() if isinstance(row, dict) else 0


def median_row(batches: Labelled) -> Inputs:
    """An input of the middle length."""
    found = sorted(rows(batches), key=length_of)
    return found[len(found) // 2]


def scored(task: Any, model: nn.Module, test: Labelled) -> Row:
    """Top-1, and the FLOPs of products and convolutions as torch counts them."""
    with FlopCounterMode(display=False) as counter:
        score = task.score(model, test)
    return {"score": score, "flops": counter.get_total_flops()}


@torch.no_grad()
def time_pair(models: dict[str, nn.Module], inputs: list[Inputs]) -> dict[str, float]:
    """Each model's mean seconds. They take every input in turn, after one to warm up."""
    seconds = dict.fromkeys(models, 0.0)
    for index, one in enumerate([inputs[0], *inputs]):
        for name, model in models.items():
            start = time.perf_counter()
            call(model, one)
            seconds[name] += bool(index) * (time.perf_counter() - start) / len(inputs)
    return seconds


def table(found: list[Row], original: Row) -> str:
    """The most accurate first."""
    lines = [
        [
            row["method"],
            f"{row['ms']:.2f}",
            f"{row['speedup']:.2f}x",
            f"{row['flops'] / original['flops']:.2f}",
            f"{row['score']:.2f}",
            f"{row['score'] - original['score']:+.2f}",
        ]
        for row in sorted(found, key=lambda row: -row["score"])
    ]
    return markdown_table(["Method", "Mean ms", "Speed", "Mean MACs", "Top-1", "Change"], lines)


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--task", choices=CASES, default="resnet56")
    add_names(parser, "--methods", [ORIGINAL, STATIC, *DYNAMIC])
    parser.add_argument("--files", type=Path, required=True, help="the folder for the models")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--batch", type=int, default=128, help="of images")
    parser.add_argument("--train-on", help="a device for training and scoring")
    parser.add_argument("--jobs", type=int, default=1, help="models that are made side by side")
    parser.add_argument("--timed", type=int, default=1000, help="how many inputs to time, if any")
    options = parser.parse_args()
    results, name = Results(options.results, keys=("task", "method")), options.task
    task, case = load_task(name, options.data), CASES[name]
    methods = [method for method in options.methods if method in (ORIGINAL, STATIC, *case.methods)]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for row in pool.imap_unordered(partial(run, task, options), methods):
            results.add(**row)
    if not options.timed:
        return
    torch.set_num_threads(1)
    found, inputs = results.find(task=name), rows(task.test[case.seen :])[: options.timed]
    models = {row["method"]: thinner.load(options.files / name / row["method"], task.model) for row in found}
    seconds = time_pair(models, inputs)
    for row in found:
        mean = seconds[row["method"]]
        results.add(**row | {"ms": 1000 * mean, "speedup": seconds[ORIGINAL] / mean})
    print(table(results.find(task=name), *results.find(task=name, method=ORIGINAL)))


if __name__ == "__main__":
    main()
