"""The verb `sparsify`, which makes most of a model's weights zero."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

import torch
from torch import nn

from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import MetricSpec
from thinner.core.errors import ThinnerError
from thinner.core.output_spec import OutputSpec
from thinner.core.verbs import verb
from thinner.pruning import Evidence
from thinner.registry import id_of, make_method
from thinner.report.finish import finish
from thinner.report.result import Result
from thinner.sparsity.distribution import Distribution
from thinner.sparsity.fine_tuning import FineTuning, LearnFrom
from thinner.sparsity.goal import Goal, Request, SparsitySpec
from thinner.sparsity.gradual import Gradual
from thinner.sparsity.masks import FixedMasks
from thinner.sparsity.method import OneShot, ScheduledMethod, SparsityMethod
from thinner.sparsity.report import describe_zeros
from thinner.sparsity.scores import Score
from thinner.sparsity.sparsifier import Sparsifier
from thinner.training import Trainer, TrainingOptions, check_repeatable
from thinner.training.labels import Loss
from thinner.transforms.zeros.solver import recalibrated


@verb
@torch.no_grad()
def sparsify(
    model: nn.Module,
    data: Iterable[Any],
    sparsity: SparsitySpec = None,
    *,
    pattern: str | None = None,
    steps: int = 0,
    method: str | SparsityMethod | None = None,
    distribution: Distribution | None = None,
    score: Score | None = None,
    options: Mapping[str, Any] | None = None,
    ignore: str | Iterable[str] = (),
    learn_from: LearnFrom | None = None,
    loss: Loss | None = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    outputs: OutputSpec = None,
    example: Any = None,
    samples: int = 1024,
    seed: int = 0,
    **training: Any,
) -> Result:
    """Make most weights of a model's linear layers and dense convolutions zero, in a copy, and report on it.

    Zeros make the saved model smaller. Alone they make nothing faster.

    Args:
        model: Any module. It is left as it was.
        data: Batches of inputs, or of (inputs, labels).
        sparsity: The share of those layers' weights to make zero, or a share for each of some layers' names.
        pattern: "2:4" keeps 2 of every 4 inputs, and "4x1" keeps blocks of 4 outputs by 1 input.
        steps: Optimizer steps in all. After a one-shot method, they train the weights that are left.
        method: An id from `thinner.methods("sparsity")`. The default is "admm"; "gradual" for a model that
            is yet to learn its labels; and "magnitude" if there is a `score`.
        distribution: How the layers share the weights: "uniform", "erk", "global" or "damage".
        score: By what weights are ranked: "magnitude", "random", "snip", "obd" or "obs".
        options: The method's own, such as the `start`, `end` and `every` of its schedule.
        ignore: Names or patterns of modules to leave unchanged.
        learn_from: What the steps train on: the "original" model's features and outputs, or the "labels".
            By default the original, unless there are labels and it does not predict them.
        loss: `loss(output, labels)`. By default the labels decide.
        eval_data: Data on which to take the metric, before and after.
        metric: As for `evaluate`.
        outputs: Which of the model's outputs count, and as what.
        example: The input on which MACs and latency are taken. By default the largest sample.
        samples: The most samples to draw from `data` for calibration.
        seed: The same seed gives the same model.
        training: Further fields of TrainingOptions, such as `learning_rate` and `checkpoint`.

    >>> int(sparsify(nn.Linear(8, 4), [torch.randn(64, 8)], 0.75).model.weight.count_nonzero())
    8
    """
    request = Request.read(sparsity, pattern)
    if learn_from not in (None, *get_args(LearnFrom)):
        raise ThinnerError(f"learn_from is 'original' or 'labels'; got {learn_from!r}.")
    if loss is not None and not callable(loss):
        raise ThinnerError(f"loss is a function (output, labels) -> number; got {loss!r}.")
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    named: dict[str, Any] = {"distribution": distribution, "score": score}
    options = {name: value for name, value in named.items() if value} | dict(options or {})
    method = method or ("magnitude" if "score" in options else None)
    chosen = make_method(method or "admm", SparsityMethod, "sparsity", options=options)
    chosen.check_steps(steps)
    evaluator = read_evaluator(eval_data, metric)
    check_repeatable(data, steps)

    context = ModelContext.of(
        model,
        data,
        samples,
        seed,
        example=example,
        ignore=ignore,
        outputs=outputs,
        learns=steps > 0,
        evaluator=evaluator,
    )
    original, sample, protected = context.original, context.sample, context.graph.protected
    evidence = Evidence(context.graph, sample.fitting, context.outputs, loss, seed)
    goal = Goal.of(request, evidence)
    trainer = Trainer(data, settings, original, sample, protected)
    tuning = FineTuning(trainer, evidence, learn_from) if steps else None
    if tuning and tuning.untrained and not method:
        chosen = Gradual(**options)
    chosen.check(goal)
    if context.evaluator:
        context.evaluator.score(original)  # a metric that fails does so before the long work

    if isinstance(chosen, OneShot):
        sparse, counts = chosen.apply(goal)
        sparse = recalibrated(sparse, evidence, sample)
        summary = tuning.after_pruning(sparse, FixedMasks(counts, goal.pattern)) if tuning else None
    else:
        assert tuning and isinstance(chosen, ScheduledMethod)
        sparse, rule = chosen.prepare(goal)
        shared: dict[str, Any] = {"data": sample, "loss": loss, "outputs": context.outputs, "seed": seed}
        hook = Sparsifier(context.example, sparsity, rule, pattern=pattern, ignore=context.ignore, **shared)
        summary = tuning.while_pruning(sparse, hook)

    notes = [f"The method was {id_of(chosen)}."]
    if tuning:
        notes.append(tuning.note)
    result = finish(context, sparse, training=summary, notes=notes)
    describe_zeros(result.report, original, sparse, goal.layers, protected)
    return result
