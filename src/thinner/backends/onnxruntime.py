"""The ONNX Runtime back end, on the CPU or with another execution provider."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.backends.backend import BACKENDS
from thinner.backends.export.formats import CPU, open_session
from thinner.backends.onnx.backend import OnnxBackend
from thinner.backends.onnx.module import Arrays, KernelRun
from thinner.core.errors import ThinnerError, brief, require
from thinner.core.timing import quickest
from thinner.graph.costs import Kernel
from thinner.quantization import Precision
from thinner.quantization.dialect import Dialect
from thinner.quantization.int8 import INT8

PROVIDER_SUFFIX = "ExecutionProvider"

_ELEMENTWISE = "Add Mul Sigmoid LeakyRelu Swish HardSwish HardSigmoid"
_SHAPING = (
    "MaxPool AveragePool GlobalAveragePool Concat Resize Reshape Transpose Squeeze Slice Split Identity"
)
_MLAS = Dialect(
    layers=("Conv", "Linear", "MatMul"),
    products=("Conv", "Gemm", "MatMul", "MatMulIntegerToFloat"),
    between=f"{_ELEMENTWISE} {_SHAPING}".split(),
    fused=("Relu", "Clip"),
    rounds_outputs=True,
    lanes=4,
)
"""The kernels of the CPU's provider."""
_TENSORRT = replace(_MLAS, between=("Add", "MaxPool"), rounds_outputs=False, symmetric=("all",), lanes=1)


class OnnxRuntime(OnnxBackend):
    """Runs files as `export` writes them. A `name` that is a provider's selects that provider."""

    name = "onnxruntime"
    precisions = (INT8,)

    def __init__(self, name: str = name) -> None:
        self.name, self.provider = name, name if name.endswith(PROVIDER_SUFFIX) else CPU
        self.dialect = _TENSORRT if "tensorrt" in self.provider.lower() else _MLAS
        available = require("onnxruntime", "export").get_available_providers()
        if self.provider not in available:
            raise ThinnerError(f"This ONNX Runtime has no {name}. It has {', '.join(available)}.")

    @property
    def version(self) -> str:
        return f"onnxruntime {require('onnxruntime', 'export').__version__} {self.provider}"

    def device(self, model: nn.Module) -> str:
        return self.provider.removesuffix(PROVIDER_SUFFIX).lower()

    def load(self, source: bytes | Path, float_type: str = "float32") -> "_Session":
        try:
            session = _Session(partial(open_session, source, self.provider, self.threads))
        except Exception as error:
            raise ThinnerError(
                f"{self.name} cannot run the model ({brief(error)}). Try it in float32, or another runtime."
            ) from error
        if self.provider not in session.loaded.get_providers():
            raise ThinnerError(f"{self.provider} is installed but does not start. Check its libraries.")
        return session

    def time_kernel(
        self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module, precision: Precision | None
    ) -> list[float]:
        """On a GPU a node only launches its kernel, so there a whole run of each layer counts."""
        from thinner.backends.onnx.kernels import lone_layers

        if self.provider == CPU:
            return super().time_kernel(kernel, sizes, like, precision)
        weight = 1 if precision else None
        files = (lone_layers(kernel, [size], self.dialect, weight) for size in sizes)
        return quickest([self.load(content).work(feed) for content, feed in files], torch.device("cpu"))


class _Session:
    def __init__(self, open_file: Callable[..., Any]) -> None:
        self.open_file, self.loaded = open_file, open_file()
        self.inputs = {
            x.name: [size if isinstance(size, int) else None for size in x.shape]
            for x in self.loaded.get_inputs()
        }

    def run(self, feed: Arrays) -> list[np.ndarray]:
        return self.loaded.run(None, feed)

    def work(self, feed: Arrays) -> Callable[[], Any]:
        return partial(self.loaded.run, None, feed)

    def profile(self, feed: Arrays, rounds: int) -> list[KernelRun]:
        with tempfile.TemporaryDirectory() as scratch:
            session = self.open_file(profile=Path(scratch, "profile"))
            for _ in range(rounds):
                session.run(None, feed)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        by_node = defaultdict(list)
        for event in events:
            if event["name"].endswith("_kernel_time"):
                by_node[event["name"].removesuffix("_kernel_time")].append(event)
        return [
            KernelRun([name], runs[0]["args"]["op_name"], _dtype(runs[0]), min(r["dur"] for r in runs) / 1e6)
            for name, runs in by_node.items()
        ]


def _dtype(event: dict[str, Any]) -> str:
    inputs = {name for operand in event["args"]["input_type_shape"] for name in operand}
    if inputs & {"int8", "uint8"} or event["args"]["op_name"] == "MatMulNBits":
        return "int8"
    return "float32" if "float" in inputs else "other"


BACKENDS.add(OnnxRuntime.name, OnnxRuntime)
