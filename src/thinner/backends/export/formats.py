"""The export formats, ONNX and .pt2: how to write each, and how to run what was written."""

import ast
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from thinner.backends.export.axes import describe
from thinner.backends.export.capture import Captured
from thinner.backends.export.guards import Guards
from thinner.backends.export.recurrent import restore_aten
from thinner.core.errors import require
from thinner.core.nests import walk
from thinner.core.torch_private import set_export_guards
from thinner.graph.edits.folding import NEGLIGIBLE

Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
Saver: TypeAlias = Callable[[Path, Guards | None], None]
"""Writes the file. A draft without guards may come first, to find which of them are needed."""

CPU = "CPUExecutionProvider"
_CONDITIONS = "thinner.conditions"


class Format(NamedTuple):
    """A file format. `convert(captured, opset)` returns a function that writes the file."""

    modules: tuple[str, ...]
    """The libraries that it needs, from the `export` extra."""
    convert: Callable[[Captured, int | None], Saver]
    open: Callable[[Captured, Path], Runner]


def _convert_onnx(captured: Captured, opset: int | None) -> Saver:
    from thinner.backends.export.onnx_guards import add_guards
    from thinner.backends.export.onnx_ops import translations

    program = torch.onnx.export(
        captured.program,
        input_names=captured.inputs,
        output_names=captured.outputs,
        opset_version=opset,
        custom_translation_table=translations(),
        verbose=False,
    )
    assert program, "without a file name, the exporter returns its program"
    made = program.model.opset_imports[""]
    if opset and made != opset:
        raise ValueError(f"its ops cannot be expressed in opset {opset}, but can in {made}")
    for node in program.model.graph.all_nodes():
        if module := _module_of(node):
            node.name = f"{module}/{node.name}"
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    for value in program.model.graph.initializers.values():
        _zero_negligible(value)

    def save(path: Path, guards: Guards | None) -> None:
        if guards:
            add_guards(program.model.graph, guards, captured.inputs)
            program.model.metadata_props[_CONDITIONS] = "\n".join(guards.texts(captured.inputs))
        program.save(path)  # torch puts weights of over 1536 MiB into a .data file

    return save


def _module_of(node: Any) -> str:
    """Return the innermost module that a node came from. Its scopes run from `FlatModel` down to the op."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return scopes[-2].removeprefix("model").removeprefix(".") if len(scopes) > 1 else ""


def _zero_negligible(value: Any) -> None:
    """Zero the negligible weights that folding a silenced channel's BatchNorm leaves."""
    import onnx_ir

    if value.dtype == onnx_ir.DataType.FLOAT and len(value.shape):
        array = value.const_value.numpy()
        tiny = (abs(array) < NEGLIGIBLE) & (array != 0)
        if tiny.any():
            value.const_value = onnx_ir.tensor(array * ~tiny, name=value.name)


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


def conditions_of(session: Any) -> list[str]:
    """Return the conditions that a session's file tests on its inputs' sizes."""
    return session.get_modelmeta().custom_metadata_map.get(_CONDITIONS, "").splitlines()


def _open_onnx(captured: Captured, path: Path) -> Runner:
    session = open_session(path)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(captured.inputs, tensors, strict=True)}
        return [torch.from_numpy(array) for array in session.run(captured.outputs, feed)]

    return run


def _convert_pt2(captured: Captured, opset: int | None) -> Saver:
    program = captured.program
    restore_aten(program)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    # The caller's data does not belong in the file, but without example inputs torch tests no guard.
    program.example_inputs = tuple(t.new_zeros(()).expand(t.shape) for t in program.example_inputs[0]), {}

    def save(path: Path, guards: Guards | None) -> None:
        names = [f"L['tensors'][{index}]" for index in range(len(captured.inputs))]
        fixed = [(axis, n) for axis, n in guards.lengths.items() if n.is_number] if guards else []
        conditions = [f"{describe([axis], names)} == {n}" for axis, n in fixed]
        set_export_guards(program, conditions + guards.texts(names) if guards else [])
        with _Output(io.FileIO(path, "w")) as stream:
            torch.export.save(program, stream)
        if stream.error:
            raise stream.error

    return save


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


def _open_pt2(captured: Captured, path: Path) -> Runner:
    module = torch.export.load(path).module()
    return lambda tensors: [tensor for _, tensor in walk(module(*tensors))]


FORMATS = {
    ".onnx": Format(("onnxscript", "onnxruntime"), _convert_onnx, _open_onnx),
    ".pt2": Format((), _convert_pt2, _open_pt2),
}
