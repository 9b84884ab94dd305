"""The ONNX Runtime back end, on the CPU or with another execution provider."""

import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinner.backends.backend import BACKENDS, Artifact, Backend, BuildOptions
from thinner.backends.export.formats import CONDITIONS, CPU, input_shapes, open_session
from thinner.backends.export.verb import Exported, Writer
from thinner.backends.onnxruntime.module import OnnxModule
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief, require
from thinner.core.timing import Stopwatch
from thinner.graph.costs import Kernel
from thinner.graph.saving.manifest import damaged
from thinner.quantization import Precision
from thinner.quantization.int8 import INT8

PROVIDER_SUFFIX = "ExecutionProvider"


class OnnxRuntime(Backend):
    """Runs the very file that `export` writes. A `name` that is a provider's selects that provider."""

    name = "onnxruntime"
    suffix = ".onnx"
    precisions = (INT8,)
    ships_float = False

    def __init__(self, name: str = name) -> None:
        self.name, self.provider = name, name if name.endswith(PROVIDER_SUFFIX) else CPU
        available = require("onnxruntime", "export").get_available_providers()
        if self.provider not in available:
            raise ThinnerError(f"This ONNX Runtime has no {name}. It has {', '.join(available)}.")

    @property
    def version(self) -> str:
        return f"onnxruntime {require('onnxruntime', 'export').__version__} {self.provider}"

    def device(self, model: nn.Module) -> str:
        return self.provider.removesuffix(PROVIDER_SUFFIX).lower()

    def check(self, model: nn.Module, options: BuildOptions) -> None:
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        if options.precision and dtypes != {torch.float32}:
            raise ThinnerError(
                f"precision='{options.precision}' starts from float32. Pass model.float(), and data to match."
            )

    def build(self, model: nn.Module, example: Batch, options: BuildOptions) -> Artifact:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.onnx")  # the weights of a large model go into a second file
            self._write(model, example, path, check=not options.mock)
            return Artifact(self, model, example, opened=self.open(path, model, example))

    def quantize(self, model: nn.Module, example: Batch, options: BuildOptions) -> Artifact:
        from thinner.backends.onnxruntime.int8_file import Int8Builder

        return Int8Builder(self, self._write, model, example, options).build()

    def open(self, content: bytes | Path, model: nn.Module, example: Batch) -> OnnxModule:
        try:
            session = open_session(content, self.provider, self.threads)
        except Exception as error:
            raise ThinnerError(
                f"{self.name} cannot run the model ({brief(error)}). Try it in float32, or another runtime."
            ) from error
        if self.provider not in session.get_providers():
            raise ThinnerError(f"{self.provider} is installed but does not start. Check its libraries.")
        return OnnxModule(session, model, example)

    def check_file(self, content: bytes, path: Path) -> None:
        """Refuse an ONNX file that names other files to take its weights from."""
        onnx, protobuf = require("onnx", "export"), require("google.protobuf.message", "export")
        try:
            parts = [onnx.ModelProto.FromString(content)]
        except protobuf.DecodeError as error:
            raise damaged(path, brief(error)) from error
        for part in parts:
            if isinstance(part, onnx.TensorProto):
                if part.external_data:
                    raise damaged(path, "it refers to another file")
                continue
            for field, value in part.ListFields():
                if field.message_type:
                    parts += [value] if isinstance(value, protobuf.Message) else value

    def describe_file(self, content: bytes) -> Exported:
        session = open_session(content)
        outputs = [output.name for output in session.get_outputs()]
        conditions = session.get_modelmeta().custom_metadata_map.get(CONDITIONS, "").splitlines()
        return Exported(inputs=input_shapes(session), conditions=conditions, outputs=outputs)

    def stopwatch(self, model: Any, example: Batch) -> Stopwatch:
        return model.stopwatch(example)

    def time_kernel(
        self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module, precision: Precision | None
    ) -> list[float]:
        from thinner.backends.onnxruntime.kernels import time_kernel

        return time_kernel(kernel, sizes, self.provider, self.threads, quantized=precision is not None)

    @cached_property
    def _fixed_axes(self) -> dict[str, Any]:
        """For each shape of example, the axes that the first checked file fixed. Each verb starts anew."""
        return {}

    def _write(
        self, model: nn.Module, example: Batch, path: Path, *, check: bool, samples: Sequence[Batch] = ()
    ) -> Exported:
        """Export a model, with the same axes fixed as before, since finding them takes many traces."""
        known = self._fixed_axes.get(example.shapes)
        written = Writer(model, example, samples, fixed_axes=known, check=check).write(path)
        if check and known is None:
            self._fixed_axes[example.shapes] = {
                name: [axis for axis, size in enumerate(shape) if size is not None]
                for name, shape in written.inputs.items()
            }
        return written


BACKENDS.add(OnnxRuntime.name, OnnxRuntime)
