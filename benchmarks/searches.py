"""The searches on ResNet-20 beside random search, uniform width and `compress`, at equal optimizer steps.

Models are chosen on training images that are held out here, and scored on the test set. The methods run side
by side, so MACs stand in for the time.
"""

import multiprocessing
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.images import TrainingLoader, read_images
from benchmarks.results import Results, Row, markdown_table
from benchmarks.tasks import Cifar, load_task
from thinner.graph.costs import count_macs
from thinner.search import Lemonade, NeuroCell
from thinner.search.searcher import ChildProposal, SearchTrial, children_of

BUDGETS = 0.9, 0.7, 0.5
BATCH, HELD_OUT = 64, 1000
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


class RandomSearch(Lemonade):
    """The same operators and training, with parents drawn evenly from all trials, and no child rejected."""

    def propose(
        self, trials: Sequence[SearchTrial], sizes: Any, generator: np.random.Generator
    ) -> list[ChildProposal]:
        return children_of(
            [trials[i] for i in generator.integers(len(trials), size=self.children)], generator
        )


SEARCHES = {"lemonade": Lemonade(), "random": RandomSearch(), "neuro-cell": NeuroCell(population=4)}
PROCESSES = {"lemonade": 4, "random": 4, "neuro-cell": 4, "width-mult": 1, "compress": 3}
"""A search's share each generation, and the others' share the budgets."""


def searched(
    method: str, model: nn.Module, data: Any, held_out: Any, options: Namespace
) -> Iterator[tuple[Any, nn.Module]]:
    """The best child within each budget and of any size, and the one with the fewest MACs."""
    macs = cache(count_macs_of_one)
    front = thinner.search_front(
        model,
        data,
        options.folder / method,
        # The checkpoint has seen these images, so its outputs say more than labels, which growth needs.
        eval_data=held_out if method == "neuro-cell" else [images for images, _ in held_out],
        method=SEARCHES[method],
        trials=options.trials,
        steps=options.steps,
        samples=options.samples,
        runtime=lambda model, _: 1e-9 * macs(model),
    )
    original, *children = (trial for trial in front.report.trials if not trial.error)
    steps = options.steps * (len(front.report.trials) - 1)
    for budget in (*BUDGETS, np.inf):
        if within := [trial for trial in children if trial.size.macs <= budget * original.size.macs]:
            yield (budget if budget < 1 else "best", steps), front.load(min(within, key=lambda t: t.loss))
    yield ("smallest", steps), front.load(min(children, key=lambda trial: trial.size.macs))


def compressed(
    method: str, model: nn.Module, data: Any, budgets: Sequence[float], options: Namespace
) -> Iterator[tuple[Any, nn.Module]]:
    """One call for each budget, with its share of the steps."""
    steps, chosen = options.trials * options.steps // len(BUDGETS), None if method == "compress" else method
    for budget in budgets:
        result = thinner.compress(
            model, data, macs=budget, steps=steps, method=chosen, samples=options.samples
        )
        yield (budget, steps * len(BUDGETS)), result.model


def count_macs_of_one(model: nn.Module) -> int:
    """For one image."""
    return count_macs(model, thinner.Batch((torch.zeros(1, 3, 32, 32, device=DEVICE),)))


def read_data(options: Namespace) -> list[tuple[Tensor, ...]]:
    """The pixels and labels to train on, and those to test on."""
    files = (options.data / "cifar10" / f"{name}.parquet" for name in ("train-00000", "test"))
    return [tuple(part[: options.images] for part in read_images(file)) for file in files]


def work(method: str, rank: int, rows: Any, options: Namespace) -> None:
    """One process of a method. They may share one GPU, which only gloo allows."""
    size, searches = min(PROCESSES[method], options.processes), method in SEARCHES
    if searches and size > 1:
        dist.init_process_group("gloo", f"file://{options.folder}/{method}.group", rank=rank, world_size=size)
    torch.set_num_threads(1)
    train, test = read_data(options)
    model, started = load_task("resnet20", options.data).model.to(DEVICE), time.monotonic()
    cut = min(HELD_OUT, len(train[0]) // 2)
    data = TrainingLoader(*(part[cut:] for part in train), Cifar.prepare, min(BATCH, cut), seed=0)
    held_out, scored = (
        list(zip(Cifar.prepare(pixels).to(DEVICE).split(500), labels.split(500), strict=True))
        for pixels, labels in ((part[:cut] for part in train), test)
    )
    found: Iterable[tuple[Any, nn.Module]]
    if searches:
        found = islice(searched(method, model, data, held_out, options), rank, None, size)
    else:
        found = compressed(method, model, data, BUDGETS[rank::size], options)
    for (budget, steps), child in found:
        rows.put(
            {
                "method": method,
                "budget": budget,
                "score": thinner.evaluate(child, scored).value,
                "macs": count_macs_of_one(child) / count_macs_of_one(model),
                "steps": steps,
                "seconds": round(time.monotonic() - started),
            }
        )


def table(results: Results) -> str:
    """Top-1, with the share of the MACs in brackets."""

    def figures(rows: list[Row]) -> str:
        return f"{rows[0]['score']:.2f} ({rows[0]['macs']:.2f})" if rows else "none"

    lines = [
        [method, rows[0]["steps"], *(figures(results.find(method=method, budget=b)) for b in BUDGETS)]
        + [
            figures(results.find(method=method, budget=b)) * (method in SEARCHES)
            for b in ("best", "smallest")
        ]
        for method in PROCESSES
        if (rows := results.find(method=method))
    ]
    return markdown_table(
        ["Method", "Steps", *(f"MACs ≤ {b}" for b in BUDGETS), "Best child", "Fewest MACs"], lines
    )


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--methods", PROCESSES)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=30, help="for each trial")
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--images", type=int, help="use only so many, to try the benchmark")
    parser.add_argument("--processes", type=int, default=4, help="the most for one method")
    options = parser.parse_args()
    results, context = Results(options.results, ("method", "budget")), multiprocessing.get_context("spawn")
    read_data(options)  # so that the images are decoded once
    with tempfile.TemporaryDirectory() as folder:
        options.folder, rows = Path(folder), context.SimpleQueue()
        processes = [
            context.Process(target=work, args=(method, rank, rows, options))
            for method in options.methods
            for rank in range(min(PROCESSES[method], options.processes))
        ]
        for process in processes:
            process.start()
        while any(process.is_alive() for process in processes) or not rows.empty():
            if rows.empty():
                time.sleep(0.1)
                continue
            results.add(**(row := rows.get()))
            print(row, file=sys.stderr, flush=True)
    print(table(results))
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
