"""The part of a back end that is the same for every runtime of ONNX files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from thinner.backends.backend import Artifact, Backend, BuildOptions
from thinner.backends.export.formats import CONDITIONS, FLOAT_TYPE, input_shapes
from thinner.backends.export.verb import Exported
from thinner.backends.onnx.exports import Exports
from thinner.backends.onnx.module import OnnxModule, Session
from thinner.core.batches import Batch
from thinner.core.digests import digest_model
from thinner.core.errors import ThinnerError, brief, require
from thinner.core.timing import Stopwatch
from thinner.graph.costs import Kernel
from thinner.graph.layers import Window
from thinner.graph.saving.manifest import damaged
from thinner.quantization import Precision
from thinner.quantization.dialect import Dialect
from thinner.quantization.study import Study

if TYPE_CHECKING:
    from thinner.backends.onnx.builder import FileBuilder

_ROUNDS = 6
_LARGEST_FILE = 2**31 - 2**24
"""The bytes that fit in one ONNX file, with room for its graph."""


class OnnxBackend(Backend):
    """Exports a model, and quantizes it with thinner's own quantizer. A subclass loads the file."""

    suffix = ".onnx"
    ships_float = False
    trains_quantized = True
    takes_any_size = True
    dialect: Dialect

    def load(self, source: bytes | Path, float_type: str = "float32") -> Session:
        """Load a file, whose float ops are to run in that type."""
        raise NotImplementedError

    def check(self, model: nn.Module, options: BuildOptions) -> None:
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        if options.precision and {weight.dtype for weight in weights} != {torch.float32}:
            raise ThinnerError(
                f"precision='{options.precision}' starts from float32. Pass model.float(), and data to match."
            )
        if options.precision and sum(weight.nbytes for weight in weights) > _LARGEST_FILE:
            raise ThinnerError(f"precision='{options.precision}' takes models of up to 2 GB. Leave it out.")

    def build(self, model: nn.Module, example: Batch, options: BuildOptions) -> Artifact:
        with self.exports.file_of(model, example, check=not options.mock) as path:
            if options.will_quantize:
                self._keep(path, model, example, options)
            return Artifact(self, model, example, opened=self.open(path, model, example))

    def quantize(self, model: nn.Module, example: Batch, options: BuildOptions) -> Artifact:
        return self._builder(model, example, options).build(model, options)

    def study(self, model: nn.Module, example: Batch, options: BuildOptions) -> Study:
        if not options.precision or options.precision.is_float:
            return Study()
        return self._builder(model, example, options).quantizer(options)

    def open(self, content: bytes | Path, model: nn.Module, example: Batch) -> OnnxModule:
        stated = _metadata(content) if isinstance(content, bytes) else {}
        return OnnxModule(self.load(content, stated.get(FLOAT_TYPE, "float32")), model, example)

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
        file = require("onnx", "export").ModelProto.FromString(content)
        conditions = _metadata(content).get(CONDITIONS, "").splitlines()
        outputs = [output.name for output in file.graph.output]
        return Exported(inputs=input_shapes(file), conditions=conditions, outputs=outputs)

    def stopwatch(self, model: Any, example: Batch) -> Stopwatch:
        return model.stopwatch(example)

    def time_kernel(
        self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module, precision: Precision | None
    ) -> list[float]:
        """Count the layers' own kernels. The conversions around a lone layer are not there in a model."""
        from thinner.backends.onnx.kernels import lone_layers

        weight = 1 if precision and not precision.is_float else None
        content, feed = lone_layers(kernel, sizes, self.dialect, weight)
        seconds = [0.5e-6] * len(sizes)  # profilers count whole microseconds
        for run in self.load(content, precision.float_type if precision else "float32").profile(
            feed, _ROUNDS
        ):
            numbers = [number for name in run.nodes if (number := name.partition("/")[0]).isdigit()]
            if numbers and run.op.endswith(self.dialect.products):
                seconds[int(numbers[0])] += run.seconds
        return seconds

    def saturates(self) -> bool:
        from thinner.backends.onnx.kernels import lone_layers

        content, feed = lone_layers(Kernel(Window(), (16,)), [(64, 64)], self.dialect, 127)
        exact = 64 * 255 * 127 / 2**14
        return bool(abs(self.load(content).run(feed)[0] / exact - 1).max() > 0.01)

    @cached_property
    def exports(self) -> Exports:
        """Each verb starts anew."""
        return Exports()

    @cached_property
    def _builders(self) -> dict[str, "FileBuilder"]:
        """The builder of the last model that was checked, by the model's digest."""
        return {}

    def _builder(self, model: nn.Module, example: Batch, options: BuildOptions) -> "FileBuilder":
        """Export a model, unless it is the last one that was."""
        if known := self._builders.get(digest_model(model)):
            return known
        with self.exports.file_of(model, example, check=not options.mock) as path:
            return self._keep(path, model, example, options)

    def _keep(self, path: Path, model: nn.Module, example: Batch, options: BuildOptions) -> "FileBuilder":
        from thinner.backends.onnx.builder import FileBuilder

        builder = FileBuilder(self, self.dialect, require("onnx", "export").load(path), model, example)
        if not options.mock:
            self._builders.clear()
            self._builders[digest_model(model)] = builder
        return builder

    def __getstate__(self) -> dict[str, Any]:
        """Leave the calibrated graph out of a copy."""
        return {name: value for name, value in vars(self).items() if name != "_builders"}


def _metadata(content: bytes) -> dict[str, str]:
    file = require("onnx", "export").ModelProto.FromString(content)
    return {entry.key: entry.value for entry in file.metadata_props}
