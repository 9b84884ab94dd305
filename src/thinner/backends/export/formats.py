"""The export formats, ONNX and .pt2: how to write each, and how to run what was written."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram

from thinner.backends.export.guards import Guards, describe
from thinner.backends.export.recurrent import restore_aten
from thinner.core.errors import ThinnerError, require
from thinner.core.nests import tensors_in
from thinner.core.torch_private import set_export_guards

Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]

CPU = "CPUExecutionProvider"
CONDITIONS = "thinner.conditions"
"""The key under which an ONNX file lists the conditions that it tests on its inputs' sizes."""


class OnnxFormat:
    """A program that is converted to ONNX."""

    modules = ("onnxscript", "onnxruntime")
    """The libraries that it needs, from the `export` extra."""

    def __init__(
        self, program: ExportedProgram, inputs: list[str], outputs: list[str], opset: int | None
    ) -> None:
        from thinner.backends.export.onnx_graph import convert

        self.program, self.inputs, self.outputs = convert(program, inputs, outputs, opset), inputs, outputs

    def save(self, path: Path, guards: Guards | None) -> None:
        """Write the file. A draft without guards may come first, to find which of them are needed."""
        from thinner.backends.export.onnx_graph import add_guards

        if guards:
            add_guards(self.program.model.graph, guards, self.inputs)
            self.program.model.metadata_props[CONDITIONS] = "\n".join(guards.texts(self.inputs))
        self.program.save(path)  # torch puts weights of over 1536 MiB into a .data file

    def open(self, path: Path) -> Runner:
        session = open_session(path)

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            feed = {name: tensor.cpu().numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}
            return [torch.from_numpy(array) for array in session.run(self.outputs, feed)]

        return run


class Pt2Format:
    """A program that is ready for torch's own archive."""

    modules = ()

    def __init__(
        self, program: ExportedProgram, inputs: list[str], outputs: list[str], opset: int | None
    ) -> None:
        self.program, self.names = program, [f"L['tensors'][{index}]" for index in range(len(inputs))]
        restore_aten(program)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        # The caller's data does not belong in the file, but without example inputs torch tests no guard.
        program.example_inputs = tuple(t.new_zeros(()).expand(t.shape) for t in program.example_inputs[0]), {}

    def save(self, path: Path, guards: Guards | None) -> None:
        fixed = [(axis, n) for axis, n in guards.lengths.items() if n.is_number] if guards else []
        conditions = [f"{describe([axis], self.names)} == {n}" for axis, n in fixed]
        set_export_guards(self.program, conditions + guards.texts(self.names) if guards else [])
        with _Output(io.FileIO(path, "w")) as stream:
            torch.export.save(self.program, stream)
        if stream.error:
            raise stream.error

    def open(self, path: Path) -> Runner:
        module = torch.export.load(path).module()
        return lambda tensors: tensors_in(module(*tensors))


class _Output(io.BufferedWriter):
    """Keeps the error of a failed write for later, since torch's archive aborts the process on one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            self.error = error
            return offset


FORMATS: dict[str, type[OnnxFormat | Pt2Format]] = {".onnx": OnnxFormat, ".pt2": Pt2Format}


def format_of(path: Path) -> type[OnnxFormat | Pt2Format]:
    """Return the format that a file's ending names, after checking that its libraries are installed."""
    form = FORMATS.get(path.suffix.lower())
    if not form:
        raise ThinnerError(f"The ending of {path.name!r} names no format. Use {' or '.join(FORMATS)}.")
    for module in form.modules:
        require(module, "export")
    return form


def open_session(
    source: Path | bytes, provider: str = CPU, threads: int | None = None, profile: Path | None = None
) -> Any:
    """Open a quiet ONNX Runtime session, whose threads rest between calls so as not to slow another's."""
    runtime = require("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads or torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return runtime.InferenceSession(source, options, providers=list(dict.fromkeys([provider, CPU])))


def input_shapes(session: Any) -> dict[str, list[int | None]]:
    """Return the shape of each input of a session. None is an axis of any length."""
    return {
        x.name: [size if isinstance(size, int) else None for size in x.shape] for x in session.get_inputs()
    }
