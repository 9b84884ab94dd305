"""`sparsify`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from thinner.backends import read_runtime
from thinner.backends.harness import LatencyHarness
from thinner.calibration.agreement import agreements
from thinner.calibration.context import ModelContext
from thinner.calibration.metrics import MetricSpec
from thinner.calibration.sample import Sample
from thinner.core.distributed import broadcast
from thinner.core.errors import ThinnerError, check_count
from thinner.core.output_spec import OutputSpec
from thinner.core.state import clone, modes_of, named_tensors, seeded, set_modes, unwrap
from thinner.pruning import Evidence
from thinner.report import Scores
from thinner.report.arguments import command_of, evaluator_for
from thinner.report.result import Result, compare
from thinner.sparsity import (
    FixedMasks,
    Goal,
    Method,
    OneShot,
    Request,
    Sparsifier,
    SparsitySpec,
    Training,
    make_method,
)
from thinner.sparsity.distribution import Distribution
from thinner.sparsity.scores import Score
from thinner.sparsity.trainer import Source, Trainer, check_source
from thinner.sparsity.zeros import describe_zeros
from thinner.training import TrainingOptions, check_repeatable
from thinner.training.batchnorm import recalibrate_batchnorm
from thinner.training.labels import Loss
from thinner.training.replicas import copy_from_main


def sparsify(
    model: nn.Module,
    data: Iterable[Any],
    sparsity: SparsitySpec = None,
    *,
    pattern: str | None = None,
    steps: int = 0,
    method: str | Method | None = None,
    distribution: Distribution | None = None,
    score: Score | None = None,
    options: Mapping[str, Any] | None = None,
    ignore: str | Iterable[str] = (),
    learn_from: Source | None = None,
    loss: Loss | None = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    outputs: OutputSpec = None,
    example: Any = None,
    samples: int = 1024,
    seed: int = 0,
    **training: Any,
) -> Result:
    """A copy of the model in whose linear layers and dense convolutions most weights are zero, with a report.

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
    """
    command, request = command_of(sparsify, locals()), Request.read(sparsity, pattern)
    check_count("steps", steps, 0)
    check_count("samples", samples, 2)
    check_count("seed", seed, 0)
    check_source(learn_from, loss)
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    own = {"distribution": distribution, "score": score}
    options = {name: value for name, value in own.items() if value} | dict(options or {})
    recipe = make_method(method or ("magnitude" if "score" in options else "admm"), options)
    recipe.check_steps(steps)
    evaluator = evaluator_for("sparsity", eval_data, metric, None)
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    check_repeatable(data, steps)

    with seeded(seed), torch.inference_mode(False), torch.no_grad():
        context = ModelContext.of(
            model, data, samples, seed, example=example, ignore=ignore, outputs=outputs, learns=bool(steps)
        )
        original, example, graph = context.original, context.example, context.graph
        sample, counted = context.sample, context.outputs
        goal = Goal.of(request, Evidence(graph, sample.fitting, counted, loss, seed))
        trainer = Trainer.of(goal.evidence, data, sample, settings, learn_from) if steps else None
        if trainer and trainer.untrained and not (method or "score" in options):
            recipe = make_method("gradual", options)
        recipe.check(goal)
        evaluator = evaluator and context.inform(evaluator)
        before = evaluator.score(original) if evaluator else None

        if isinstance(recipe, OneShot):
            sparse, counts = recipe.apply(goal)
            sparse = recalibrated(sparse, goal.evidence, sample)
            summary = trainer.polish(sparse, FixedMasks(counts, goal.pattern)) if trainer else None
        else:
            assert trainer and isinstance(recipe, Training)
            sparse, rule = recipe.prepare(goal)
            seen: dict[str, Any] = {"data": sample, "loss": loss, "outputs": counted, "seed": seed}
            hook = Sparsifier(example, sparsity, rule, pattern=pattern, ignore=ignore, **seen)
            summary = trainer.train(sparse, hook)

        scores = (
            Scores(before=before, after=evaluator.score(sparse), on="eval_data")
            if evaluator and before
            else None
        )
        result = compare(
            LatencyHarness(read_runtime("eager")[0], original, example),
            sparse,
            sample,
            counted,
            metric=scores,
            training=summary,
            notes=[f"The method was {recipe.name}.", *([trainer.note] if trainer else [])],
            command=command,
        )
        describe_zeros(result.report, original, sparse, goal.layers, graph.protected)
    set_modes(sparse, modes_of(unwrap(model)))
    return result


def recalibrated(sparse: nn.Module, evidence: Evidence, sample: Sample) -> nn.Module:
    """As it is, or with BatchNorm's statistics measured anew: whichever is nearer the original."""
    models = [sparse, twin := clone(sparse, share_weights=True)]
    if not recalibrate_batchnorm(twin, sample.fitting, evidence.graph.protected):
        models.pop()
    found = agreements(evidence.model, models, sample.held_out, evidence.outputs)
    if not (finite := [index for index, agreement in enumerate(found) if agreement.damage < torch.inf]):
        raise ThinnerError("The sparse model gives NaN or infinity. Lower the sparsity, or use float32.")
    best = models[broadcast(min(finite, key=lambda index: found[index].softened))]
    copy_from_main(named_tensors(best).values())
    return best
