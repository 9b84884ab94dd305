"""The verb `autogrow`, which trains a residual network and adds blocks to it on the way."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import MetricSpec
from thinner.core.errors import DataError
from thinner.core.state import clone
from thinner.core.verbs import verb
from thinner.morphism.growth_hook import GROWING_SHARE, AutoGrow, GrowthPolicy
from thinner.report.finish import finish
from thinner.report.result import Result
from thinner.report.wording import plural
from thinner.training import Trainer, TrainingOptions, check_repeatable
from thinner.training.labels import Loss, label_loss
from thinner.training.options import warm_up_and_decay

_SAMPLES = 256


@verb
def autogrow(
    model: nn.Module,
    data: Iterable[Any],
    *,
    steps: int,
    eval_data: Any,
    options: Mapping[str, Any] | None = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    loss: Loss = label_loss,
    checkpoint: str | Path | None = None,
    seed: int = 0,
    **training: Any,
) -> Result:
    """Train a copy of a residual network, and add blocks to its stages for as long as that pays.

    Args:
        model: A network whose stages are lists of residual blocks with BatchNorm, trained or not.
        data: Batches of (inputs, labels), read for as many passes as needed.
        steps: Optimizer steps in all. The last quarter only fine-tunes.
        eval_data: Data on which the metric decides when to stop.
        options: `every`, `patience`, `tolerance` and `init`, as for AutoGrow. They may also be keywords.
        metric: As for `evaluate`.
        higher_is_better: The direction of a metric that is a function.
        loss: From the model's output and the labels to a loss.
        checkpoint: A file from which an interrupted run resumes.
        seed: The same seed gives the same model.
        training: Further fields of TrainingOptions, such as `learning_rate`.

    >>> import torch
    >>> class Block(nn.Sequential):
    ...     def forward(self, x):
    ...         return x + super().forward(x)
    >>> model = nn.Sequential(nn.Sequential(Block(nn.Linear(4, 4), nn.BatchNorm1d(4))), nn.Linear(4, 2))
    >>> data = [(torch.randn(16, 4), torch.arange(16) % 2)]
    >>> len(autogrow(model, data, steps=4, eval_data=data, options={"every": 2}).model[0])
    2
    """
    keywords = {name: training.pop(name) for name in GrowthPolicy.model_fields if name in training}
    policy = GrowthPolicy(**{"seed": seed, **keywords, **(options or {})})
    training = {"schedule": _plateau, "checkpoint": checkpoint} | training
    settings = TrainingOptions(steps=steps, seed=seed, **training)
    evaluator = read_evaluator(eval_data, metric, higher_is_better, needed_by="autogrow")
    check_repeatable(data, steps)

    context = ModelContext.of(model, data, _SAMPLES, seed, evaluator=evaluator)
    if context.sample.largest_batch.labels is None:
        raise DataError("autogrow trains on labels. Pass batches of (inputs, labels).")
    assert context.evaluator
    score, grown = context.evaluator.score, clone(model)
    before = score(context.original)
    hook = AutoGrow(context.example, lambda model: -score(model).drop_from(before), **dict(policy))
    summary = Trainer(data, settings, context.original).train(
        grown, [hook], loss=loss, train_mode=True, derived=False
    )
    outcome = f"The model grew by {plural(len(hook.grown), 'block')}"
    return finish(context, grown, outcome=outcome, training=summary, notes=_notes(hook))


def _plateau(step: int, steps: int) -> float:
    """Keep the learning rate high while the network grows, as in the paper, and then let it fall."""
    if step <= steps // 20:
        return warm_up_and_decay(step, steps)
    return min(1.0, (1 - step / steps) / (1 - GROWING_SHARE))


def _notes(hook: AutoGrow) -> list[str]:
    added = Counter(hook.grown)
    counts = ", ".join(f"{added[name]} to {name or 'the model'}" for name in hook.stages)
    ended = "The steps ran out before every stage had stopped." if hook.growing else "Every stage stopped."
    return [f"Blocks added: {counts}. {ended}", "eval_data decided when to stop, so its score may flatter."]
