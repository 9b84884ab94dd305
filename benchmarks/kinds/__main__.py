"""Language, speech, detection and image models: quality against measured speed, beside a rival.

Every model that is made is kept in `--models`, and a later run goes on from there. `--time` only times those.
"""

import copy
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch_pruning as tp
import transformers
from torch import nn

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import count_macs, timed
from benchmarks.kinds.kind import Kind
from benchmarks.kinds.language import Chat, Speech, Translation
from benchmarks.kinds.vision import Detection, SuperResolution
from benchmarks.results import Results, cell, markdown_table
from benchmarks.tasks import call
from thinner.calibration.sample import draw
from thinner.core.batches import as_example
from thinner.core.nests import walk
from thinner.core.outputs import Outputs
from thinner.distillation.recovery import recover
from thinner.training import Trainer, TrainingOptions

KINDS: dict[str, type[Kind]] = {
    "chat": Chat,
    "translation": Translation,
    "speech": Speech,
    "detection": Detection,
    "upscaling": SuperResolution,
}
COLUMNS = {
    "Score": ("score", "{:.4g}"),
    "Parameters": ("params", "{:.3f}"),
    "MACs": ("macs", "{:.3f}"),
    "Speed-up": ("speedup", "{:.2f}x"),
    "Tokens a second": ("tokens", "{:.1f}"),
    "CPU seconds": ("seconds", "{:.0f}"),
}


def ours(kind: Kind, **options: Any) -> nn.Module:
    """One call of `compress`."""
    workload = thinner.Generate(kind.tokens) if kind.tokens and "speedup" in kind.budget else None
    data = kind.training[: kind.fitted]
    if not options:
        options = {"using": ["channels", "rank", "blocks"]}  # as the rivals change only weights
    result = thinner.compress(
        kind.model, data, **kind.budget, example=kind.example, workload=workload, **options
    )
    print(result.report, file=sys.stderr)
    return result.model


def torch_pruning(kind: Kind) -> nn.Module:
    """Group L2 magnitude on the hidden units, at the least ratio that meets the budget."""
    ((resource, budget),) = kind.budget.items()

    def pruned(ratio: float) -> nn.Module:
        model = copy.deepcopy(kind.model)
        layers = {
            name: m
            for name, m in model.named_modules()
            if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding)
        }
        with torch.enable_grad():
            tp.pruner.BasePruner(
                model,
                kind.example,
                importance=tp.importance.GroupMagnitudeImportance(p=2),
                pruning_ratio=ratio,
                ignored_layers=[
                    m for name, m in layers.items() if not any(fnmatch(name, p) for p in kind.hidden)
                ],
                out_channel_groups={},
                forward_fn=lambda model, inputs: next(walk(call(model, inputs)))[1],
            ).step()
        return model

    ratio = (1 - budget) / (1 - shares(kind, pruned(0.5))[resource]) / 2  # the cost is linear in the ratio
    return pruned(ratio)


def recovered(kind: Kind, model: nn.Module, steps: int) -> nn.Module:
    """What `compress(steps=)` goes on to do. The rival gets the same."""
    sample = draw(kind.model, kind.training[: kind.fitted])
    outputs = Outputs.infer(call(kind.model, kind.example), as_example(kind.model, kind.example))
    trainer = Trainer(kind.training, TrainingOptions(steps=steps), kind.model, sample)
    print(recover(trainer, model, outputs), file=sys.stderr)
    return model


def tools_for(kind: Kind) -> dict[str, Callable[[], nn.Module]]:
    """Us, and the rival."""
    tools: dict[str, Callable[[], nn.Module]] = {"thinner": partial(ours, kind)}
    if isinstance(kind, Speech):
        tools["every-way"] = partial(ours, kind, using=None)
    if isinstance(kind, Chat):
        tools["portable"] = partial(ours, kind, portable=True)
    if kind.hidden:
        return tools | {"torch-pruning": partial(torch_pruning, kind)}
    return tools | {"l1-norm": partial(ours, kind, method="l1-norm", refit=False)}


def shares(kind: Kind, model: nn.Module) -> dict[str, float]:
    """The shares of the original's parameters and MACs."""
    params = [sum(p.numel() for p in each.parameters()) for each in (model, kind.model)]
    macs = [count_macs(each, kind.example) for each in (model, kind.model)]
    return {"params": params[0] / params[1], "macs": macs[0] / macs[1]}


def kept(path: Path, make: Callable[[], Any]) -> Any:
    """What an earlier run of this benchmark left at `path`, or else what `make` gives."""
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path, weights_only=False)


def run(name: str, kind: Kind, options: Namespace, results: Results) -> None:
    """Make and score what has no row yet."""

    def row(tool: str, steps: int, make: Callable[[], nn.Module]) -> None:
        if not results.find(kind=name, tool=tool, steps=steps):
            start = time.process_time()
            model = kept(options.models / f"{name}-{tool}-{steps}.pt", make)
            found = {"seconds": time.process_time() - start} if tool != "original" else {}
            found |= shares(kind, model) | {"score": kind.score(model), "answers": kind.answers(model)}
            results.add(kind=name, tool=tool, steps=steps, **found)
            print(name, tool, steps, found, file=sys.stderr)

    row("original", 0, lambda: kind.model)
    for tool, make in tools_for(kind).items():
        if tool in options.tools:
            row(tool, 0, make)
            if options.steps:
                start = kept(options.models / f"{name}-{tool}-0.pt", make)
                row(tool, options.steps, partial(recovered, kind, start, options.steps))


def time_in_turn(name: str, kind: Kind, options: Namespace, results: Results) -> None:
    """Add the speed to the rows without steps. Training changes no shape."""
    rows = results.find(kind=name, steps=0)
    models = [torch.load(options.models / f"{name}-{row['tool']}-0.pt", weights_only=False) for row in rows]
    rounds = [[timed(partial(kind.work, model))[1] for model in models] for _ in range(options.time + 1)][1:]
    for index, row in enumerate(rows):
        speed = {"speedup": median(seconds[0] / seconds[index] for seconds in rounds)}
        if kind.tokens:
            speed["tokens"] = kind.tokens / median(seconds[index] for seconds in rounds)
        results.add(**row | speed)


@torch.no_grad()
def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--kinds", KINDS)
    add_names(parser, "--tools", ["thinner", "every-way", "portable", "torch-pruning", "l1-norm"])
    parser.add_argument("--models", type=Path, required=True, help="a folder for the models that are made")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--time", type=int, default=0, metavar="ROUNDS", help="only time the models")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    options.models.mkdir(parents=True, exist_ok=True)
    results = Results(options.results or options.models / "results.json", keys=("kind", "tool", "steps"))
    for name in options.kinds:
        kind = KINDS[name](options.data)
        kind.model = kept(options.models / f"{name}-original-0.pt", kind.load_model)
        vars(kind)["training"] = kept(options.models / f"{name}-data.pt", partial(getattr, kind, "training"))
        (time_in_turn if options.time else run)(name, kind, options, results)
    lines = [
        [
            kind.title,
            kind.metric,
            row["tool"],
            row["steps"],
            *(cell(row, *column) for column in COLUMNS.values()),
        ]
        for name, kind in KINDS.items()
        for row in sorted(results.find(kind=name), key=lambda row: (row["tool"], row["steps"]))
    ]
    print(markdown_table(["Model", "Metric", "Tool", "Steps", *COLUMNS], lines))


if __name__ == "__main__":
    main()
