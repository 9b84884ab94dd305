"""The verb `distill`, which trains a student to do what a teacher does."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from thinner.calibration.context import ModelContext
from thinner.calibration.sample import Sample
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.outputs import OutputSpec
from thinner.core.state import clone, copy_on, evaluating, modes_of, unwrap
from thinner.core.verbs import verb
from thinner.core.weights import check_weights, device_of, is_fresh
from thinner.distillation.distiller import Distiller, HeldOutScore
from thinner.distillation.logits import Standardized
from thinner.distillation.method import DistillationMethod
from thinner.distillation.taps import TapSpec
from thinner.registry import make_method
from thinner.report.result import Result, finish
from thinner.training import Trainer, TrainingOptions, check_repeatable
from thinner.training.labels import Loss, Task, label_loss

_FEWEST_CLASSES = 5
"""The z-scores of fewer logits say little more than their order."""
_FOLLOWS = 0.85
"""An untrained student's damage is over this share of its damage against the outputs for other samples."""


@verb
def distill(
    teacher: nn.Module,
    student: nn.Module,
    data: Iterable[Any],
    *,
    steps: int,
    method: str | DistillationMethod | None = None,
    options: Mapping[str, Any] | None = None,
    taps: TapSpec | None = None,
    outputs: OutputSpec = None,
    loss: Loss | None = label_loss,
    samples: int = 1024,
    seed: int = 0,
    **training: Any,
) -> Result:
    """Train a copy of `student` for `steps` optimizer steps, and report on it beside `teacher`.

    Args:
        teacher: The trained model to learn from.
        student: The model to train. Both models are left as they were.
        data: Batches that both models take, with or without labels, read for as many passes as needed.
        steps: The number of optimizer steps.
        method: An id from `thinner.methods("distillation")`. The default is "kd", or for an untrained
            classifier with labels "logit-standardization".
        options: The method's own, such as `weight` and `temperature`.
        taps: Modules whose outputs are compared: names that both models have, or the teacher's name for
            each of the student's. By default they are paired from the graphs.
        outputs: Which of the teacher's outputs count.
        loss: From the student's output and the labels to a loss. None ignores the labels.
        samples: How many samples are checked beforehand. An eighth of them is held out from training.
        seed: The same seed gives the same model.
        training: Further fields of TrainingOptions, such as `learning_rate` and `checkpoint`.

    >>> import torch
    >>> distill(nn.Linear(4, 3), nn.Linear(4, 3), [torch.randn(32, 4)], steps=4).report.training.steps
    4
    """
    settings = TrainingOptions(steps=steps, seed=seed, **training)
    chosen = make_method(method or "kd", DistillationMethod, "distillation", options=options)
    check_repeatable(data, steps)
    student = clone(student)
    check_weights(student)
    teacher = copy_on(unwrap(teacher), device_of(student))
    context = ModelContext.of(teacher, data, samples, seed, outputs=outputs, learns=loss is None, trace=False)
    sample, batch = context.sample, context.sample.largest_batch
    if method is None and not options and loss and is_fresh(student) and _is_classifier(context, batch):
        # Such a student learns more in a short run if it need not match the size of the teacher's logits.
        chosen = Standardized()
    distiller = Distiller(context.original, batch, chosen, taps=taps, outputs=context.outputs)
    _check_labels(chosen, Task(student, loss), sample)
    summary = Trainer(data, settings, context.original, sample).train(
        student,
        [distiller],
        loss=loss,
        train_mode=True,
        derived=False,
        score=HeldOutScore(distiller, sample.held_out, loss),
        may_undo=not is_fresh(student) or _follows(distiller, student, batch),
    )
    context = replace(context, modes=modes_of(student), outputs=distiller.outputs)
    return finish(context, student, training=summary)


def _is_classifier(context: ModelContext, batch: Batch) -> bool:
    """Tell whether the batch has labels, and the teacher returns only one row of logits for each sample."""
    if batch.labels is None or list(context.outputs.kinds.values()) != ["logits"]:
        return False
    with evaluating(context.original):
        (logits,) = context.outputs.select(batch.attempt(context.original)).values()
    return logits.ndim == 2 and logits.shape[1] >= _FEWEST_CLASSES


def _follows(distiller: Distiller, student: nn.Module, batch: Batch) -> bool:
    """Tell whether the student's outputs are nearer to the teacher's than to those for other samples."""
    want = distiller.teacher_outputs(batch)
    with evaluating(student):
        got = distiller.student_outputs(batch.attempt(student), batch, want)
    others = {name: tensor.roll(1, 0) if tensor.ndim else tensor for name, tensor in want.items()}
    return bool(distiller.outputs.damage(got, want) <= _FOLLOWS * distiller.outputs.damage(got, others))


def _check_labels(method: DistillationMethod, task: Task, sample: Sample) -> None:
    with evaluating(task.model):
        for batch in (*sample.fitting, *sample.held_out):
            if method.needs_labels and batch.labels is None:
                raise DataError(f"{method.name} needs labels. Pass (inputs, labels) batches, or choose 'kd'.")
            task.check(batch)
