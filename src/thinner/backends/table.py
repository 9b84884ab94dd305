"""Latency tables: the measured times of single layers, cached on this machine or brought from another."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator
from torch import nn

from thinner.backends.backend import Backend
from thinner.core.digests import digest_bytes
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import ThinnerError, brief, first_problem
from thinner.core.files import cache_folder, write_file
from thinner.core.weights import device_of, dtype_of
from thinner.graph.costs import Kernel
from thinner.quantization import Precision

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class LatencyTable(BaseModel):
    """The times of layers on one machine, in one back end. `profile` adds those of one whole model."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[2] = 2
    machine: str
    runtime: str
    version: str
    threads: PositiveInt
    kernels: dict[str, Seconds] = {}
    """Keyed by precision (none for float), kernel and widths, such as "int8 dense 16 64>32"."""
    original: Seconds | None = None
    """The time of the model as it came."""
    anchors: list[tuple[Seconds, Seconds]] = []
    """For some smaller forms of the model, the share of time that the kernels predict, and the real time."""
    precision: str | None = None
    """What those smaller forms were quantized to."""
    float_type: str = "float32"
    floats: list[str] = []
    """The layers that they ran in that type of float, since that was faster."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        """Format 1 had one flag, `int8`, for all of its kernels."""
        if not (isinstance(fields, dict) and fields.get("format") == 1):
            return fields
        fields = fields | {"format": 2}
        kernels = fields.get("kernels", {})
        if fields.pop("int8", False) and isinstance(kernels, dict):
            fields |= {"precision": "int8", "kernels": {f"int8 {key}": time for key, time in kernels.items()}}
        return fields

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file that `profile` wrote."""
        try:
            table = cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
            if table.original and table.anchors:
                return table
            problem = "it lacks the whole model's times"
        except ValidationError as error:
            problem = first_problem(error)
        except (OSError, UnicodeError) as error:
            problem = brief(error)
        raise ThinnerError(f"{path} is no latency table ({problem}). Make one with `thinner profile`.")


class KernelTimes:
    """Looks up the times of layers, and measures those that are missing unless the table is a remote one."""

    def __init__(self, backend: Backend, model: nn.Module, remote_table: LatencyTable | None = None) -> None:
        self.backend, self.model, self.remote_table = backend, model, remote_table
        blank = LatencyTable(
            machine=machine_of(device_of(model)),
            runtime=backend.name,
            version=f"{backend.version} {str(dtype_of(model)).removeprefix('torch.')}",
            threads=backend.threads,
        )
        # Back ends that time their kernels with the same method share a cache.
        setting = blank.model_dump_json(exclude={"runtime"}) + backend.time_kernel.__qualname__
        self.path = cache_folder() / f"latency-{digest_bytes(setting)}.json"
        self.table = remote_table or blank.model_copy(update={"kernels": broadcast(self._cached())})
        self.used: dict[str, float] = {}
        self._saved_count = len(self.table.kernels)

    def seconds(
        self, kernel: Kernel, sizes: Sequence[tuple[int, int]], precision: Precision | None = None
    ) -> list[float]:
        """Return a kernel's seconds for each number of inputs and outputs. New sizes are timed in turn."""
        label = f"{precision.label} {kernel}" if precision else str(kernel)
        keys, known = [f"{label} {inputs}>{outputs}" for inputs, outputs in sizes], self.table.kernels
        missing = {key: size for key, size in zip(keys, sizes, strict=True) if key not in known}
        if missing and self.remote_table:
            raise ThinnerError(
                f"The table has no time for a layer of this model ({next(iter(missing))}). Run "
                "`thinner profile` on the same model, with an example of the same shape. A table covers "
                "no factorization that only method= selects."
            )
        if missing:
            wanted = list(missing.values())
            measured = self.backend.time_kernel(kernel, wanted, self.model, precision) if is_main() else []
            known.update(zip(missing, broadcast(measured), strict=True))
        self.used |= {key: known[key] for key in keys}
        return [known[key] for key in keys]

    def save(self) -> None:
        """Add what was measured to the cache. A cache that cannot be written only costs time."""
        if is_main() and len(self.table.kernels) > self._saved_count:
            self._saved_count = len(self.table.kernels)
            merged = self.table.model_copy(update={"kernels": self._cached() | self.table.kernels})
            with suppress(ThinnerError):
                write_file(self.path, merged.model_dump_json().encode(), overwrite=True)

    def _cached(self) -> dict[str, float]:
        with suppress(OSError, ValidationError):
            return LatencyTable.model_validate_json(self.path.read_bytes()).kernels
        return {}


def machine_of(device: torch.device) -> str:
    """Describe the processor, and the accelerator if the device is one."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    parts = [processor, torch.backends.cpu.get_cpu_capability(), f"{os.cpu_count()} cores"]
    if device.type != "cpu":
        parts.append(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    return ", ".join(parts)
