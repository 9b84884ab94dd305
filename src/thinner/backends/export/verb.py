"""The verb `export`, which writes a file with as many free axes as hold, and checks it against the model."""

import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text
from torch import nn

from thinner.backends.export.capture import capture
from thinner.backends.export.comparison import Comparison, MismatchError, Reference, SizeTrials, shapes_of
from thinner.backends.export.formats import format_of
from thinner.backends.export.guards import Axes, AxisChoices, Guards, StatedAxes, describe
from thinner.backends.export.stateless import check_stateless
from thinner.core.batches import Batch, as_example, read_batches
from thinner.core.errors import DataError, ThinnerError, brief
from thinner.core.files import check_free, publish
from thinner.core.printable import Printable, PrintedTable
from thinner.core.state import clone, seeded, unwrap
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.nn.sparse import is_compiled

BATCHES, ROWS = 4, 8
"""The number of batches of the data that are checked, and of the samples in each."""
_SHOWN = 6


class Exported(Printable):
    """The report on an exported file: what it takes and gives, and how it was checked."""

    files: list[str] = Field(default_factory=list)
    bytes: int = 0
    inputs: dict[str, list[int | None]] = Field(default_factory=dict)
    """The shape of each input, in order. None is a free axis."""
    conditions: list[str] = Field(default_factory=list)
    """What the free axes must meet, as Python expressions. The file fails on other sizes."""
    outputs: list[str] = Field(default_factory=list)
    checked: list[str] = Field(default_factory=list)
    """The inputs on which the file was compared with the model. Empty for a back end's own file."""
    error: float = 0.0
    """The largest relative error of an output in those comparisons."""
    notes: list[str] = Field(default_factory=list)
    """Which axes had to be fixed and why, and whether the file refuses some of the data."""

    def sections(self) -> Iterator[RenderableType]:
        yield Text(f"Wrote {' and '.join(self.files)} ({decimal(self.bytes)}).", style="bold")
        if not self.inputs:  # weights alone, for a runtime that has the model's code
            return
        free = "free" if self.conditions else "any"
        shapes = (
            [name, " x ".join(str(free if size is None else size) for size in shape)]
            for name, shape in self.inputs.items()
        )
        yield PrintedTable(["input", "shape"], shapes)
        if self.conditions:
            yield Text(f"The file fails unless {_some(self.conditions)}.")
        yield from map(Text, self.notes)
        yield Text(f"Outputs: {', '.join(self.outputs)}.")
        if self.checked:
            yield Text(f"It matches the model to {self.error:.1g} on {_some(self.checked)}.")


def _some(items: list[str]) -> str:
    rest = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + rest


@verb
@torch.no_grad()
def export(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    data: Iterable[Any] | None = None,
    free_axes: StatedAxes = None,
    fixed_axes: StatedAxes = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write the model's eval mode as ".onnx", ".xml" or ".pt2", with axes free wherever its code allows.

    The file takes the example's tensors in order and returns the output's tensors in order, without
    caches. It is put in place only once it has matched the model, on the example, on the first batches
    of `data`, on fresh values and at other sizes. At sizes for which it does not hold, it fails.

    Args:
        model: Any module. It is left as it was.
        example: An input of the model.
        path: The file to write, whose ending chooses the format. OpenVINO's ".xml" comes with a ".bin".
        data: Batches on which to check the file too.
        free_axes: Axes that must take any length: a list for all inputs, or a list for each by name.
        fixed_axes: Axes that keep the example's length, in the same form.
        opset: The version of ONNX's operators.
        input_names: Names for the file's inputs, in place of those of `forward`'s parameters.
        output_names: Names for the file's outputs.
        overwrite: Whether to replace an existing file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(nn.Linear(4, 2), torch.ones(3, 4), f"{folder}/model.pt2").inputs
    {'input': [None, 4]}
    """
    path = Path(path)
    format_of(path)
    check_free(path, overwrite)
    if path.suffix.lower() != ".pt2" and is_compiled(unwrap(model)):
        raise ThinnerError(
            "ONNX has no sparse kernels. Use save or .pt2, or export a model that is not compiled."
        )
    twin = clone(model).eval()
    check_weights(twin)
    batch = as_example(twin, example)
    batches = () if data is None else islice(read_batches(twin, data), BATCHES)
    samples = [sample.rows(slice(ROWS)) for sample in batches]
    writer = Writer(twin, batch, samples, free_axes, fixed_axes, opset, input_names, output_names)
    return export_with(writer.write, path, overwrite)


def export_with(write: Callable[[Path], Exported], path: Path, overwrite: bool) -> Exported:
    """Put in place the file that a function writes, and complete its report."""
    files, written = publish(path, write, overwrite)
    written.files, written.bytes = list(map(str, files)), sum(file.stat().st_size for file in files)
    return written


@dataclass
class Writer:
    """Writes a model that is in eval mode, with ever fewer free axes until a file matches it.

    The file is compared on the example, the samples, fresh values and other sizes. Without `check` it is
    not run at all, and is fit only to be timed on the example. The other options are those of `export`.
    """

    model: nn.Module
    example: Batch
    samples: Sequence[Batch] = ()
    free_axes: StatedAxes = None
    fixed_axes: StatedAxes = None
    opset: int | None = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    check: bool = True

    def write(self, path: Path) -> Exported:
        """Write the file, and return a report that does not yet say where it is."""
        self.path, self.form, self.reference = path, format_of(path), Reference(self.model, self.example)
        self.fixed_by_code: Axes = frozenset()
        with seeded(0), torch.no_grad():
            self.inputs, self.outputs = _names(self.reference, self.input_names, self.output_names)
            named = dict(zip(self.inputs, self.example.tensors, strict=True))
            choices = AxisChoices.of(named, self.free_axes, self.fixed_axes, batched=not self.example.images)
            self.samples = [self.reference.conformed(sample) for sample in self.samples]
            if self.check:
                fresh = (self.reference.fresh(self.reference.shapes) for _ in range(2))
                check_stateless(self.model, *(found[0] if found else self.example for found in fresh))
            return self._first_that_holds(choices)

    def _first_that_holds(self, choices: AxisChoices) -> Exported:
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
            if failures:
                wanted, failure = next(iter(failures.items()))
                fixed = describe(wanted - axes, self.inputs)
                note = f"Fixed, since the export failed with them free: {fixed}. {_cause(failure)}."
                written.notes.insert(0, note)
            return written
        last = list(failures.values())[-1]
        raise self._refusal(last, choices.required) from last

    def _attempt(self, optional: Axes, required: Axes) -> Exported:
        shapes = self.reference.shapes
        program = capture(self.model, self.example, optional | required, limited=bool(optional))
        traced = Guards.read(program)
        self.fixed_by_code |= optional - traced.free
        self._require(traced, required)
        file = self.form(program, self.inputs, self.outputs, self.opset)
        guards = Guards.read(program)
        self._require(guards, required)
        errors: dict[str, float] = {}
        notes: list[str] = []
        if self.check:
            file.save(self.path, None)
            guards, notes = self._compare(Comparison(self.reference, file.open(self.path), errors), guards)
            self._require(guards, required)
        if fixed := traced.free - guards.free:
            notes.insert(0, f"Fixed, since no other length was seen to work: {describe(fixed, self.inputs)}.")
        guards = guards.simplified(guards.sizes_of(shapes))
        file.save(self.path, guards)
        if self.check:
            comparison = Comparison(self.reference, file.open(self.path), errors)
            comparison.check(self.example)
            for sizes in guards.just_outside(guards.sizes_of(shapes)):
                comparison.check_refused(guards.shapes_at(sizes))
        inputs = {
            name: [None if (index, axis) in guards.free else size for axis, size in enumerate(shape)]
            for index, (name, shape) in enumerate(zip(self.inputs, shapes, strict=True))
        }
        return Exported(
            inputs=inputs,
            conditions=guards.texts(self.inputs),
            outputs=self.outputs,
            checked=list(errors),
            error=max(errors.values(), default=0.0),
            notes=notes,
        )

    def _require(self, guards: Guards, required: Axes) -> None:
        """Raise unless the file would take the example, with the required axes free."""
        if fixed := required - guards.free:
            raise ThinnerError(f"The model takes only one length for {describe(fixed, self.inputs)}")
        if not guards.admit(self.reference.shapes):
            raise ThinnerError("What the model does on longer axes does not hold for the example's 1")

    def _compare(self, comparison: Comparison, guards: Guards) -> tuple[Guards, list[str]]:
        """Return the guards within which the draft matches the model, and a note on samples they refuse."""
        if not any([comparison.check(self.example), comparison.check_fresh(self.reference.shapes)]):
            raise MismatchError("The exported file differs from the model, whose outputs turn on rounding")
        trials = SizeTrials(guards, comparison)
        trials.settle_doubts()
        self._require(trials.guards, frozenset())
        trials.check_both_sides()
        guards, outside = trials.guards, []
        for sample in self.samples:
            options = (sample, sample.rows(slice(self.example.size)))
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
