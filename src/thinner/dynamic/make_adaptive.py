"""The verbs `make_adaptive` and `recalibrate`, for dynamic inference: early exit, cascades and gating."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinner.backends import RuntimeSpec, read_backend
from thinner.backends.pytorch import Eager, TorchCompile
from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import Evaluator, MetricSpec
from thinner.calibration.sample import rows_are_independent, some_of
from thinner.compression.budget import Budget
from thinner.compression.compress import compress
from thinner.core.batches import Batch, read_batches
from thinner.core.errors import BudgetError, ThinnerError, brief
from thinner.core.nests import walk
from thinner.core.outputs import OutputSpec, are_close, outputs_on, same_outputs
from thinner.core.state import clone, copy_on, modes_of, set_modes, unwrap
from thinner.core.verbs import training_device, verb
from thinner.core.weights import device_of
from thinner.dynamic.blocks import InferenceGraph
from thinner.dynamic.builder import NoPlaceError, RouterBuilder
from thinner.dynamic.cascade import BoostedCascade, CascadeStages
from thinner.dynamic.deployment import Deployment
from thinner.dynamic.exits import MultiExit, exit_modules, reads_tokens
from thinner.dynamic.method import AdaptiveMethod, RouterTraining
from thinner.dynamic.tradeoff import with_setting
from thinner.graph import Graph
from thinner.graph.edits.substitutions import fold_norms
from thinner.nn.routers import check_static, router_of
from thinner.registry import id_of, make_method
from thinner.report.result import Result
from thinner.training import Trainer, TrainingOptions, check_repeatable

_SAMPLES, _TOKEN_SAMPLES, _PLANNED = 1024, 8192, 32


@verb
@torch.no_grad()
def make_adaptive(
    model: nn.Module,
    data: Iterable[Any],
    *,
    speedup: float | None = None,
    macs: float | None = None,
    max_drop: float | None = None,
    steps: int = 800,
    method: str | AdaptiveMethod | None = None,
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
    seed: int = 0,
    **training: Any,
) -> Result:
    """Train a copy of the model to skip work on easy inputs, and report on it. Give exactly one budget.

    Args:
        model: Any module that works on each sample alone. It is left as it was.
        data: Batches of inputs, read for as many passes as needed. The model's outputs stand in for labels.
        speedup: How many times as fast as the original to be, in mean measured time.
        macs: The share of the multiply-accumulates to keep in the mean, with those of gates and heads.
        max_drop: The most that the metric on `eval_data` may worsen.
        steps: Optimizer steps. Only "cascade" works with none.
        method: An id from `thinner.methods("dynamic")`. The default is "multi-exit" for a classifier of
            tokens, "cascade" for any other classifier, and "aig" for any other model.
        options: The method's own, such as the `stages` of a cascade.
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
        seed: The same seed gives the same model, unless the budget is a measured speed.
        training: Further fields of TrainingOptions, such as `learning_rate` and `checkpoint`.

    >>> model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3))
    >>> data, logits = [torch.randn(16, 32)], {"output": "logits"}
    >>> result = make_adaptive(model, data, macs=0.8, steps=0, method="cascade", outputs=logits)
    >>> result.report.after.macs < result.report.before.macs
    True
    """
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    chosen = read_method(method, options, steps)
    given = {"speedup": speedup, "macs": macs, "max_drop": max_drop}
    skips = chosen is None or chosen.skips
    names = [name for name, value in given.items() if value is not None]
    if names and not skips:
        raise BudgetError(f"method={id_of(chosen)!r} skips nothing, so it meets no budget. Drop {names[0]}.")
    budget = _budget(given) if skips else None
    backend, device = _backend(runtime, threads), training_device(train_on)
    evaluator = _evaluator(budget, eval_data, metric, higher_is_better)
    check_repeatable(data, steps)

    of_tokens = samples is None and reads_tokens(next(read_batches(unwrap(model), data)))
    drawn = _TOKEN_SAMPLES if of_tokens else samples or _SAMPLES
    context = _context(model, data, drawn, seed, example, outputs)
    deployment = Deployment(context, copy_on(context.original, device), backend, budget, evaluator)
    sample, device = context.sample, device_of(deployment.reference)
    folded = fold_norms(context.original, [sample.example])
    shrink: Callable[..., Any] = partial(compress, folded, sample.fitting, example=context.example, seed=seed)
    shrink = partial(shrink, runtime=runtime, threads=threads, samples=samples or _SAMPLES, outputs=outputs)
    stages = CascadeStages(folded, deployment, shrink, settings.checkpoint)
    builder = RouterBuilder(Graph(clone(folded), sample.example), sample, context.outputs, stages.costing)
    chosen = attach(chosen, builder, folded)
    adaptive, name = builder.model.to(device), id_of(chosen)

    inputs = deployment.inputs(sample.held_out)
    untrained = deployment.tradeoff(adaptive, some_of(inputs, _PLANNED), _PLANNED)
    if budget:
        untrained.check(budget, f"method={name!r}")
    trainer = Trainer(data, settings, clone(folded).to(device), sample.on_device_of(deployment.reference))
    rate = untrained.rate(budget)
    costs = [builder.macs(routed.module) for routed in router_of(adaptive).routed_modules]
    summary = chosen.train(RouterTraining(adaptive, trainer, context.outputs, rate, costs)) if steps else None
    stages.remove()
    result = deployment.meet(deployment.tradeoff(adaptive, inputs), 1 - rate, training=summary, method=name)
    set_modes(result.model, context.modes)
    return result


@verb
@torch.no_grad()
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
    """Return a copy of an adaptive model with its threshold set for another budget, machine or kind of input.

    Nothing is trained. The arguments that are not listed here are as for `make_adaptive`.

    Args:
        model: The model of a result of `make_adaptive`. It is left as it was.
        original: The model that it was made from.
        data: Batches of the inputs on which the budget is to be met.

    >>> model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3))
    >>> data, logits = [torch.randn(16, 32)], {"output": "logits"}
    >>> adaptive = make_adaptive(model, data, macs=0.8, steps=0, outputs=logits).model
    >>> report = recalibrate(adaptive, model, data, macs=0.9, outputs=logits).report
    >>> report.after.macs < report.before.macs
    True
    """
    budget = _budget({"speedup": speedup, "macs": macs, "max_drop": max_drop})
    backend, evaluator = _backend(runtime, threads), _evaluator(budget, eval_data, metric, higher_is_better)
    router = router_of(unwrap(model))
    if not (router and router.branches) or router_of(unwrap(original)):
        raise ThinnerError(
            "Pass a model of make_adaptive that skips work, and then the one it was made from."
        )

    context = _context(original, data, samples, seed, example, outputs)
    deployment = Deployment(context, context.original, backend, budget, evaluator)
    adaptive = clone(model).eval().to(device_of(original))
    context.example.attempt(adaptive)
    tradeoff = deployment.tradeoff(adaptive, deployment.inputs(context.sample.fitting))
    tradeoff.check(budget, "its router")
    result = deployment.meet(tradeoff, 1 - tradeoff.rate(budget))
    set_modes(result.model, modes_of(unwrap(model)))
    return result


def _context(
    model: nn.Module, data: Iterable[Any], samples: int, seed: int, example: Any, outputs: OutputSpec
) -> ModelContext:
    """Build the context, and refuse a model whose work cannot be skipped sample by sample."""
    check_static(unwrap(model))
    context = ModelContext.of(
        model, data, samples, seed, example=example, outputs=outputs, learns=False, trace=False
    )
    if not rows_are_independent(context.original, context.sample.largest_batch):
        raise ThinnerError(
            "Work is skipped sample by sample, so the model must take samples along the first axis of every "
            "input and treat each alone. This one does not. Wrap it so that it does, or use compress."
        )
    context.example.attempt(context.original)
    return context


def _evaluator(
    budget: Budget | None, eval_data: Any, metric: MetricSpec, higher_is_better: bool | None
) -> Evaluator | None:
    needed_by = "max_drop" if budget and budget.name == "max_drop" else None
    return read_evaluator(eval_data, metric, higher_is_better, needed_by=needed_by)


def _budget(given: dict[str, Any]) -> Budget:
    if sum(value is not None for value in given.values()) != 1:
        raise BudgetError("Pass exactly one budget: speedup=1.4, macs=0.7, or max_drop=1.0 with eval_data.")
    budget, *others = Budget.all_of(**given)
    if others:
        raise BudgetError(f"{budget.name} takes one number. thinner.recalibrate sets the result to others.")
    return budget


def _backend(runtime: RuntimeSpec, threads: int | None) -> Eager:
    backend = read_backend(runtime, threads)
    if not isinstance(backend, Eager) or isinstance(backend, TorchCompile):
        raise ThinnerError(
            "An adaptive model branches in Python, so it is timed in eager PyTorch. Leave out runtime, or "
            "pass a function timer(model, example) -> seconds."
        )
    return backend


def read_method(
    method: str | AdaptiveMethod | None, options: Mapping[str, Any] | None, steps: int
) -> AdaptiveMethod | None:
    """Return the method that the caller named, or None to leave the choice to `attach`."""
    if method is None and options:
        raise ThinnerError("options belong to one method. Name it, as in method='aig'.")
    if method is None:
        return None if steps else BoostedCascade()
    method = make_method(method, AdaptiveMethod, "dynamic", options=options)
    if method.needs_steps and not steps:
        raise ThinnerError(
            f"method={id_of(method)!r} has to be trained. Pass steps=, such as 800, or choose 'cascade'."
        )
    return method


def attach(method: AdaptiveMethod | None, builder: RouterBuilder, original: nn.Module) -> AdaptiveMethod:
    """Give the model the method's router, or else that of the first default method that fits it."""
    reasons = []
    for candidate in [method] if method else _default_methods(builder):
        try:
            candidate.attach(builder)
        except NoPlaceError as error:
            reasons.append(error)
        else:
            _verify(builder, original, id_of(candidate))
            return candidate
    if method:
        raise reasons[0]
    raise NoPlaceError(" ".join(dict.fromkeys(reason.args[0] for reason in reasons)))


def _default_methods(builder: RouterBuilder) -> list[AdaptiveMethod]:
    """List the default methods, the best first. A model with no block and no exit gets no cascade."""
    exits = [MultiExit()]
    others = [BoostedCascade(), InferenceGraph()] if _is_deep(builder) else [InferenceGraph()]
    return [*exits, *others] if reads_tokens(builder.batch) else [*others, *exits]


def _is_deep(builder: RouterBuilder) -> bool:
    with suppress(NoPlaceError):
        return bool(builder.residual or exit_modules(builder, 1))
    return False


def _verify(builder: RouterBuilder, original: nn.Module, name: str) -> None:
    """Check that the model runs with all skipped, and equals the original in every row that skips nothing."""
    batches = [*builder.graph.batches, builder.batch.rows([0, -1, 0])]
    want = outputs_on(original, batches)
    problem = f"The model's code does not work with method={name!r}"
    try:
        outputs_on(with_setting(builder.model, 1), batches)
        unchanged = same_outputs(outputs_on(builder.model, batches), want)
        if unchanged and _spares_first_row(builder.model, batches[-1], want[-1]):
            return
        why = "its output changes"
    except Exception as error:
        why = brief(error)
    raise ThinnerError(f"{problem} ({why}). Choose another, or use compress.")


def _spares_first_row(model: nn.Module, batch: Batch, want: Any) -> bool:
    def all_but_second(module: nn.Module, args: Any, runs: Tensor) -> Tensor:
        return runs.index_fill(0, torch.arange(len(runs), device=runs.device)[1:2], False)

    with router_of(model).threshold.register_forward_hook(all_but_second):
        got = dict(walk(outputs_on(model, [batch])[0]))
    return all(are_close(got[name][:1], tensor[:1]) for name, tensor in walk(want) if tensor.ndim)
