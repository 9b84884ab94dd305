"""Writing a file with as many free axes as hold, and checking it against the model."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from thinner.backends.export.axes import Axes, AxisChoices, StatedAxes, describe
from thinner.backends.export.capture import Captured, capture
from thinner.backends.export.comparison import Comparison, MismatchError, Reference, shapes_of
from thinner.backends.export.formats import FORMATS, Format
from thinner.backends.export.guards import Guards
from thinner.backends.export.sizes import SizeTrials
from thinner.backends.export.stateless import check_stateless
from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, brief, require
from thinner.core.state import seeded


class Written(NamedTuple):
    """What a file takes and gives, and how it compared with the model. `Exported` explains the fields."""

    inputs: dict[str, list[int | None]]
    outputs: list[str]
    checked: list[str]
    error: float
    conditions: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def fixed_axes(self) -> dict[str, list[int]]:
        """The fixed axes of each input. Given to `write` for a similar model, they spare failed attempts."""
        return {
            name: [axis for axis, size in enumerate(shape) if size is not None]
            for name, shape in self.inputs.items()
        }


def format_of(path: Path) -> Format:
    """Return the format that a file's ending names, after checking that its libraries are installed."""
    form = FORMATS.get(path.suffix.lower())
    if not form:
        raise ThinnerError(f"The ending of {path.name!r} names no format. Use {' or '.join(FORMATS)}.")
    for module in form.modules:
        require(module, "export")
    return form


def write(
    model: nn.Module,
    example: Batch,
    path: Path,
    *,
    samples: Sequence[Batch] = (),
    free_axes: StatedAxes = None,
    fixed_axes: StatedAxes = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    check: bool = True,
) -> Written:
    """Write a model that is in eval mode, with ever fewer free axes until a file matches it.

    The file is compared on the example, the samples, fresh values and other sizes. Without `check` it is
    not run at all, and is fit only to be timed on the example.
    """
    form, reference = format_of(path), Reference(model, example)
    with seeded(0), torch.no_grad():
        inputs, outputs = _names(reference, input_names, output_names)
        named = dict(zip(inputs, example.tensors, strict=True))
        choices = AxisChoices.of(named, free_axes, fixed_axes, batched=not example.images)
        samples = [reference.conformed(sample) for sample in samples]
        if check:
            first, second = (reference.fresh(reference.shapes) or (example,) for _ in range(2))
            check_stateless(model, first[0], second[0])
        writer = _Writer(reference, form, path, inputs, outputs, opset, samples, check)
        return writer.write(choices)


@dataclass
class _Writer:
    """The attempts at one file, each with fewer free axes than the last."""

    reference: Reference
    form: Format
    path: Path
    inputs: list[str]
    outputs: list[str]
    opset: int | None
    samples: Sequence[Batch]
    check: bool
    fixed_by_code: Axes = frozenset()
    """The axes that the model's code has been seen to fix."""

    def write(self, choices: AxisChoices) -> Written:
        failures: dict[Axes, Exception] = {}
        while (axes := choices.next(failures, self.fixed_by_code)) is not None:
            try:
                with quiet():
                    written = self._attempt(axes, choices.required)
            except DataError:
                raise
            except Exception as error:
                if isinstance(error, OSError) and error.errno:
                    raise ThinnerError(
                        f"Cannot write {self.path.name} ({brief(error)}). "
                        "Free some space or choose another place."
                    ) from error
                failures[axes] = error.with_traceback(None)
                continue
            if not failures:
                return written
            wanted, failure = next(iter(failures.items()))
            note = f"Fixed, since the export failed with them free: {describe(wanted - axes, self.inputs)}."
            return written._replace(notes=[f"{note} {_cause(failure)}.", *written.notes])
        last = list(failures.values())[-1]
        raise self._refusal(last, choices.required) from last

    def _attempt(self, optional: Axes, required: Axes) -> Written:
        model, example, shapes = self.reference.model, self.reference.example, self.reference.shapes
        program = capture(model, example, optional | required, limited=bool(optional))
        captured = Captured(program, self.inputs, self.outputs)
        traced = Guards.read(program)
        self.fixed_by_code |= optional - traced.free
        self._require(traced, required)
        save = self.form.convert(captured, self.opset)
        guards = Guards.read(program)
        self._require(guards, required)
        errors: dict[str, float] = {}
        notes: list[str] = []
        if self.check:
            save(self.path, None)
            comparison = Comparison(self.reference, self.form.open(captured, self.path), errors)
            guards, notes = self._compare(comparison, guards)
            self._require(guards, required)
            del comparison
        if fixed := traced.free - guards.free:
            notes.insert(0, f"Fixed, since no other length was seen to work: {describe(fixed, self.inputs)}.")
        guards = guards.simplified(guards.sizes_of(shapes))
        save(self.path, guards)
        if self.check:
            comparison = Comparison(self.reference, self.form.open(captured, self.path), errors)
            comparison.check(example)
            for sizes in guards.just_outside(guards.sizes_of(shapes)):
                comparison.check_refused(guards.shapes_at(sizes))
        inputs = {
            name: [None if (index, axis) in guards.free else size for axis, size in enumerate(shape)]
            for index, (name, shape) in enumerate(zip(self.inputs, shapes, strict=True))
        }
        error = max(errors.values(), default=0.0)
        return Written(inputs, self.outputs, list(errors), error, guards.texts(self.inputs), notes)

    def _require(self, guards: Guards, required: Axes) -> None:
        """Raise unless the file would take the example, with the required axes free."""
        if fixed := required - guards.free:
            raise ThinnerError(f"The model takes only one length for {describe(fixed, self.inputs)}")
        if not guards.admit(self.reference.shapes):
            raise ThinnerError("What the model does on longer axes does not hold for the example's 1")

    def _compare(self, comparison: Comparison, guards: Guards) -> tuple[Guards, list[str]]:
        """Return the guards within which the draft matches the model, and a note on samples they refuse."""
        example = self.reference.example
        if not any([comparison.check(example), comparison.check_fresh(self.reference.shapes)]):
            raise MismatchError("The exported file differs from the model, whose outputs turn on rounding")
        trials = SizeTrials(guards, comparison)
        trials.settle_doubts()
        self._require(trials.guards, frozenset())
        trials.check_both_sides()
        guards, outside = trials.guards, []
        for sample in self.samples:
            options = (sample, sample.rows(slice(example.size)))
            if admitted := next((batch for batch in options if guards.admit(shapes_of(batch))), None):
                comparison.check(admitted)
            else:
                outside.append(sample.shapes)
        return guards, [f"The file refuses some of the data, such as {outside[0]}."] if outside else []

    def _refusal(self, error: Exception, required: Axes) -> ThinnerError:
        """Explain the failure of the last attempt, which had the fewest free axes."""
        if required:
            return ThinnerError(
                f"The model cannot be exported with {describe(required, self.inputs)} free. {_cause(error)}. "
                "Free fewer axes."
            )
        if isinstance(error, MismatchError):
            return ThinnerError(
                f"{error}, so it was not kept. Look in forward for random numbers, or for sizes and values "
                "that leave torch."
            )
        cause = _cause(error)
        if "data-dependent" in cause:
            cause += (
                ". A file cannot branch or loop on a tensor's values: use torch.where or torch.cond, or "
                "export the part of the model that comes before"
            )
        return ThinnerError(f"The model cannot be exported as {self.path.suffix}: {cause}.")


def _names(
    reference: Reference, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """Return the names of the file's inputs and outputs: those that are given, or else the model's own."""
    own_inputs = list(reference.inputs)
    own_outputs = [
        f"output_{name}" if name[0].isdigit() or name in own_inputs else name
        for name in reference.outputs(reference.example)
    ]
    for option, given, own in (("input_names", inputs, own_inputs), ("output_names", outputs, own_outputs)):
        if given is not None and (
            isinstance(given, str) or len(set(given)) != len(given) or len(given) != len(own)
        ):
            raise ThinnerError(f"{option} is a list with another name for each of {own}; got {given!r}.")
    inputs, outputs = list(inputs or own_inputs), list(outputs or own_outputs)
    if both := set(inputs) & set(outputs):
        raise ThinnerError(f"{both.pop()!r} names both an input and an output. Rename one of them.")
    return inputs, outputs


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporters and the quantizer, which print graphs, log errors and set up the root logger."""
    level, handler = logging.root.manager.disable, logging.NullHandler()
    logging.disable(max(level, logging.ERROR))
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
        logging.root.removeHandler(handler)


def _cause(error: BaseException) -> str:
    """Describe the innermost error, which names the op, with the line of the model's code if it is known."""
    if isinstance(error, ThinnerError):
        return str(error)
    while error.__cause__:
        error = error.__cause__
    line = re.findall(r'File "[^"]*", line \d+, in forward\n\s*(.+)', str(error))
    return brief(error).rstrip(".") + (f" (at `{line[-1]}`)" if line else "")
