"""Trying a model: cutting it, checking the result on other inputs, and doing so in a process of its own."""

import inspect
import multiprocessing
import signal
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import thinner
from benchmarks.architectures import Architecture, Inputs, call, read_list
from benchmarks.arguments import add_names
from benchmarks.oracle import TOLERANCE, Oracle
from benchmarks.results import Results, Row
from thinner.core.errors import brief
from thinner.core.state import clone
from thinner.graph.edits import apply_edits, plan_of

RATIO = 0.3
ENOUGH = 0.15
"""The share of its parameters that a model must lose to count as cut."""

Use = Callable[[nn.Module], Any]


def removed(small: nn.Module, model: nn.Module) -> float:
    """The share of the parameters that is gone."""
    after, before = (sum(p.numel() for p in module.parameters()) for module in (small, model))
    return 1 - after / before


def tally(shares: list[float]) -> str:
    """How many of these shares of parameters removed are enough."""
    enough = sum(share >= ENOUGH for share in shares)
    return f"{enough} of {len(shares)} lose {ENOUGH:.0%} or more (median {median(shares):.1%})"


def seconds(work: Callable[[], Any]) -> tuple[Any, float]:
    """What `work` returns, and its CPU time, which on one thread is its duration on an idle machine."""
    start = time.process_time()
    return work(), time.process_time() - start


def oracle_for(model: nn.Module, small: nn.Module) -> Oracle:
    """An oracle that judges the edits that led from `model` to `small`."""

    def repeat(original: nn.Module) -> nn.Module:
        copy = clone(original)
        apply_edits(copy, plan_of(small).edits)
        return copy

    return Oracle(model, repeat)


def uses(architecture: Architecture, model: nn.Module) -> Iterator[tuple[str, Use]]:
    """Ways to run a model that `prune` was not shown. Not every model takes all of them."""
    inputs = architecture.inputs(3)
    yield "batch of 3", partial(call, inputs=inputs)
    yield "larger input", partial(call, inputs=architecture.enlarged().inputs())
    if isinstance(inputs, dict) and "attention_mask" in inspect.signature(model.forward).parameters:
        first = next(iter(inputs.values()))
        mask = torch.ones(first.shape[:2], dtype=torch.long)
        mask[0, -mask.shape[1] // 3 :] = 0
        yield "padded batch", partial(call, inputs=inputs | {"attention_mask": mask})
    if isinstance(model, transformers.GenerationMixin):
        yield "generate", partial(generate, inputs=inputs)


def generate(model: Any, inputs: dict[str, Tensor]) -> Any:
    """The logits of four tokens, decoded with the cache."""
    options = {"do_sample": False, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    prompt = dict([next(iter(inputs.items()))])
    return transformers.GenerationMixin.generate(
        model, **prompt, max_new_tokens=4, min_new_tokens=4, **options
    ).logits


def train_step(model: nn.Module, inputs: Inputs) -> None:
    """A forward and a backward pass of a copy, in train mode. Detectors get a box to find."""
    model = clone(model).train()
    if "targets" in inspect.signature(model.forward).parameters:
        masks = torch.ones(1, *inputs.shape[2:], dtype=torch.uint8)
        target = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1]), "masks": masks}
        output = model(inputs, [target] * len(inputs))
    else:
        output = call(model, inputs)
    sum(leaf.sum() for leaf in tree_leaves(output) if getattr(leaf, "requires_grad", False)).backward()


def faults(architecture: Architecture, model: nn.Module, small: nn.Module) -> tuple[list[str], list[str]]:
    """The checks that apply, since the original passes them, and what went wrong in them."""
    oracle = oracle_for(model, small)
    checks = {name: (use, oracle.error) for name, use in uses(architecture, model)}
    checks["training"] = partial(train_step, inputs=architecture.inputs(2)), lambda use: use(small) or 0.0
    applied, found = [], []
    for name, (use, evaluator) in checks.items():
        try:
            problem = f"off by {error:.0e}" if (error := evaluator(use)) > TOLERANCE else ""
        except Exception as failure:
            problem = brief(failure)
            try:
                use(model)
            except Exception:
                continue
        applied.append(name)
        found += [f"{name}: {problem}"] * bool(problem)
    return applied, found


def cut(architecture: Architecture, dtype: torch.dtype = torch.float32) -> tuple[nn.Module, nn.Module, Row]:
    """A model, what `prune` makes of it, and the figures."""
    model, example = architecture.build().to(dtype), architecture.inputs(dtype=dtype)
    small, taken = seconds(lambda: thinner.prune(model, example, ratio=RATIO))
    assert type(small) is type(model)
    shims = sum(edit.edit == "shim" for edit in plan_of(small).edits)
    return model, small, {"removed": removed(small, model), "seconds": taken, "shims": shims}


def command_line(
    description: str | None,
    list_name: str,
    trials: dict[str, Callable[[Architecture], Row]],
    timeout: float = 120,
) -> Results:
    """Run the trials that the command line asks for, and return all results so far."""
    architectures = read_list(list_name)
    parser = ArgumentParser(description=description)
    add_names(parser, "--models", architectures)
    add_names(parser, "--trials", trials)
    parser.add_argument("--results", type=Path, help="a JSON file to merge rows into; all of it is printed")
    parser.add_argument("--resume", action="store_true", help="skip the trials that --results already holds")
    parser.add_argument("--jobs", type=int, default=1, help="how many trials run at once, on one thread each")
    parser.add_argument(
        "--timeout", type=float, default=timeout, help="CPU seconds after which a trial hangs"
    )
    options = parser.parse_args()
    results = Results(options.results, ("model", "trial"))
    work = [
        ({"model": name, "trial": trial}, partial(trials[trial], architectures[name]))
        for name in options.models
        for trial in options.trials
        if not (options.resume and results.find(model=name, trial=trial))
    ]
    for row in _in_processes(work, options):
        results.add(**row)
    return results


def _in_processes(work: list[tuple[Row, Callable[[], Row]]], options: Namespace) -> Iterator[Row]:
    """Forked, so that the libraries are imported once and a hang can be ended."""
    torch.set_num_threads(1)
    thinner.prune(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.ones(1, 4), ratio=RATIO)  # warm-up
    context = multiprocessing.get_context("fork")
    running: dict[Any, tuple[Row, Any]] = {}
    while work or running:
        if work and len(running) < options.jobs:
            keys, trial = work.pop(0)
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_child, args=(trial, writer, options.timeout))
            process.start()
            writer.close()
            running[reader] = keys, process
            continue
        for reader in wait(list(running)):
            keys, process = running.pop(reader)
            process.join()
            ended = {"error": "hangs" if process.exitcode == -signal.SIGPROF else "crashes"}
            yield keys | (ended if process.exitcode else reader.recv())


def _child(trial: Callable[[], Row], writer: Connection, timeout: float) -> None:
    torch.set_num_threads(1)  # renews the pool that the fork spoilt, before autograd's threads race to do so
    signal.setitimer(signal.ITIMER_PROF, timeout)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        writer.send(trial())
    except Exception as error:
        writer.send({"error": brief(error)})
