"""Every distillation method on one teacher and one student at equal steps, beside the student alone.

The teacher is the pretrained ResNet-20. The student is a fresh ResNet-8 of half the width. All runs start
from the same weights and see the same labelled batches of CIFAR-10, with shifts and flips. The
validation images are kept out of training; defaults are chosen on them.
"""

import sys
import time
from typing import cast

import torch
from torch import nn

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cifar_resnet import Block
from benchmarks.results import Results, markdown_table
from benchmarks.tasks import Cifar, load_task
from thinner.training import TrainingOptions, fit

ALONE = "alone"
BATCH = 64


def student() -> nn.Module:
    """About 19,000 parameters, a fourteenth of the teacher's."""
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    blocks = Block(8, 8), Block(8, 16, stride=2), Block(16, 32, stride=2)
    return nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def train(task: Cifar, method: str, steps: int) -> nn.Module:
    """The student after one method, with every option at its default."""
    model, data = student(), task.training(batch=BATCH)
    unused = sum(len(labels) for _, labels in task.validation)  # they come last
    data.pixels, data.labels = data.pixels[:-unused], data.labels[:-unused]
    if method != ALONE:
        return thinner.distill(task.model, model, data, steps=steps, method=method).model
    next(iter(data))  # `distill` spends the first shuffle on drawing its sample
    fit(model, data, TrainingOptions(steps=steps, channels_last=True))
    return model


def table(results: Results, steps: int) -> str:
    """The best first."""
    rows = sorted(results.find(steps=steps), key=lambda row: -row["score"])
    alone = next((row["score"] for row in rows if row["method"] == ALONE), None)
    lines = [
        [
            row["method"],
            f"{row['score']:.2f}",
            f"{row['score'] - alone:+.2f}" if alone else "",
            f"{row['validation']:.2f}",
            f"{row['seconds']:.0f}",
        ]
        for row in rows
    ]
    return markdown_table(
        ["Method", f"Top-1 after {steps} steps", "Over the student alone", "Validation", "CPU seconds"], lines
    )


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--methods", [ALONE, *(method.id for method in thinner.methods("distillation"))])
    parser.add_argument("--steps", type=int, default=250)
    options = parser.parse_args()
    task = cast(Cifar, load_task("resnet20", options.data))
    _ = task.model, task.calibration  # read from disk before the clock starts
    results = Results(options.results, keys=("method", "steps"))
    for method in options.methods:
        print(method, file=sys.stderr)
        start = time.process_time()
        model = train(task, method, options.steps)
        seconds = time.process_time() - start
        scores = {"score": task.score(model), "validation": task.score(model, task.validation)}
        results.add(method=method, steps=options.steps, seconds=seconds, **scores)
    print(table(results, options.steps))


if __name__ == "__main__":
    main()
