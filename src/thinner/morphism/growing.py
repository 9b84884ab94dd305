"""The verb `autogrow`."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinner.backends import read_runtime
from thinner.backends.harness import LatencyHarness
from thinner.calibration.context import ModelContext
from thinner.calibration.metrics import MetricSpec
from thinner.core.errors import DataError
from thinner.core.state import clone, seeded
from thinner.distillation.teach import largest_batch
from thinner.morphism import AutoGrow
from thinner.morphism.autogrow import GROWING_SHARE, Policy
from thinner.report import Scores
from thinner.report.arguments import directed_evaluator
from thinner.report.result import Result, compare
from thinner.training import TrainingOptions, check_repeatable, fit
from thinner.training.labels import Loss, label_loss
from thinner.training.options import warm_up_and_decay

_SAMPLES = 256


@torch.inference_mode(False)
def autogrow(
    model: nn.Module,
    data: Iterable[Any],
    *,
    steps: int,
    eval_data: Any,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    loss: Loss = label_loss,
    checkpoint: str | Path | None = None,
    seed: int = 0,
    **options: Any,
) -> Result:
    """Train a copy of a residual network, and add blocks to its stages for as long as that pays.

    Args:
        model: A network whose stages are lists of residual blocks with BatchNorm, trained or not.
        data: Batches of (inputs, labels), read for as many passes as needed.
        steps: Optimizer steps in all. The last quarter only fine-tunes.
        eval_data: Data on which the metric decides when to stop.
        metric: As for `evaluate`.
        higher_is_better: The direction of a metric that is a function.
        loss: From the model's output and the labels to a loss.
        checkpoint: A file from which an interrupted run resumes.
        seed: The same seed gives the same model.
        options: `every`, `patience`, `tolerance` and `init`, and further fields of TrainingOptions.
    """
    policy = Policy(seed=seed, **{name: options.pop(name) for name in Policy.model_fields if name in options})
    options = {"schedule": _plateau, "checkpoint": checkpoint} | options
    settings = TrainingOptions(steps=steps, seed=seed, **options)
    evaluator = directed_evaluator("autogrow", eval_data, metric, higher_is_better)
    check_repeatable(data, steps)
    with seeded(seed):
        context, grown = ModelContext.of(model, data, _SAMPLES, seed), clone(model)
        if largest_batch(context.sample).labels is None:
            raise DataError("autogrow trains on labels. Pass batches of (inputs, labels).")
        before = (evaluator := context.inform(evaluator)).score(context.original)
        hook = AutoGrow(
            context.example, lambda model: -evaluator.score(model).drop_from(before), **dict(policy)
        )
        summary = fit(grown, data, settings, hooks=[hook], loss=loss)
        scores = Scores(before=before, after=evaluator.score(grown), on="eval_data")
        harness = LatencyHarness(read_runtime("eager")[0], context.original, context.example)
        outcome = f"The model grew by {len(hook.grown)} block{'s' * (len(hook.grown) != 1)}"
        fields: dict[str, Any] = {"outcome": outcome, "metric": scores, "training": summary}
        return compare(harness, grown, context.sample, context.outputs, notes=_notes(hook), **fields)


def _plateau(step: int, steps: int) -> float:
    """The rate stays high while the network grows, as in the paper, and then falls."""
    if step <= steps // 20:
        return warm_up_and_decay(step, steps)
    return min(1.0, (1 - step / steps) / (1 - GROWING_SHARE))


def _notes(hook: AutoGrow) -> list[str]:
    added = Counter(hook.grown)
    counts = ", ".join(f"{added[name]} to {name or 'the model'}" for name in hook.stages)
    ended = "The steps ran out before every stage had stopped." if hook.growing else "Every stage stopped."
    return [f"Blocks added: {counts}. {ended}", "eval_data decided when to stop, so its score may flatter."]
