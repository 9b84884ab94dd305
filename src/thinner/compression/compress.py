"""`compress`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinner.backends.backend import BuildOptions, Calibration
from thinner.backends.harness import LatencyHarness
from thinner.backends.latency_cost import LatencyCost
from thinner.backends.resolve import PrecisionSpec, RuntimeSpec, read_target
from thinner.backends.workload import WorkloadSpec
from thinner.calibration.context import ModelContext
from thinner.calibration.metrics import MetricSpec
from thinner.compression.budget import Budget, is_several
from thinner.compression.job import Job
from thinner.compression.method import Approach, MethodSpec
from thinner.compression.portable import Portable
from thinner.compression.shrinker import Shrinker
from thinner.compression.solve import solve_budgets
from thinner.compression.space import SearchSpace
from thinner.core.batches import Batch
from thinner.core.errors import BudgetError, PrecisionError, check_count
from thinner.core.output_spec import OutputSpec
from thinner.core.state import copy_on, device_of, freezing, modes_of, seeded, unwrap
from thinner.distillation.recover import recover
from thinner.graph import Graph
from thinner.graph.cost.budgets import Cost, Counted
from thinner.graph.cost.energy import Energy
from thinner.graph.edits.folding import fold_norms
from thinner.pruning import Evidence, check_criterion, score_groups
from thinner.pruning.evidence import are_labelled
from thinner.report.arguments import command_of, evaluator_for, training_device
from thinner.report.result import Result
from thinner.sparsity.sparse_job import SparseJob, check_sparse
from thinner.strategies import Meter, Search, fit_energy
from thinner.training import TrainingSummary, check_repeatable
from thinner.training.labels import Loss


def compress(
    model: nn.Module,
    data: Iterable[Any],
    *,
    speedup: float | Sequence[float] | None = None,
    macs: float | Sequence[float] | None = None,
    params: float | Sequence[float] | None = None,
    energy: float | Sequence[float] | None = None,
    max_drop: float | Sequence[float] | None = None,
    runtime: RuntimeSpec = None,
    precision: PrecisionSpec = None,
    threads: int | None = None,
    workload: WorkloadSpec = None,
    meter: Callable[[nn.Module, Batch], float] | None = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    steps: int = 0,
    checkpoint: str | Path | None = None,
    train_on: str | None = None,
    method: MethodSpec = None,
    loss: Loss | None = None,
    using: str | Iterable[str] | None = None,
    portable: bool = False,
    refit: bool = True,
    ignore: str | Iterable[str] = (),
    round_to: int | None = None,
    outputs: OutputSpec = None,
    example: Any = None,
    extra_examples: Sequence[Any] = (),
    shims: bool = True,
    samples: int = 1024,
    seed: int = 0,
) -> Any:
    """A smaller copy of the model, fitted to `data`, with a report. Give exactly one budget.

    A list of values for it gives a list of results from one calibration, and each report has their curve.

    Args:
        model: Any module. It is left as it was.
        data: Batches of inputs, or of (inputs, labels).
        speedup: How many times as fast as the original to be, as measured on `example` in `runtime`.
        macs: The share of the multiply-accumulates to keep.
        params: The share of the parameters to keep.
        energy: The share of the energy to keep, by an analytic model or by `meter`.
        max_drop: The most that the metric on `eval_data` may worsen. The smallest such model is returned or,
            with a `runtime`, the fastest.
        runtime: "eager", "compile", "onnxruntime" or one of its providers, the file that `profile` wrote on
            another machine, a `Backend`, or `timer(model, example) -> seconds`. "sparse" meets a `speedup`
            with zeros in the weights, and compiles the result for them.
        precision: "int8" also quantizes the result for ONNX Runtime, unless that would ruin its answers.
            Any other `Precision` that the back end declares is taken too.
        threads: The threads to time with. By default, as many as torch uses.
        workload: What to time in place of one forward pass: "generate", `Generate(tokens)`, or
            `workload(model, example)`.
        meter: `meter(model, example) -> joules`, for `energy`.
        eval_data: Data on which to take the metric, before and after.
        metric: As for `evaluate`. Without labels it is the agreement with the original's predictions.
        higher_is_better: The direction of a metric that is a function.
        steps: Optimizer steps in all. Those that the method does not use go to recovery.
        checkpoint: A file from which interrupted training resumes.
        train_on: A device for recovery, such as "cuda". Time is still taken where the model is.
        method: An id from `thinner.methods()`, a criterion's function, or a strategy with its options.
        loss: `loss(output, labels)`, for the methods that use one.
        using: The ways to shrink that are allowed, of "channels", "rank" and "blocks".
        portable: Only make changes that keep every module's type and that the model's config can state, so
            that the result works without thinner.
        refit: Whether the remaining weights may change to make up for what goes.
        ignore: Names or patterns of modules to leave unchanged.
        round_to: Make widths and ranks multiples of this. By default, of up to 16 as the width allows.
        outputs: Which of the model's outputs count, and as what.
        example: The input on which MACs and latency are taken. By default the largest sample.
        extra_examples: Inputs that take other paths through the model.
        shims: Whether sizes that are written into a module's code may be corrected as it runs.
        samples: The most samples to draw from `data` for calibration.
        seed: The same seed gives the same model.
    """
    command = command_of(compress, locals())
    given = {"speedup": speedup, "macs": macs, "params": params, "energy": energy, "max_drop": max_drop}
    budgets = Budget.all_of(**given)
    check_count("steps", steps, 0)
    check_count("samples", samples, 2)
    check_count("seed", seed, 0)
    check_count("round_to", 1 if round_to is None else round_to, 1)
    seed, kind = int(seed), budgets[0].name
    backend, precision, table = read_target(runtime, precision, threads, workload)
    by_zeros = "zeros" in (backend.ways or ())
    timed = bool(runtime or precision or workload)
    approach = Approach.of(method, using)
    approach.check(kind, steps, meter, portable, device := training_device(train_on))
    if by_zeros:
        check_sparse(
            kind,
            method=method,
            using=using,
            portable=portable,
            round_to=round_to,
            table=table,
            train_on=train_on,
        )
    shims = shims and not portable
    evaluator = evaluator_for(kind, eval_data, metric, higher_is_better)
    check_repeatable(data, steps)

    with seeded(seed), torch.inference_mode(False), torch.no_grad():
        context = ModelContext.of(
            model,
            data,
            samples,
            seed,
            example=example,
            extra_examples=extra_examples,
            ignore=ignore,
            outputs=outputs,
            learns=bool(steps and (method or loss)),
            portable=portable,
        )
        evaluator = evaluator and context.inform(evaluator, steers=kind == "max_drop")
        original, example, graph = context.original, context.example, context.graph
        sample, counted = context.sample, context.outputs
        if criterion := approach.criterion:
            check_criterion(
                criterion, has_data=True, has_labels=are_labelled(sample.fitting), has_loss=bool(loss)
            )
        fold = None if portable else partial(fold_norms, batches=graph.batches, protected=graph.protected)
        building = BuildOptions(
            precision, calibration=Calibration(sample, counted), optimize=True, protected=graph.protected
        )
        harness = LatencyHarness(backend, original, example, building, table, fold)
        harness.check()
        evidence = Evidence(graph, sample.fitting, counted, loss, seed)
        if by_zeros:
            results = SparseJob(harness, evidence, sample, data, steps, checkpoint, refit).solve_budgets(
                budgets, evaluator, command
            )
            return results if is_several(speedup) else results[0]

        def results_in(harness: LatencyHarness) -> list[Result]:
            menu = approach.menu(graph, round_to, shims)
            gauge = Meter(meter, original, example) if meter else None
            cost = fit_energy(menu, gauge, seed, shims) if gauge else _cost(kind, graph, harness, timed)
            if timed and not isinstance(cost, LatencyCost):
                menu = replace(menu, pays=cache(SearchSpace(menu, harness.cost(graph)).pays))
            handover = Portable(menu) if portable else None
            shrinker = Shrinker(
                handover.menu if handover else menu,
                cost,
                sample,
                counted,
                repaired=refit,
                shims=shims,
                seed=seed,
                scorer=partial(score_groups, criterion, evidence) if criterion else None,
                wider=menu if handover else None,
            )
            workshop = partial(approach.workshop, shrinker, data, loss)
            job = Job(
                shrinker,
                harness,
                recover=partial(_recover, shrinker, data, device),
                checkpoint=Path(checkpoint) if checkpoint else None,
                strategy=partial(Search, approach.strategy, workshop) if approach.strategy else None,
                meter=gauge,
                portable=handover,
            )
            return solve_budgets(budgets, job, steps, evaluator, modes_of(unwrap(model)))

        results = _in_float_if_need_be(results_in, harness)
    for result in results:
        result.report.command = command
    return results if is_several(given[kind]) else results[0]


def _in_float_if_need_be(
    results_in: Callable[[LatencyHarness], list[Result]], harness: LatencyHarness
) -> list[Result]:
    """Do the job, and do it again in float if the precision turns out not to suit the model."""
    try:
        return results_in(harness)
    except PrecisionError as error:
        if harness.remote_table:
            raise PrecisionError(f"{error} Measure the other machine's table without precision.") from None
        reason = str(error)
    try:
        results = results_in(harness.in_float())
    except BudgetError as error:
        raise BudgetError(f"{reason} In float, {error}") from None
    for result in results:
        result.report.instead_of_int8 = reason
    return results


def _recover(
    shrinker: Shrinker,
    data: Iterable[Any],
    device: torch.device | None,
    small: nn.Module,
    steps: int,
    file: Path | None,
    **more: Any,
) -> TrainingSummary:
    graph, home = shrinker.graph, device_of(small)
    original = copy_on(graph.model, device)
    lesson = data, shrinker.sample.beside(original), shrinker.outputs
    with torch.enable_grad(), freezing(small.to(device), graph.protected):
        summary = recover(original, small, *lesson, steps=steps, seed=shrinker.seed, checkpoint=file, **more)
    if device:
        small.to(home)
    return summary


def _cost(kind: str, graph: Graph, harness: LatencyHarness, timed: bool) -> Cost:
    if kind == "speedup" or (kind == "max_drop" and timed):
        return harness.cost(graph)
    if kind == "energy":
        return Energy(graph)
    return Counted(graph, "macs", "params") if kind == "max_drop" else Counted(graph, kind)  # type: ignore[arg-type]
