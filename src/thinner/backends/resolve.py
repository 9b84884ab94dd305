"""Reading `runtime=`, `precision=` and `threads=`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch
from torch import nn

from thinner.backends.base import Runtime
from thinner.backends.onnxruntime.backend import OnnxRuntime
from thinner.backends.pytorch import Compiled, Eager, Own
from thinner.backends.table import LatencyTable
from thinner.backends.workload import WorkloadSpec, read_workload
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, check_count, require, suggest
from thinner.core.timing import cores_are_free
from thinner.kernels.backend import Sparse

RuntimeSpec: TypeAlias = str | os.PathLike[str] | Callable[[nn.Module, Batch], float] | None
"""A name, an ONNX Runtime provider, the file of a latency table, or `timer(model, example) -> seconds`."""

RUNTIMES: dict[str, type[Runtime]] = {
    "eager": Eager,
    "compile": Compiled,
    "onnxruntime": OnnxRuntime,
    "sparse": Sparse,
}
_PROVIDER = "ExecutionProvider"


def read_runtime(
    spec: RuntimeSpec, precision: str | None = None, threads: int | None = None, workload: WorkloadSpec = None
) -> tuple[Runtime, LatencyTable | None]:
    """The runtime, and the table if `spec` is the file of one. Its settings then hold.

    Several threads cannot be timed while other work holds their cores, so the default is then one.
    """
    if precision not in (None, "int8"):
        raise ThinnerError(f"precision is 'int8', or None to keep the model's own; got {precision!r}.")
    if threads is not None:
        check_count("threads", threads, 1)
    crowded = threads is None and not callable(spec) and not cores_are_free(torch.get_num_threads())
    count = 1 if crowded else threads or torch.get_num_threads()
    if workload is not None:
        if precision or spec not in (None, "eager"):
            raise ThinnerError("A workload is timed in eager PyTorch. Leave out runtime and precision.")
        return Eager("eager", count, workload=read_workload(workload), crowded=crowded), None
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.lower().endswith(".json")):
        table = LatencyTable.read(Path(spec))
        if (precision and not table.int8) or threads not in (None, table.threads):
            raise ThinnerError(f"{spec} states its own precision and threads. Leave those options out.")
        here = "onnxruntime" if table.runtime.endswith(_PROVIDER) else table.runtime
        return _named(here, table.threads, table.int8), table
    int8 = precision == "int8"
    if callable(spec):
        runtime: Runtime = Own(getattr(spec, "__name__", "timer").strip("<>"), count, int8, timer=spec)
    else:
        runtime = _named(spec if spec is not None else "onnxruntime" if int8 else "eager", count, int8)
        runtime.crowded = crowded
    if int8 and not isinstance(runtime, OnnxRuntime):
        raise ThinnerError(f"precision='int8' needs runtime='onnxruntime', not {runtime.name!r}.")
    return runtime, None


def _named(name: str, threads: int, int8: bool) -> Runtime:
    if isinstance(name, str) and name.endswith(_PROVIDER):
        available = require("onnxruntime", "export").get_available_providers()
        if name not in available:
            raise ThinnerError(f"This ONNX Runtime has no {name}. It has {', '.join(available)}.")
        return OnnxRuntime(name, threads, int8, provider=name)
    if not isinstance(name, str) or name not in RUNTIMES:
        raise ThinnerError(
            f"There is no runtime {name!r}.{suggest(str(name), RUNTIMES)} It can also be an ONNX Runtime "
            "provider, a table's .json file, or a function (model, example) -> seconds."
        )
    if name == "onnxruntime":
        require("onnxruntime", "export")
    if name == "sparse":
        require("numba", "sparse")
    return RUNTIMES[name](name, threads, int8)
