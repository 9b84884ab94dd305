"""The hook that makes a model learn from a teacher."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from thinner.core.batches import Batch, as_example
from thinner.core.digests import digest_of
from thinner.core.errors import ThinnerError
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs, walk
from thinner.core.state import device_of, evaluating, seeded, unwrap
from thinner.distillation.lesson import Lesson, Pair
from thinner.distillation.method import Method
from thinner.distillation.pairing import TapSpec, choose_taps, named_taps
from thinner.distillation.taps import Tap, Taps
from thinner.graph import record
from thinner.registry import lookup
from thinner.training import Hook, Run, Soap, Terms
from thinner.training.optimizer import default_rate


class Distiller(Hook):
    """Adds a distillation loss. It owns the adapters, so neither model gains or loses a parameter.

    `method` is an id of the catalogue, with its `options`, or a Method. `example` is a batch that both
    models take, from which taps are paired and adapters are sized.
    """

    def __init__(
        self,
        teacher: nn.Module,
        example: Any,
        method: str | Method | None = None,
        *,
        taps: TapSpec | None = None,
        outputs: OutputSpec | Outputs = None,
        **options: Any,
    ) -> None:
        self.teacher = unwrap(teacher)
        self.method = make_method(method, options)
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
        self.taps = self._pair_taps()
        ours, theirs = ([pair[side] for pair in self.taps] for side in (0, 1))
        self._ours = Taps(student, ours, before_relu=self.method.before_relu)
        self._theirs = Taps(self.teacher, theirs, before_relu=self.method.before_relu)
        self._build_adapters()
        self._ours.listening = lambda: run.listening
        self._attached: ExitStack = self._ours.attach()

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        lesson = self._lesson(batch, output)
        if self._run.step == 0:
            self.method.check(lesson)
        return self.method.terms(lesson, self.adapters, terms)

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
        """The teacher's outputs that count, on the batch's device."""
        local = batch.map(lambda tensor: tensor.to(device_of(self.teacher), copy=True))
        with evaluating(self.teacher):
            chosen = self.outputs.select(local.attempt(self.teacher), local)
        return {name: tensor.to(batch.tensors[0].device) for name, tensor in chosen.items()}

    def student_outputs(self, output: Any, batch: Batch, teacher: dict[str, Tensor]) -> dict[str, Tensor]:
        """The student's counterparts of the teacher's outputs."""
        student = self.outputs.select(output, batch)
        if _shapes(student) != _shapes(teacher):
            raise _unpaired(_shapes(teacher), _shapes(student))
        return student

    def _pair_taps(self) -> list[tuple[Tap, Tap]]:
        if self.method.taps == "none":
            return []
        ours, theirs = (record(m, self.example.to(device_of(m))) for m in (self._student, self.teacher))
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
        with seeded(0), evaluating(self._student), self._ours.attach():
            pairs = self._lesson(example, example.attempt(self._student)).pairs
            self.adapters = nn.ModuleList(self.method.adapter(pair).to(pair.student) for pair in pairs)
        parameters = list(self.adapters.parameters())
        self.optimizer = Soap(parameters, default_rate(self._student)) if parameters else None

    def _lesson(self, batch: Batch, output: Any) -> Lesson:
        with self._theirs.attach():
            teacher = self.teacher_outputs(batch)
            features = zip(self._ours.take(), self._theirs.take(), strict=True)
        pairs = [Pair.align(s, t.to(s), batch.mask) for s, t in features]
        student = self.student_outputs(output, batch, teacher)
        return Lesson(batch, self.outputs, student, teacher, pairs, self._run.progress, self.teacher_outputs)


def make_method(method: str | Method | None, options: dict[str, Any]) -> Method:
    """The method of that id, by default `kd`, with these options."""
    if isinstance(method, Method):
        return type(method)(**dict(method) | options)
    return lookup("kd" if method is None else method, "distillation").implementation(**options)


def _by_teachers_names(outputs: Outputs, output: Any) -> dict[str, Tensor]:
    """Either model's tensors that count: those that have the teacher's names, or else the first in order."""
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
