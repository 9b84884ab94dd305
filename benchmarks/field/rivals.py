"""The rivals' files, each made on first use and then kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import serving
from benchmarks.field.models import is_transformer
from benchmarks.tasks import Inputs, Task, Text

FLOATS = ["default"] if serving.SATURATES else ["default", "f32"]
"""A processor without int8 dot products has no 16-bit floats either, so its default is float32."""
RIVALS = {
    "original": ("onnxruntime", ["f32"]),
    "onnxruntime-static": ("onnxruntime", ["f32"]),
    "onnxruntime-dynamic": ("onnxruntime", ["f32"]),
    "openvino-f32": ("openvino", ["f32"]),
    "openvino": ("openvino", ["default"]),
    "openvino-int8": ("openvino", FLOATS),
    "nncf": ("openvino", FLOATS),
}
"""Each tool's runtime, and the precisions in which it tries the layers that stay in float."""


@dataclass
class Rivals:
    """The files of one model."""

    task: Task
    folder: Path
    nncf_samples: int

    @cached_property
    def example(self) -> Inputs:
        return serving.example_of(self.task.calibration)

    def file(self, tool: str) -> Path | None:
        """The file that a tool runs, if it takes this kind of model."""
        task, is_text = self.task, isinstance(self.task, Text)
        original = self._kept("original.onnx", partial(serving.export, task.model, self.example))
        if tool == "openvino-int8":
            return self.file("onnxruntime-dynamic" if is_text else "onnxruntime-static")
        if tool == "onnxruntime-static":
            make = partial(serving.static_int8, original, task.calibration, reduce_range=serving.SATURATES)
            return None if is_text else self._kept("static.onnx", make)
        if tool == "onnxruntime-dynamic":
            ops = ["MatMul", "Gather"] if is_text else ["MatMul"]
            make = partial(serving.dynamic_int8, original, ops=ops, reduce_range=serving.SATURATES)
            return self._kept("dynamic.onnx", make) if is_transformer(task) else None
        if tool == "nncf":
            options = {"transformer": is_transformer(task), "samples": self.nncf_samples}
            return self._kept("nncf.xml", partial(serving.nncf_int8, original, task.calibration, **options))
        return original

    def _kept(self, name: str, make: Callable[[Path], Path]) -> Path:
        """Made aside and then moved, the named file last, so that an interruption leaves no half of one."""
        if not (file := self.folder / name).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=self.folder) as scratch:
                make(Path(scratch, name))
                for part in sorted(Path(scratch).iterdir(), key=lambda part: part.name == name):
                    part.replace(self.folder / part.name)
        return file
