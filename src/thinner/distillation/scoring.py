"""Scoring a student on held-out data, by which the best step of a run is chosen."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.core.torch_private import tree_map_only
from thinner.distillation.distiller import Distiller
from thinner.training.labels import Loss, Task, classes_last, label_loss, scores_of

_LOG_SCALES = (math.log(1e-3), math.log(1e3))
"""The range of the logarithm of the factor on the student's logits."""


class _BatchOutputs(NamedTuple):
    """The student's raw output for a batch, and the outputs that count of student and teacher."""

    batch: Batch
    output: Any
    student: dict[str, Tensor]
    teacher: dict[str, Tensor]


@dataclass(frozen=True)
class HeldOutScore:
    """The student's damage against the teacher, plus the task's loss where there are labels. Lower is better.

    A classifier is scored at the temperature that suits it best. Training at a high temperature, on z-scores
    or on hard labels makes a student too sure of itself, so at temperature 1 it can score worse than uniform
    guesses while it gets far more answers right.
    """

    distiller: Distiller
    batches: Sequence[Batch]
    loss: Loss | None = None

    def __call__(self, student: nn.Module) -> float:
        if not self._is_classifier:
            return self._mean(self._damage(r) + self._on_labels(r) for r in self._run_both(student))
        results = list(self._run_both(student))
        damage = _lowest(lambda scale: self._mean(self._damage(r, scale) for r in results))
        return damage + _lowest(lambda scale: self._mean(self._on_labels(r, scale) for r in results))

    @cached_property
    def _outputs(self) -> Outputs:
        """The outputs that count, of the kinds that the method takes them for."""
        outputs = self.distiller.outputs
        if outputs.logits or not self.distiller.method.on_classes:
            return outputs
        return replace(outputs, kinds=outputs.kinds | {next(iter(outputs.kinds)): "logits"})

    @cached_property
    def _is_classifier(self) -> bool:
        """Whether the logits only pick a class. A language model is sampled, and a detector thresholded."""
        outputs, teacher = self._outputs, self.distiller.teacher
        if not outputs.logits or {"scores", "boxes"} & set(outputs.kinds.values()):
            return False
        logits = self.distiller.teacher_outputs(self.batches[0])[outputs.logits]
        vocabularies = {m.num_embeddings for m in teacher.modules() if isinstance(m, nn.Embedding)}
        return logits.shape[-1] not in vocabularies

    def _run_both(self, student: nn.Module) -> Iterator[_BatchOutputs]:
        task = Task(student, self.loss)
        for batch in self.batches:
            output, teacher = task(batch)[0], self.distiller.teacher_outputs(batch)
            counted = self.distiller.student_outputs(output, batch, teacher)
            yield _BatchOutputs(batch, output, counted, teacher)

    def _mean(self, values: Iterator[float]) -> float:
        sizes = [batch.size for batch in self.batches]
        return sum(size * value for size, value in zip(sizes, values, strict=True)) / sum(sizes)

    def _damage(self, result: _BatchOutputs, scale: float = 1.0) -> float:
        kinds = self._outputs.kinds
        scaled = {name: scale * t if kinds[name] == "logits" else t for name, t in result.student.items()}
        return float(self._outputs.damage(scaled, result.teacher))

    def _on_labels(self, result: _BatchOutputs, scale: float | None = None) -> float:
        loss, output, labels = self.loss, result.output, result.batch.labels
        if loss is None or labels is None:
            return 0.0
        if scale is None:
            return float(loss(output, labels))
        logits = scores_of(output)
        if loss is label_loss and getattr(labels, "shape", None) == classes_last(logits).shape[:-1]:
            output = logits  # a loss that the model itself returns would not follow the scale
        return float(loss(tree_map_only(Tensor, lambda t: scale * t if t is logits else t, output), labels))


def _lowest(score: Callable[[float], float]) -> float:
    """Find the lowest score over all factors on the logits."""
    from scipy.optimize import minimize_scalar  # slow to import

    found = minimize_scalar(lambda x: score(math.exp(x)), bounds=_LOG_SCALES, options={"xatol": 1e-3})
    return min(score(1.0), float(found.fun))
