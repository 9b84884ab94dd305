"""Training a student to do what a teacher does."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from thinner.backends import read_runtime
from thinner.backends.harness import LatencyHarness
from thinner.calibration.data_check import check_data
from thinner.calibration.sample import Sample, draw
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs
from thinner.core.state import check_weights, clone, device_of, evaluating, is_fresh, seeded
from thinner.distillation import Distiller, Method
from thinner.distillation.distiller import make_method
from thinner.distillation.pairing import TapSpec
from thinner.distillation.teach import largest_batch, teach
from thinner.report.result import Result, compare
from thinner.training import TrainingOptions, check_repeatable
from thinner.training.labels import Loss, Task, label_loss

_FEWEST_CLASSES = 5
"""The z-scores of fewer logits say little more than their order."""
_FOLLOWS = 0.85
"""An untrained student's damage is over this share of its damage against the outputs for other samples."""


def distill(
    teacher: nn.Module,
    student: nn.Module,
    data: Iterable[Any],
    *,
    steps: int,
    method: str | Method | None = None,
    options: Mapping[str, Any] | None = None,
    taps: TapSpec | None = None,
    outputs: OutputSpec = None,
    loss: Loss | None = label_loss,
    samples: int = 1024,
    **training: Any,
) -> Result:
    """Train a copy of `student` for `steps` optimizer steps, and report on it beside `teacher`.

    Args:
        data: Batches that both models take, with or without labels, read for as many passes as needed.
        method: An id from `thinner.methods("distillation")`. The default is "kd", or for an untrained
            classifier with labels "logit-standardization".
        options: The method's own, such as `weight` and `temperature`.
        taps: Modules whose outputs are compared: names that both models have, or the teacher's name for
            each of the student's. By default they are paired from the graphs.
        outputs: Which of the teacher's outputs count.
        loss: From the student's output and the labels to a loss. None ignores the labels.
        samples: How many samples are checked beforehand. An eighth of them is held out from training.
        training: Further fields of TrainingOptions, such as `seed`, `learning_rate` and `checkpoint`.
    """
    settings, recipe = TrainingOptions(steps=steps, **training), make_method(method, dict(options or {}))
    check_repeatable(data, steps)
    with seeded(settings.seed):
        student = clone(student)
        # Even running a model can change it, by filling a cache or moving an average.
        teacher = clone(teacher).to(device_of(student))
        check_weights(teacher)
        check_weights(student)
        sample = draw(teacher, data, samples, settings.seed)
        with evaluating(teacher):
            counted = Outputs.of(teacher, sample.fitting, outputs)
        if (
            method is None
            and not options
            and loss
            and _is_fresh_classifier(teacher, student, sample, counted)
        ):
            recipe = make_method("logit-standardization", {})
        distiller = Distiller(teacher, largest_batch(sample), recipe, taps=taps, outputs=counted)
        _check_labels(recipe, Task(student, loss), sample)
        check_data(teacher, sample, counted, learns=loss is None)
        data = sample.alike(teacher, data)
        untrained = is_fresh(student) and not _follows(distiller, student, largest_batch(sample))
        summary = teach(
            distiller,
            student,
            data,
            sample,
            settings,
            loss=loss,
            train_mode=True,
            may_undo=not untrained,
            derived=False,
        )
        harness = LatencyHarness(read_runtime("eager")[0], teacher, sample.example)
        return compare(harness, student, sample, distiller.outputs, training=summary)


def _is_fresh_classifier(teacher: nn.Module, student: nn.Module, sample: Sample, outputs: Outputs) -> bool:
    """Such a student learns more in a short run if it need not match the size of the teacher's logits."""
    batch = largest_batch(sample)
    if batch.labels is None or not is_fresh(student):
        return False
    with evaluating(teacher):
        output = batch.attempt(teacher)
    only_logits = list(outputs.kinds.values()) == ["logits"]
    return only_logits and all(
        t.ndim == 2 and t.shape[1] >= _FEWEST_CLASSES for t in outputs.select(output).values()
    )


def _follows(distiller: Distiller, student: nn.Module, batch: Batch) -> bool:
    """Whether the student's outputs are nearer to the teacher's than to those for other samples."""
    want = distiller.teacher_outputs(batch)
    with evaluating(student):
        got = distiller.student_outputs(batch.attempt(student), batch, want)
    others = {name: tensor.roll(1, 0) if tensor.ndim else tensor for name, tensor in want.items()}
    return bool(distiller.outputs.damage(got, want) <= _FOLLOWS * distiller.outputs.damage(got, others))


def _check_labels(method: Method, task: Task, sample: Sample) -> None:
    with evaluating(task.model):
        for batch in (*sample.fitting, *sample.held_out):
            if method.needs_labels and batch.labels is None:
                raise DataError(f"{method.name} needs labels. Pass (inputs, labels) batches, or choose 'kd'.")
            task.check(batch)
