"""The hook that makes a model learn from a teacher, and the held-out score that picks its best step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from thinner.core.batches import Batch, as_example
from thinner.core.digests import digest_of
from thinner.core.errors import ThinnerError
from thinner.core.nests import walk
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.state import evaluating, seeded, unwrap
from thinner.core.torch_private import tree_map_only
from thinner.core.weights import device_of
from thinner.distillation.method import DistillationMethod, FeaturePair, PairedBatch
from thinner.distillation.taps import FeatureTaps, Tap, TapSpec, choose_taps, named_taps
from thinner.graph import Trace, record
from thinner.registry import make_method
from thinner.training import Hook, Run, Soap, Terms
from thinner.training.labels import Loss, Task, classes_last, label_loss, scores_of
from thinner.training.optimizer import default_rate

_LOG_SCALES = (math.log(1e-3), math.log(1e3))
"""The range of the logarithm of the factor on the student's logits."""


class Distiller(Hook):
    """A hook that adds a distillation loss. It owns the adapters, so neither model gains a parameter.

    Args:
        teacher: The model to learn from. The student is the model of the run.
        example: A batch that both models take, from which taps are paired and adapters are sized.
        method: An id from `thinner.methods("distillation")`, by default "kd", or a method object.
        taps: The modules whose outputs are compared, as in `distill`.
        outputs: Which of the teacher's outputs count.
        options: The method's own, such as `weight` and `temperature`.

    >>> import torch
    >>> from thinner.training import TrainingOptions, fit
    >>> x = torch.randn(8, 4)
    >>> fit(nn.Linear(4, 3), [x], TrainingOptions(steps=2), hooks=[Distiller(nn.Linear(4, 3), x)]).steps
    2
    """

    def __init__(
        self,
        teacher: nn.Module,
        example: Any,
        method: str | DistillationMethod | None = None,
        *,
        taps: TapSpec | None = None,
        outputs: OutputSpec | Outputs = None,
        **options: Any,
    ) -> None:
        self.teacher = unwrap(teacher)
        self.method = make_method(method or "kd", DistillationMethod, "distillation", options=options)
        self.needs_labels = self.method.needs_labels
        if taps is not None and self.method.taps == "none":
            raise ThinnerError(f"{self.method.name} reads no features. Drop taps=, or choose another method.")
        self.example = as_example(self.teacher, example)
        if not isinstance(outputs, Outputs):
            with evaluating(self.teacher):
                outputs = Outputs.infer(self.example.attempt(self.teacher), self.example, outputs)
        self.outputs = replace(outputs, transform=partial(_by_teachers_names, outputs))
        self._named = taps
        self.taps: list[tuple[Tap, Tap]] = []
        """The student's and the teacher's side of each pair, once the run has begun."""

    def setup(self, run: Run) -> None:
        student = run.model
        if shared := set(map(id, student.parameters())) & set(map(id, self.teacher.parameters())):
            raise ThinnerError(
                f"The student holds {len(shared)} of the teacher's parameters, so training would change the "
                "teacher. Train a copy.deepcopy of the student, or name the student alone as the model."
            )
        self._run, self._student = run, student
        traces = (record(model, self.example.to(device_of(model))) for model in (student, self.teacher))
        self.taps = [] if self.method.taps == "none" else self._pair_taps(*traces)
        ours, theirs = ([pair[side] for pair in self.taps] for side in (0, 1))
        self._student_taps = FeatureTaps(student, ours, before_relu=self.method.before_relu)
        self._teacher_taps = FeatureTaps(self.teacher, theirs, before_relu=self.method.before_relu)
        self._build_adapters()
        self._student_taps.listening = lambda: run.listening
        self._attached: ExitStack = self._student_taps.attach()

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        paired = self._run_pair(batch, output)
        if self._run.step == 0:
            self.method.check(paired)
        return self.method.terms(paired, self.adapters, terms)

    def state_dict(self) -> dict[str, Any]:
        return self.adapters.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adapters.load_state_dict(state)

    def finish(self) -> None:
        self._attached.close()

    def __repr__(self) -> str:
        content = digest_of([self.method, self.outputs.kinds, self.teacher])
        return f"Distiller({self.method!r}, taps={self.taps}, digest={content})"

    def teacher_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Run the teacher, and return its outputs that count on the batch's device."""
        local = batch.map(lambda tensor: tensor.to(device_of(self.teacher), copy=True))
        with evaluating(self.teacher):
            chosen = self.outputs.select(local.attempt(self.teacher), local)
        return {name: tensor.to(batch.tensors[0].device) for name, tensor in chosen.items()}

    def student_outputs(self, output: Any, batch: Batch, teacher: dict[str, Tensor]) -> dict[str, Tensor]:
        """Select the student's counterparts of the teacher's outputs."""
        student = self.outputs.select(output, batch)
        if _shapes(student) != _shapes(teacher):
            raise _unpaired(_shapes(teacher), _shapes(student))
        return student

    def _pair_taps(self, ours: Trace, theirs: Trace) -> list[tuple[Tap, Tap]]:
        if self._named is None:
            taps = choose_taps(ours, theirs, only_last=self.method.taps == "last")
        else:
            taps = named_taps(ours, theirs, self._named)
        if not taps and self.method.needs_taps:
            raise ThinnerError(
                f"{self.method.name} compares hidden features, and no module of both models returns any. "
                "Name them with taps=, or choose 'kd'."
            )
        return taps

    def _build_adapters(self) -> None:
        example = self.example.to(device_of(self._student))
        with seeded(0), evaluating(self._student), self._student_taps.attach():
            pairs = self._run_pair(example, example.attempt(self._student)).pairs
            self.adapters = nn.ModuleList(self.method.adapter(pair).to(pair.student) for pair in pairs)
        parameters = list(self.adapters.parameters())
        self.optimizer = Soap(parameters, default_rate(self._student)) if parameters else None

    def _run_pair(self, batch: Batch, output: Any) -> PairedBatch:
        with self._teacher_taps.attach():
            teacher = self.teacher_outputs(batch)
            features = zip(self._student_taps.take(), self._teacher_taps.take(), strict=True)
        pairs = [FeaturePair.align(s, t.to(s), batch.mask) for s, t in features]
        student = self.student_outputs(output, batch, teacher)
        progress = self._run.progress
        return PairedBatch(batch, self.outputs, student, teacher, pairs, progress, self.teacher_outputs)


def _by_teachers_names(outputs: Outputs, output: Any) -> dict[str, Tensor]:
    """Select either model's tensors that count: those with the teacher's names, or else the first few."""
    output = outputs.transform(output) if outputs.transform else output
    found = {name: t for name, t in walk(output) if t.is_floating_point() and name != "loss"}
    if len(found) < len(outputs.kinds):
        raise _unpaired(list(outputs.kinds), list(found))
    names = outputs.kinds if set(outputs.kinds) <= set(found) else found
    return {theirs: found[name] for theirs, name in zip(outputs.kinds, names, strict=False)}


def _unpaired(teacher: object, student: object) -> ThinnerError:
    return ThinnerError(
        f"The outputs cannot be paired: the teacher returns {teacher} and the student {student}. "
        "Give the student a head of the same size, or name the tensors with outputs=."
    )


def _shapes(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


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
