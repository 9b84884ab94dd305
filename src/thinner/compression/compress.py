"""The verb `compress`: it reads the caller's options, and sets up the job that meets each budget."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, overload

import torch
from torch import nn

from thinner.backends.harness import LatencyCost, LatencyHarness
from thinner.backends.resolve import PrecisionSpec, RuntimeSpec, ServingTarget, read_targets, weights_backend
from thinner.backends.workload import WorkloadSpec
from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import MetricSpec
from thinner.compression.budget import Budget, is_several
from thinner.compression.duration import expect_job
from thinner.compression.job import Job
from thinner.compression.judge import Judge
from thinner.compression.language.options import compress_weights
from thinner.compression.meter import Meter, fit_energy
from thinner.compression.method import CompressionMethod, MethodSpec, Way
from thinner.compression.parts import PrunableParts
from thinner.compression.portable import Portable
from thinner.compression.runtimes import fastest_runtime, speedups_elsewhere
from thinner.compression.shrinker import Shrinker
from thinner.compression.solve import solve_budgets
from thinner.compression.space import SearchSpace
from thinner.core.batches import Batch
from thinner.core.errors import BudgetError, DataError, PrecisionError, ThinnerError
from thinner.core.outputs import OutputSpec
from thinner.core.verbs import stated_arguments, training_device, verb
from thinner.core.weights import device_of
from thinner.graph import Graph
from thinner.graph.costs import Cost, Counted, Energy
from thinner.graph.layers import Layer
from thinner.pruning import Evidence, check_criterion, score_groups
from thinner.pruning.evidence import are_labelled
from thinner.report.result import Result
from thinner.training import Trainer, TrainingOptions, check_repeatable
from thinner.training.labels import Loss
from thinner.transforms.lowrank import Rank


@overload
def compress(
    model: nn.Module,
    data: Iterable[Any] | None = None,
    *,
    speedup: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    energy: float | None = None,
    max_drop: float | None = None,
    max_bytes: int | str | None = None,
    **others: Any,
) -> Result: ...
@overload
def compress(
    model: nn.Module,
    data: Iterable[Any] | None = None,
    *,
    speedup: Sequence[float] | None = None,
    macs: Sequence[float] | None = None,
    params: Sequence[float] | None = None,
    energy: Sequence[float] | None = None,
    max_drop: Sequence[float] | None = None,
    max_bytes: list[int | str] | None = None,
    **others: Any,
) -> list[Result]: ...
@verb
@torch.no_grad()
def compress(
    model: nn.Module,
    data: Iterable[Any] | None = None,
    *,
    speedup: float | Sequence[float] | None = None,
    macs: float | Sequence[float] | None = None,
    params: float | Sequence[float] | None = None,
    energy: float | Sequence[float] | None = None,
    max_drop: float | Sequence[float] | None = None,
    max_bytes: int | str | list[int | str] | None = None,
    runtime: RuntimeSpec = None,
    precision: PrecisionSpec = None,
    processor: str | None = None,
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
    options: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    using: Way | Iterable[Way] | None = None,
    portable: bool = False,
    refit: bool = True,
    ignore: str | Iterable[str] = (),
    round_to: int | None = None,
    outputs: OutputSpec = None,
    example: Any = None,
    extra_examples: Sequence[Any] = (),
    shims: bool = True,
    tokenizer: Any = None,
    samples: int = 1024,
    seed: int = 0,
    **training: Any,
) -> Result | list[Result]:
    """Return a smaller copy of the model, fitted to `data`, with a report.

    With no budget, it is the fastest that loses at most one point, in any installed runtime and precision.
    A list of values for a budget gives a list of results from one calibration, each with their curve.

    Args:
        model: Any module. It is left as it was.
        data: Batches of inputs, or of (inputs, labels). For llama.cpp and compressed-tensors also
            strings, or None for text that the model writes itself.
        speedup: How many times as fast as the original to be, as measured on `example` in `runtime`.
        macs: The share of the multiply-accumulates to keep.
        params: The share of the parameters to keep.
        energy: The share of the energy to keep, by an analytic model or by `meter`.
        max_drop: The most that the metric on `eval_data` may worsen or, without that, the points that are
            estimated to be lost. The smallest such model is returned or, with a `runtime`, the fastest.
        max_bytes: The most that the served file may take, in bytes or as text such as "92MB".
        runtime: "eager", "compile", "openvino", "onnxruntime" or one of its providers, the file that
            `profile` wrote on another machine, a `Backend`, or `timer(model, example) -> seconds`. "sparse"
            meets a `speedup` with zeros in the weights, and compiles the result for them. "llama.cpp" and
            "compressed-tensors" pack a language model's weights into a few bits.
        precision: "int8" quantizes the layers where that pays, by default for ONNX Runtime. "auto" allows
            all that the runtime has. "bfloat16" and any other `Precision` of the back end are taken too.
        processor: Where an int8 file will run: "this", or "vnni" for any with int8 dot products. Weights
            can then have eight bits. By default they have seven, and the file is right on any processor.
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
        options: The options of a strategy that `method` names.
        loss: `loss(output, labels)`, for the methods that use one.
        using: The ways to shrink that are allowed: by default "channels", "rank" and "blocks" and, for a
            budget in MACs or time, "resolution" and "tokens". Also "crop", "kernels", "vocabulary" for
            llama.cpp, or a `Transform` of your own.
        portable: Only make changes that keep every module's type and that the model's config can state, so
            that the result works without thinner.
        refit: Whether the remaining weights may change to make up for what goes.
        ignore: Names or patterns of modules to leave unchanged.
        round_to: Make widths and ranks multiples of this. By default, of up to 16 as the width allows.
        outputs: Which of the model's outputs count, and as what.
        example: The input on which MACs and latency are taken. By default the largest sample or, for a
            budget in time, the typical one.
        extra_examples: Inputs that take other paths through the model.
        shims: Whether sizes that are written into a module's code may be corrected as it runs. Without
            them, "resolution" and "tokens" are used only when named.
        tokenizer: For llama.cpp and compressed-tensors. By default, the one that came with the model.
        samples: The most samples to draw from `data` for calibration.
        seed: The same seed gives the same model.
        **training: Further fields of `TrainingOptions` for recovery, such as `learning_rate` and `augment`.

    Example:
        >>> import thinner, torch
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        >>> result = thinner.compress(model, list(torch.randn(8, 32, 16)), macs=0.5)
        >>> result.report.after.macs <= result.report.before.macs / 2
        True
    """
    # 1. Check the options, without touching the model.
    shares = {"speedup": speedup, "macs": macs, "params": params, "energy": energy}
    given: dict[str, Any] = shares | {"max_drop": max_drop, "max_bytes": max_bytes}
    if backend := weights_backend(runtime, threads):
        results = compress_weights(model, data, backend, stated_arguments())
        return results if any(map(is_several, given.values())) else results[0]
    if data is None:
        raise DataError("There is no data. Pass some of the model's inputs as data=; labels are optional.")
    if tokenizer is not None:
        raise ThinnerError("tokenizer= goes with runtime='llama.cpp' or 'compressed-tensors'. Leave it out.")
    budgets = Budget.all_of(**given)
    kind, is_default = budgets[0].name, budgets[0].is_default
    steered, device = kind == "max_drop", training_device(train_on)
    targets, missing = read_targets(
        runtime, precision, threads, workload, processor, any_installed=is_default
    )
    has_runtime, shims = bool(runtime or precision or workload or is_default), shims and not portable
    in_time = kind == "speedup" or (steered and has_runtime)

    def method_for(target: ServingTarget) -> CompressionMethod:
        positions = (in_time or kind == "macs") and shims and not target.remote_table
        return CompressionMethod.read(method, options, using, target, positions)

    chosen = method_for(targets[0])
    chosen.check(kind, targets[0], steps, meter, portable, device)
    training["checkpoint"] = checkpoint
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    if steered and eval_data is None and not all(budget.value for budget in budgets):
        raise DataError("max_drop=0 needs data to score on. Pass eval_data, or allow a larger drop.")
    needed_by = "max_drop" if steered and eval_data is not None else None
    evaluator = read_evaluator(eval_data, metric, higher_is_better, needed_by=needed_by)
    check_repeatable(data, steps)

    # 2. Copy the model, sample the data, and record the graph.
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
        evaluator=evaluator,
        steers=steered,
        reserve=is_default or (steered and not evaluator),
        typical=in_time,
    )
    graph, sample = context.graph, context.sample
    if method is None:  # a method's own code may count on the usual layout
        sample.lay_out_for(context.original)
    judge = Judge(context, budgets[0]) if steered else None
    if judge:
        judge.check(min(budget.value for budget in budgets))
    expect_job(context, len(budgets), steps, in_time=in_time)
    scorer = None
    if chosen.criterion:
        check_criterion(
            chosen.criterion, has_data=True, has_labels=are_labelled(sample.fitting), has_loss=bool(loss)
        )
        scorer = partial(
            score_groups, chosen.criterion, Evidence(graph, sample.fitting, context.outputs, loss, seed)
        )
    energy_meter = Meter(meter, context.original, context.example) if meter else None
    trainer = Trainer(data, settings, context.original, sample, graph.protected)

    # 3. Settle the runtime, find what may shrink and what that costs, and meet each budget.
    if len(targets) > 1 and precision is None and device_of(context.original).type != "cpu":
        targets, missing = targets[-1:], []
    serving = fastest_runtime(targets, context, portable)
    chosen = method_for(serving.target)

    def solve(harness: LatencyHarness) -> list[Result]:
        roundings = serving.roundings() if harness.precision else []
        parts = chosen.find_parts(graph, round_to, shims)
        cost = harness.cost(graph) if in_time else _cost(kind, graph)
        if energy_meter:
            cost = fit_energy(parts, energy_meter, seed, shims)
        if has_runtime and not isinstance(cost, LatencyCost) and any(b.share != 1 for b in budgets):
            parts = _with_faster_ranks_only(parts, harness)
        limits = Portable(parts) if portable else None
        usable, wider = (limits.parts, parts) if limits else (parts, None)
        shrinker = Shrinker(usable, cost, sample, context.outputs, refit, shims, seed, scorer, wider)
        strategy = chosen.strategy_for(shrinker, data, loss)
        precisions = serving.target.precisions
        job = Job(shrinker, harness, trainer, device, strategy, energy_meter, limits, roundings, precisions)
        return solve_budgets(budgets, job, context, steps, judge)

    results = _in_float_if_need_be(solve, serving.harness)
    for result in results:
        result.report.notes[:0] = [*serving.notes, *map(_would_gain, missing[:1])]
        if result.report.choice:
            result.report.choice.runtimes = serving.milliseconds
        if kind == "macs" and not has_runtime:
            result.report.elsewhere = speedups_elsewhere(serving.harness, result.model)
    return results if is_several(given[kind]) else results[0]


def _would_gain(extra: str) -> str:
    return f'Another runtime may be faster. In a checkout of thinner, run: pip install ".[{extra}]"'


def _cost(kind: str, graph: Graph) -> Cost:
    if kind == "energy":
        return Energy(graph)
    if kind == "max_bytes":
        return Counted(graph, "params")
    return Counted(graph, "macs", "params") if kind == "max_drop" else Counted(graph, kind)  # type: ignore[arg-type]


def _with_faster_ranks_only(parts: PrunableParts, harness: LatencyHarness) -> PrunableParts:
    """Rule out the factorizations that would save MACs, and yet be slower in the runtime."""
    space = SearchSpace(parts, harness.cost(parts.graph))
    offered, costs_of = space.offered("rank"), cache(space.option_costs)

    @cache
    def is_faster(layer: Layer, option: Rank) -> bool:
        """Judge by the next larger rank that was timed."""
        timed = offered[layer].options if layer in offered else []
        larger = [i for i, o in enumerate(timed) if o and o.form is option.form and o.rank >= option.rank]
        return bool(larger) and costs_of(offered[layer])[larger[-1]] < costs_of(offered[layer])[0]

    return replace(parts, allows={"rank": is_faster})


def _in_float_if_need_be(
    solve: Callable[[LatencyHarness], list[Result]], harness: LatencyHarness
) -> list[Result]:
    """Do the job, and do it again in float if the precision turns out not to suit the model."""
    try:
        return solve(harness)
    except PrecisionError as error:
        if harness.remote_table:
            raise PrecisionError(f"{error} Measure the other machine's table without precision.") from None
        reason = str(error)
    try:
        results = solve(harness.in_float())
    except BudgetError as error:
        raise BudgetError(f"{reason} In float, {error}") from None
    for result in results:
        result.report.instead_of_int8 = None if result.report.precision else reason
    return results
