"""The export formats, ONNX, OpenVINO's .xml and .pt2: how to write each, and how to run what was written."""

import io
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram

from thinner.backends.export.guards import Guards, describe
from thinner.backends.export.recurrent import restore_aten
from thinner.core.errors import ThinnerError, brief, require
from thinner.core.nests import tensors_in
from thinner.core.torch_private import set_export_guards

Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]

CPU = "CPUExecutionProvider"
CONDITIONS = "thinner.conditions"
"""The key under which an ONNX file lists the conditions that it tests on its inputs' sizes."""
FLOAT_TYPE = "thinner.float_type"
"""The key under which it says what its float ops were timed and scored in."""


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


class XmlFormat(OnnxFormat):
    """An ONNX file that is converted to OpenVINO's own format, with its weights in a .bin file."""

    def save(self, path: Path, guards: Guards | None) -> None:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            super().save(Path(scratch, "model.onnx"), guards)
            save_as_xml(Path(scratch, "model.onnx"), path)

    def open(self, path: Path) -> Runner:
        compiled = compile_in_openvino(read_in_openvino(path), "float32", torch.get_num_threads())

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            arrays = compiled([tensor.cpu().numpy() for tensor in tensors], share_inputs=False).to_tuple()
            return list(map(torch.from_numpy, arrays))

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


FORMATS: dict[str, type[OnnxFormat | Pt2Format]] = {".onnx": OnnxFormat, ".xml": XmlFormat, ".pt2": Pt2Format}


def format_of(path: Path) -> type[OnnxFormat | Pt2Format]:
    """Return the format that a file's ending names, after checking that its libraries are installed."""
    form = FORMATS.get(path.suffix.lower())
    if not form:
        raise ThinnerError(f"The ending of {path.name!r} names no format. Use {' or '.join(FORMATS)}.")
    for module in form.modules:
        require(module, "export")
    if form is XmlFormat:
        import_openvino()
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


def input_shapes(file: Any) -> dict[str, list[int | None]]:
    """Return the shape of each input of an ONNX file. None is an axis of any length."""
    return {
        x.name: [
            size.dim_value if size.HasField("dim_value") else None for size in x.type.tensor_type.shape.dim
        ]
        for x in file.graph.input
    }


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry off, as it would otherwise report the very import."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return require("openvino", "openvino")


@cache
def openvino_core() -> Any:
    """Return the one Core of this process.

    Each Core gives the thread a stack for signals, and puts the previous one back when it is freed. If two
    are freed in the wrong order, that stack is gone, and the next Ctrl-C is a segmentation fault.
    """
    core = import_openvino().Core()
    core.set_property({"ENABLE_MMAP": False})  # a file may be a draft, which is soon replaced
    return core


def read_in_openvino(source: Path | bytes) -> Any:
    """Read a file into OpenVINO's own form of a graph."""
    core = openvino_core()
    try:
        return core.read_model(source)
    except Exception as error:
        raise _unsupported(error) from error


def compile_in_openvino(model: Any, float_type: str, threads: int, **settings: Any) -> Any:
    """Compile for one call at a time on the CPU. OpenVINO would choose bfloat16 by itself where it can."""
    settings |= {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if float_type == "bfloat16" else "f32",
        "ENABLE_CPU_PINNING": False,
    }
    try:
        return openvino_core().compile_model(model, "CPU", settings)
    except Exception as error:
        raise _unsupported(error) from error


def save_as_xml(source: Path | bytes, path: Path) -> None:
    """Convert an ONNX file, and keep its weights as they are. By default they would become float16."""
    import_openvino().save_model(read_in_openvino(source), path.with_suffix(".xml"), compress_to_fp16=False)
    path.with_suffix(".xml").replace(path)


def _unsupported(error: Exception) -> ThinnerError:
    """OpenVINO's messages begin with the places in its source that they have passed through."""
    lines = [line.strip(" -") for line in str(error).splitlines() if "src/" not in line and line.strip()]
    return ThinnerError(
        f"OpenVINO cannot run the model ({brief(Exception(' '.join(lines)))}). Try onnxruntime."
    )
