"""ResNet-20 made elastic beside separate models, and each search at half of the MACs beside the baselines.

All train on the first 10,000 training images, with shifts and flips.
"""

import multiprocessing
import sys
import time
import traceback
from argparse import Namespace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import thinner
from benchmarks import cifar_resnet
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import count_macs
from benchmarks.images import read_images
from benchmarks.results import Results, Row, markdown_table
from benchmarks.tasks import Cifar, load_task
from thinner.core.timing import ratio_of, seconds_of, time_in_turn
from thinner.elastic import Slimmable, USNet, extract, switch
from thinner.evolution import Evolution
from thinner.strategies import Evolve

WIDTHS = 0.25, 0.5, 0.75, 1.0
ELASTIC = {"us-net": USNet(), "us-net-0.15": USNet(weight=0.15), "slimmable": Slimmable()}
SEPARATE = {f"separate-{width}": width for width in WIDTHS[:-1]}
BASELINES = "default", "channels", "width-mult", "random"
TRAINED = "autoslim", "ofa", "tas", "fgnas", *(f"{name}+steps" for name in BASELINES)
UNTRAINED = *BASELINES, "allocated", *(method.id for method in thinner.methods("evolution"))


class RandomSearch(Evolution):
    """Samples around its start, and learns nothing."""

    def update(self, noise: Any, points: Any, fitness: Any) -> None:
        pass


@cache
def task_of(folder: Path) -> Cifar:
    """With its data read."""
    task: Any = load_task("resnet20", folder)
    task._train = read_images(folder / "cifar10" / "train-00000.parquet")
    _ = task.model, task.calibration, task.test
    return task


def describe(task: Cifar, model: nn.Module, device: str) -> Row:
    """The test score and the share of the MACs."""
    score = task.score(model, [(x.to(device), y.to(device)) for x, y in task.test])
    example = task.calibration[0][:1]
    return {"score": score, "macs": count_macs(model, example.to(device)) / count_macs(task.model, example)}


def method_of(name: str, trials: int) -> dict[str, Any]:
    """The arguments of `compress`. Every search over widths but "allocated" starts from the uniform one."""
    if name in ("default", "channels"):
        return {"using": name} if name == "channels" else {}
    if name == "allocated":
        return {"method": Evolve(trials=trials)}
    if name in UNTRAINED and name != "width-mult":
        kind = RandomSearch if name == "random" else name
        return {"method": Evolve(method=kind, trials=trials, start="uniform", sigma=0.4)}
    return {"method": name}


def run(options: Namespace, name: str) -> list[Row]:
    """One method's rows. Those that do not train run on the CPU."""
    torch.set_num_threads(1)
    task, start = task_of(options.data), time.perf_counter()
    device = "cpu" if name in UNTRAINED else options.device
    model, data = task.load_model().to(device), task.training(batch=options.batch)
    if name in ELASTIC:
        steps = options.elastic_steps
        net = thinner.make_elastic(model, data, steps=steps, widths=WIDTHS, method=ELASTIC[name]).model
        found = {width: extract(net, width) for width in WIDTHS}
    elif name in SEPARATE:
        width, steps = SEPARATE[name], options.elastic_steps // len(SEPARATE)
        found = {width: thinner.compress(model, data, macs=width**2, steps=steps).model}
    else:
        steps, method = (
            options.steps * (name in TRAINED),
            method_of(name.removesuffix("+steps"), options.trials),
        )
        found = {
            None: thinner.compress(
                model, data if steps else task.calibration, macs=0.5, steps=steps, **method
            ).model
        }
    row = {"method": name, "steps": steps, "seconds": time.perf_counter() - start}
    return [
        row | {"width": width} | describe(task, m.to(options.device), options.device)
        for width, m in found.items()
    ]


def attempt(options: Namespace, name: str) -> list[Row]:
    """A method that fails does not stop the others."""
    try:
        return run(options, name)
    except Exception:
        traceback.print_exc()
        return []


def by_hand(width: float) -> nn.Module:
    """ResNet-20 with so many of the channels, from its own constructors."""
    model, last = cifar_resnet.resnet20(), round(16 * width)
    model.conv1, model.bn1 = nn.Conv2d(3, last, 3, padding=1, bias=False), nn.BatchNorm2d(last)
    for stage in (model.layer1, model.layer2, model.layer3):
        for index, block in enumerate(stage):
            stage[index] = cifar_resnet.Block(last, last := last * block.stride, block.stride)
    model.linear = nn.Linear(last, 10)
    return model.eval()


@torch.no_grad()
def speeds(task: Cifar) -> str:
    """The time of an extracted subnet, and of the switched model, over that of the model built by hand."""
    net, rows = thinner.make_elastic(task.model, task.calibration[:2], steps=0, widths=WIDTHS).model, []
    for width in WIDTHS[:-1]:
        switch(net, width)
        models = by_hand(width), extract(net), net
        assert str(models[0]) == str(models[1]), "the two have one architecture"
        for x in (task.calibration[0][:1], task.calibration[0]):
            hand, *ours = time_in_turn([partial(seconds_of, partial(m, x), x.device) for m in models])
            ratios = ("{1:.2f} ({0:.2f} to {2:.2f})".format(*ratio_of(times, hand)) for times in ours)
            rows.append([width, len(x), f"{1000 * torch.tensor(hand).median():.2f}", *ratios])
    return markdown_table(["Width", "Batch", "By hand, ms", "Extracted", "Switched"], rows)


def tables(results: Results) -> str:
    """The widths, and then the searches."""

    def figures(row: Row) -> list[Any]:
        return [
            row["method"],
            row["steps"],
            f"{row['macs']:.3f}",
            f"{row['score']:.2f}",
            f"{row['seconds']:.0f}",
        ]

    header = ["Method", "Steps", "MACs", "Top-1", "Seconds"]
    widths = sorted((row for row in results.rows if row["width"]), key=lambda r: (-r["width"], r["method"]))
    searches = sorted(results.find(width=None), key=lambda row: (row["steps"], -row["score"]))
    first = markdown_table(["Width", *header], [[row["width"], *figures(row)] for row in widths])
    return f"{first}\n\n{markdown_table(header, map(figures, searches))}"


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--methods", [*ELASTIC, *TRAINED, *SEPARATE, *UNTRAINED])
    parser.add_argument("--elastic-steps", type=int, default=360, help="the separate models share as many")
    parser.add_argument("--steps", type=int, default=200, help="of a search and its recovery")
    parser.add_argument("--trials", type=int, default=41, help="of a search over widths")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes side by side")
    parser.add_argument("--speed", action="store_true", help="only time the subnets")
    options = parser.parse_args()
    task, results = task_of(options.data), Results(options.results, keys=("method", "width"))
    if options.speed:
        return print(speeds(task))
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for rows in pool.imap_unordered(partial(attempt, options), options.methods):
            for row in rows:
                results.add(**row)
                print(row, file=sys.stderr)
    print(tables(results))


if __name__ == "__main__":
    main()
