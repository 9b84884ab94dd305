"""The OpenVINO back end, on the CPU."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.backends.backend import BACKENDS
from thinner.backends.export.formats import (
    compile_in_openvino,
    import_openvino,
    openvino_core,
    read_in_openvino,
    save_as_xml,
)
from thinner.backends.export.verb import Exported, export_with
from thinner.backends.onnx.backend import OnnxBackend
from thinner.backends.onnx.module import Arrays, KernelRun
from thinner.quantization import Precision
from thinner.quantization.bfloat16 import BFLOAT16
from thinner.quantization.dialect import Dialect
from thinner.quantization.int8 import INT8

_DTYPES = {"u8": "int8", "i8": "int8", "bf16": "bfloat16", "f32": "float32"}


class OpenVino(OnnxBackend):
    """Runs ONNX files in OpenVINO, reshaped to the example when they are timed, and converts them to .xml."""

    name = "openvino"
    precisions: Sequence[Precision] = (INT8, BFLOAT16)
    default_precision: Precision | None = BFLOAT16
    other_suffixes = (".xml",)
    dialect = Dialect(
        layers=("Conv", "ConvTranspose", "Linear", "MatMul"),
        products=("Convolution", "FullyConnected", "MatMul"),
        between=("MaxPool", "Concat", "Add", "Resize"),
        fused=("Relu", "Clip", "LeakyRelu", "PRelu", "Swish", "HardSwish", "Gelu", "Mul"),
        free_multiplies=True,
        symmetric=("attention",),
        slow_resize=True,
    )

    def __init__(self) -> None:
        if "BF16" not in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            self.precisions, self.default_precision = (INT8,), None

    @property
    def version(self) -> str:
        return f"openvino {import_openvino().__version__.partition('-')[0]}"

    def device(self, model: nn.Module) -> str:
        return "cpu"

    def load(self, source: bytes | Path, float_type: str = "float32") -> "_Session":
        return _Session(read_in_openvino(source), float_type, self.threads)

    def advice(self, float_type: str) -> list[str]:
        hint = "bf16" if float_type == "bfloat16" else "f32"
        return [
            f"To serve it as it was measured, reshape the model to the example, and compile it with "
            f"INFERENCE_PRECISION_HINT={hint}. The original ran in f32."
        ]

    def export_file(self, content: bytes, path: Path, *, overwrite: bool = False, **options: Any) -> Exported:
        options.pop("data", None)
        if path.suffix.lower() != ".xml" or any(options.values()):
            return super().export_file(content, path, overwrite=overwrite, **options)

        def write(draft: Path) -> Exported:
            save_as_xml(content, draft)
            return self.describe_file(content)

        return export_with(write, path, overwrite)


class _Session:
    def __init__(self, model: Any, float_type: str, threads: int) -> None:
        self.model, self.float_type, self.threads = model, float_type, threads
        self.inputs = {
            x.node.friendly_name: [size.get_length() if size.is_static else None for size in x.partial_shape]
            for x in model.inputs
        }

    def run(self, feed: Arrays) -> list[np.ndarray]:
        return list(self._any_shape.infer(self._ordered(feed)).to_tuple())

    def work(self, feed: Arrays) -> Callable[[], Any]:
        request = self._reshaped(feed).create_infer_request()
        return partial(request.infer, self._ordered(feed), share_inputs=True, share_outputs=True)

    def profile(self, feed: Arrays, rounds: int) -> list[KernelRun]:
        compiled = self._reshaped(feed, PERF_COUNT=True)
        request, least = compiled.create_infer_request(), dict[str, float]()
        totals: dict[str, float] = {}
        for count in range(1, rounds + 1):
            request.infer(self._ordered(feed))
            for node in request.profiling_info:  # its time is the mean so far
                total = count * node.real_time.total_seconds()
                least[node.node_name] = min(
                    least.get(node.node_name, np.inf), total - totals.get(node.node_name, 0)
                )
                totals[node.node_name] = total
        runs = []
        for op in compiled.get_runtime_model().get_ordered_ops():
            facts = {name: value.astype(str) for name, value in op.rt_info.items()}
            if (
                facts["layerType"] not in ("Const", "Input", "Output")
                and facts["execTimeMcs"] != "not_executed"
            ):
                names, seconds = facts["originalLayersNames"].split(","), least.get(op.friendly_name, 0.0)
                # A kernel states its input's type, which is float if it also rounds that input.
                has_int8_product = any(f"{name}/DequantizationMultiply" in names for name in names)
                dtype = "int8" if has_int8_product else _DTYPES.get(facts["runtimePrecision"], "other")
                runs.append(KernelRun(names, facts["layerType"], dtype, max(seconds, 0.0)))
        return runs

    @cached_property
    def _any_shape(self) -> Any:
        return compile_in_openvino(
            self.model, self.float_type, torch.get_num_threads()
        ).create_infer_request()

    def _reshaped(self, feed: Arrays, **settings: Any) -> Any:
        model = self.model.clone()
        model.reshape({index: list(array.shape) for index, array in enumerate(self._ordered(feed))})
        return compile_in_openvino(model, self.float_type, self.threads, **settings)

    def _ordered(self, feed: Arrays) -> list[np.ndarray]:
        return [feed[name] for name in self.inputs]


BACKENDS.add(OpenVino.name, OpenVino)
