"""`make_adaptive` and `recalibrate`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from thinner.backends import RuntimeSpec, read_runtime
from thinner.backends.pytorch import Compiled, Eager
from thinner.calibration.data_check import check_data
from thinner.calibration.metrics import Evaluator, MetricSpec
from thinner.calibration.sample import draw, rows_are_independent, some_of
from thinner.compression.budget import Budget
from thinner.compression.compress import compress
from thinner.core.batches import as_example, read_batches
from thinner.core.errors import BudgetError, ThinnerError, check_count
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs
from thinner.core.state import check_weights, clone, copy_on, device_of, modes_of, seeded, set_modes, unwrap
from thinner.distillation.teach import largest_batch
from thinner.dynamic import Method
from thinner.dynamic.cascade_stages import CascadeStages
from thinner.dynamic.choose import attach, id_of, read_method
from thinner.dynamic.deployment import Deployment
from thinner.dynamic.exits import reads_tokens
from thinner.dynamic.method import RouterTraining
from thinner.dynamic.site import Site
from thinner.graph import Graph
from thinner.graph.edits.folding import fold_norms
from thinner.nn.routers import check_static, router_of
from thinner.report.arguments import command_of, evaluator_for, training_device
from thinner.report.result import Result
from thinner.training import TrainingOptions, check_repeatable

_SAMPLES, _TOKEN_SAMPLES, _PLANNED = 1024, 8192, 32


def make_adaptive(
    model: nn.Module,
    data: Iterable[Any],
    *,
    speedup: float | None = None,
    macs: float | None = None,
    max_drop: float | None = None,
    steps: int = 800,
    method: str | Method | None = None,
    options: Mapping[str, Any] | None = None,
    example: Any = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    runtime: RuntimeSpec = None,
    threads: int | None = None,
    train_on: str | None = None,
    outputs: OutputSpec = None,
    samples: int | None = None,
    **training: Any,
) -> Result:
    """A copy of the model that skips work on easy inputs, trained on `data`, with a report. Give one budget.

    Args:
        model: Any module that works on each sample alone. It is left as it was.
        data: Batches of inputs, read for as many passes as needed. The model's outputs stand in for labels.
        speedup: How many times as fast as the original to be, in mean measured time.
        macs: The share of the multiply-accumulates to keep in the mean, with those of gates and heads.
        max_drop: The most that the metric on `eval_data` may worsen.
        steps: Optimizer steps. Only "cascade" works with none.
        method: An id from `thinner.methods("dynamic")`. The default is "multi-exit" for a classifier of
            tokens, "cascade" for any other classifier, and "aig" for any other model.
        options: The method's own.
        example: Inputs are timed in batches of its size, and the worst case is taken on it. By default it is
            the largest sample.
        eval_data: Data that the model was not trained on. The threshold is set on it, and the metric taken.
        metric: As for `evaluate`.
        higher_is_better: The direction of a metric that is a function.
        runtime: "eager", or `timer(model, example) -> seconds`.
        threads: The threads to time with. By default, as many as torch uses.
        train_on: A device for training and scoring, such as "cuda". Time is taken where the model is.
        outputs: Which of the model's outputs count, and as what.
        samples: How many are drawn from `data`, an eighth to be held out. Heads on a frozen model learn from
            the rest. The default is 1,024, or 8,192 of tokens.
        training: Further fields of TrainingOptions, such as `seed`, `learning_rate` and `checkpoint`.
    """
    command = command_of(make_adaptive, locals())
    check_count("steps", steps, 0)
    settings, chosen = TrainingOptions(steps=max(steps, 1), **training), read_method(method, options, steps)
    given = {"speedup": speedup, "macs": macs, "max_drop": max_drop}
    budget = _no_budget(given, chosen) if chosen and not chosen.skips else _budget(given)
    check_count("samples", 2 if samples is None else samples, 2)
    engine, device = _engine(runtime, threads), training_device(train_on)
    evaluator = evaluator_for(budget.name if budget else "", eval_data, metric, higher_is_better)
    check_repeatable(data, steps)

    with seeded(settings.seed), torch.inference_mode(False), torch.no_grad():
        original = clone(model).eval()
        drawn = samples or (_TOKEN_SAMPLES if reads_tokens(next(read_batches(original, data))) else _SAMPLES)
        place = _deployment(
            original, data, drawn, settings.seed, example, outputs, engine, budget, evaluator, device
        )
        sample, device = place.sample, device_of(place.stand_in)
        folded = fold_norms(original, [sample.example])
        shrink = partial(compress, folded, sample.fitting, example=place.example, outputs=outputs)
        shrink = partial(
            shrink, runtime=runtime, threads=threads, samples=samples or _SAMPLES, seed=settings.seed
        )
        understudies = CascadeStages(folded, place, shrink, settings.checkpoint)
        site = Site(Graph(clone(folded), sample.example), sample, place.outputs, understudies.costing)
        chosen = attach(chosen, site, folded)
        adaptive, name = site.model.to(device), id_of(chosen)
        inputs = place.inputs(sample.held_out)
        plan = place.tradeoff(adaptive, some_of(inputs, _PLANNED), _PLANNED)
        if budget:
            plan.check(budget, f"method={name!r}")
        course = RouterTraining(
            adaptive,
            clone(folded).to(device),
            data,
            sample.beside(place.stand_in),
            place.outputs,
            settings,
            rate=plan.rate(budget),
            costs=[site.macs(station.module) for station in router_of(adaptive).stations],
        )
        summary = chosen.train(course) if steps else None
        understudies.remove()
        result = place.meet(place.tradeoff(adaptive, inputs), 1 - course.rate, training=summary, method=name)
    return _finished(result, model, command)


def recalibrate(
    model: nn.Module,
    original: nn.Module,
    data: Iterable[Any],
    *,
    speedup: float | None = None,
    macs: float | None = None,
    max_drop: float | None = None,
    example: Any = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    runtime: RuntimeSpec = None,
    threads: int | None = None,
    outputs: OutputSpec = None,
    samples: int = _SAMPLES,
    seed: int = 0,
) -> Result:
    """A copy of an adaptive model with its threshold set anew, for another budget, machine or kind of input.

    Nothing is trained. `original` is the model that it was made from, and the rest is as for `make_adaptive`.
    """
    command = command_of(recalibrate, locals())
    budget = _budget({"speedup": speedup, "macs": macs, "max_drop": max_drop})
    check_count("samples", samples, 2)
    check_count("seed", seed, 0)
    engine, evaluator = (
        _engine(runtime, threads),
        evaluator_for(budget.name, eval_data, metric, higher_is_better),
    )
    router = router_of(unwrap(model))
    if not (router and router.branches) or router_of(unwrap(original)):
        raise ThinnerError(
            "Pass a model of make_adaptive that skips work, and then the one it was made from."
        )

    with seeded(seed), torch.inference_mode(False), torch.no_grad():
        place = _deployment(
            clone(original).eval(), data, samples, seed, example, outputs, engine, budget, evaluator
        )
        adaptive = clone(model).eval().to(device_of(original))
        place.example.attempt(adaptive)
        tradeoff = place.tradeoff(adaptive, place.inputs(place.sample.fitting))
        tradeoff.check(budget, "its router")
        result = place.meet(tradeoff, 1 - tradeoff.rate(budget))
    return _finished(result, model, command)


def _deployment(
    original: nn.Module,
    data: Iterable[Any],
    samples: int,
    seed: int,
    example: Any,
    outputs: OutputSpec,
    runtime: Eager,
    budget: Budget | None,
    evaluator: Evaluator | None,
    device: torch.device | None = None,
) -> Deployment:
    check_weights(original)
    check_static(original)
    sample = draw(original, data, samples, seed)
    first = largest_batch(sample)
    if not rows_are_independent(original, first):
        raise ThinnerError(
            "Work is skipped sample by sample, so the model must take samples along the first axis of every "
            "input and treat each alone. This one does not. Wrap it so that it does, or use compress."
        )
    counted = Outputs.of(original, sample.fitting, outputs)
    check_data(original, sample, counted, learns=False)
    example = sample.example if example is None else as_example(original, example)
    example.attempt(original)
    return Deployment(
        original, copy_on(original, device), runtime, example, sample, counted, budget, evaluator
    )


def _finished(result: Result, given: nn.Module, command: str) -> Result:
    set_modes(result.model, modes_of(unwrap(given)))
    result.report.command = command
    return result


def _budget(given: dict[str, Any]) -> Budget:
    if sum(value is not None for value in given.values()) != 1:
        raise BudgetError("Pass exactly one budget: speedup=1.4, macs=0.7, or max_drop=1.0 with eval_data.")
    budget, *others = Budget.all_of(**given)
    if others:
        raise BudgetError(f"{budget.name} takes one number. thinner.recalibrate sets the result to others.")
    return budget


def _no_budget(given: dict[str, Any], method: Method) -> Budget | None:
    if names := [name for name, value in given.items() if value is not None]:
        raise BudgetError(f"method={id_of(method)!r} skips nothing, so it meets no budget. Drop {names[0]}.")
    return None


def _engine(runtime: RuntimeSpec, threads: int | None) -> Eager:
    engine, table = read_runtime(runtime, threads=threads)
    if table or not isinstance(engine, Eager) or isinstance(engine, Compiled):
        raise ThinnerError(
            "An adaptive model branches in Python, so it is timed in eager PyTorch. Leave out runtime, or "
            "pass a function timer(model, example) -> seconds."
        )
    return engine
