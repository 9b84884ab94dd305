"""The measured times of kernels: a cache on this machine, or a file that travels from another."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from torch import nn

from thinner.backends.base import Runtime
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import ThinnerError, brief
from thinner.core.files import cache_folder, write_file
from thinner.core.state import device_of, dtype_of
from thinner.graph.cost.kernels import Kernel
from thinner.graph.saving.manifest import first_problem

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class LatencyTable(BaseModel):
    """Times on one machine, in one runtime."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    machine: str
    runtime: str
    version: str
    threads: PositiveInt
    int8: bool
    kernels: dict[str, Seconds] = {}
    original: Seconds | None = None
    """In a file for one model: its time as it came."""
    anchors: list[tuple[Seconds, Seconds]] = []
    """Likewise: the share of time that the kernels predict for some smaller forms, and each one's time."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """A file that `profile` wrote."""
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


class Lookup:
    """A kernel's time from a table. What the table lacks is measured, unless it is from another machine."""

    def __init__(self, runtime: Runtime, model: nn.Module, remote_table: LatencyTable | None = None) -> None:
        self.runtime, self.model, self.remote_table = runtime, model, remote_table
        blank = LatencyTable(
            machine=machine_of(device_of(model)),
            runtime=runtime.name,
            version=f"{runtime.version} {str(dtype_of(model)).removeprefix('torch.')}",
            threads=runtime.threads,
            int8=runtime.int8,
        )
        key = sha256(blank.model_dump_json(exclude={"runtime"}).encode()).hexdigest()[:16]
        self.path = cache_folder() / f"latency-{key}.json"
        self.table = remote_table or blank.model_copy(update={"kernels": broadcast(self._cached())})
        self.used: dict[str, float] = {}
        self._known = len(self.table.kernels)

    def seconds(self, kernel: Kernel, sizes: Sequence[tuple[int, int]]) -> list[float]:
        """For each number of inputs and outputs. Sizes that are asked for together are timed in turn."""
        keys, known = [f"{kernel} {n}>{m}" for n, m in sizes], self.table.kernels
        if missing := {key: size for key, size in zip(keys, sizes, strict=True) if key not in known}:
            if self.remote_table:
                raise ThinnerError(
                    f"The table has no time for a layer of this model ({next(iter(missing))}). Run "
                    "`thinner profile` on the same model, with an example of the same shape. A table covers "
                    "no factorization that only method= selects."
                )
            measured = (
                self.runtime.time_kernel(kernel, list(missing.values()), self.model) if is_main() else []
            )
            known.update(zip(missing, broadcast(measured), strict=True))
        self.used |= {key: known[key] for key in keys}
        return [known[key] for key in keys]

    def keep(self) -> None:
        """Add what was measured to the cache. A cache that cannot be written only costs time."""
        if is_main() and len(self.table.kernels) > self._known:
            self._known = len(self.table.kernels)
            merged = self.table.model_copy(update={"kernels": self._cached() | self.table.kernels})
            with suppress(ThinnerError):
                write_file(self.path, merged.model_dump_json().encode(), overwrite=True)

    def _cached(self) -> dict[str, float]:
        with suppress(OSError, ValidationError):
            return LatencyTable.model_validate_json(self.path.read_bytes()).kernels
        return {}


def machine_of(device: torch.device) -> str:
    """The processor, and the accelerator if the model is on one."""
    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    parts = [
        processor or platform.machine(),
        torch.backends.cpu.get_cpu_capability(),
        f"{os.cpu_count()} cores",
    ]
    if device.type != "cpu":
        parts.append(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    return ", ".join(parts)
