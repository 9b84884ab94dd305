"""Reading the options `runtime=`, `precision=`, `processor=`, `threads=` and `workload=`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import nn

from thinner.backends.backend import BACKENDS, Backend
from thinner.backends.contention import Contention
from thinner.backends.export.formats import format_of
from thinner.backends.language import WeightsBackend
from thinner.backends.onnxruntime import PROVIDER_SUFFIX, OnnxRuntime
from thinner.backends.pytorch import Eager, UserTimer
from thinner.backends.table import LatencyTable
from thinner.backends.workload import Generate, WorkloadSpec
from thinner.core.batches import Batch
from thinner.core.errors import MissingExtraError, ThinnerError, check_count, suggest
from thinner.quantization import PRECISIONS, Precision
from thinner.quantization.int8 import INT8, WHOLE_BYTE

RuntimeSpec: TypeAlias = (
    str | Backend | type[Backend] | os.PathLike[str] | Callable[[nn.Module, Batch], float] | None
)
"""A back end or its name, an ONNX Runtime provider, a latency table's file, or `timer(model, example)`."""
PrecisionSpec: TypeAlias = str | Precision | None
"""A precision or its name, or "auto" for all that the back end has."""

AUTO = "auto"
_SERVERS = {"openvino": "openvino", OnnxRuntime.name: "export"}
"""The runtimes that are tried unless one is named, the likeliest to be fastest first, with their extras."""
_PROCESSORS = ("this", "vnni")


class ServingTarget(NamedTuple):
    """Where and how a model will be served. With a `remote_table`, that is on another machine."""

    backend: Backend
    precisions: Sequence[Precision] = ()
    """Those that the allocator may choose among."""
    remote_table: LatencyTable | None = None

    @property
    def precision(self) -> Precision | None:
        """The first of the precisions, if there are any."""
        return next(iter(self.precisions), None)


def read_target(
    runtime: RuntimeSpec,
    precision: PrecisionSpec = None,
    threads: int | None = None,
    workload: WorkloadSpec = None,
    processor: str | None = None,
) -> ServingTarget:
    """Resolve a verb's options, with its own copy of the back end, and refuse what that cannot do."""
    if threads is not None:
        check_count("threads", threads, 1)
    table = None
    if isinstance(runtime, os.PathLike) or (isinstance(runtime, str) and runtime.lower().endswith(".json")):
        table = LatencyTable.read(Path(runtime))
        name = precision.name if isinstance(precision, Precision) else precision
        if name not in (None, AUTO, table.precision) or threads not in (None, table.threads):
            raise ThinnerError(f"{runtime} states its own precision and threads. Leave those options out.")
        runtime = OnnxRuntime.name if table.runtime.endswith(PROVIDER_SUFFIX) else table.runtime
        precision, threads = table.precision, table.threads
    backend = _with_threads(_backend_of(_default_for(precision) if runtime is None else runtime), threads)
    if workload is not None:
        if workload != "generate" and not callable(workload):
            raise ThinnerError(
                f"There is no workload {workload!r}.{suggest(str(workload), ['generate'])} "
                "It can also be a function (model, example)."
            )
        backend.workload = workload if callable(workload) else Generate()
        kind = "generate" if isinstance(backend.workload, Generate) else "function"
        if table or kind not in backend.workloads:
            raise ThinnerError("This workload is timed in eager PyTorch. Leave out runtime and precision.")
    precisions = _allowed(precision, backend)
    if table and table.float_type != "float32":
        _declared(table.float_type, backend)  # the file is scored here, in the type that it will run in
        precisions = [replace(each, float_type=table.float_type) for each in precisions]
    if processor is not None and _has_dot_products(processor, precisions, backend, table):
        precisions = [replace(p, grid=WHOLE_BYTE) if p.name == INT8.name else p for p in precisions]
    return ServingTarget(backend, precisions, table)


def read_targets(
    runtime: RuntimeSpec,
    precision: PrecisionSpec,
    threads: int | None,
    workload: WorkloadSpec,
    processor: str | None,
    *,
    any_installed: bool,
) -> tuple[list[ServingTarget], list[str]]:
    """Return the targets to choose among, and the extras that would add more.

    With `any_installed`, what the options leave open may be anything, and PyTorch comes last.
    """
    if any_installed and runtime is None and workload is None:
        targets, missing = installed_targets(precision or AUTO, threads, processor)
        is_open = precision in (None, AUTO) and not processor
        return [*targets, *([read_target(None, None, threads)] if is_open else [])], missing
    precision = precision or (AUTO if any_installed and runtime is not None else None)
    return [read_target(runtime, precision, threads, workload, processor)], []


def installed_targets(
    precision: PrecisionSpec, threads: int | None, processor: str | None = None
) -> tuple[list[ServingTarget], list[str]]:
    """Return the runtimes of ONNX files that are installed and have a precision, and the missing extras."""
    targets, missing, refusals = [], [], []
    for name, extra in _SERVERS.items():
        try:
            format_of(Path("model.onnx"))
            targets.append(read_target(name, precision, threads, processor=processor))
        except ThinnerError as error:
            missing += [extra] if isinstance(error, MissingExtraError) else []
            refusals.append(error)
    if not targets and (precision != AUTO or processor):
        raise refusals[0]
    return targets, missing


def read_backend(runtime: RuntimeSpec = None, threads: int | None = None) -> Backend:
    """Resolve the options of a verb that times on this machine, in the model's own precision."""
    target = read_target(runtime, threads=threads)
    if target.remote_table:
        raise ThinnerError("This is timed on this machine, so it takes the name of a runtime, not a table.")
    return target.backend


def weights_backend(runtime: RuntimeSpec, threads: int | None = None) -> WeightsBackend | None:
    """Resolve a runtime that reads a language model's packed weights, or return None for any other."""
    kind = BACKENDS.get(runtime) if isinstance(runtime, str) else type(runtime)
    if not (kind and issubclass(kind, WeightsBackend)):
        return None
    return cast(WeightsBackend, read_backend(runtime, threads))


def _backend_of(runtime: Any) -> Backend:
    if isinstance(runtime, Backend):
        return runtime
    if isinstance(runtime, type) and issubclass(runtime, Backend):
        return runtime()
    if callable(runtime):
        return UserTimer(runtime)
    if isinstance(runtime, str) and runtime in BACKENDS:
        return BACKENDS[runtime]()
    if isinstance(runtime, str) and runtime.endswith(PROVIDER_SUFFIX):
        return OnnxRuntime(runtime)
    raise ThinnerError(
        f"There is no runtime {runtime!r}.{suggest(str(runtime), BACKENDS)} It can also be a Backend, an "
        "ONNX Runtime provider, a table's .json file, or a function (model, example) -> seconds."
    )


def _with_threads(backend: Backend, threads: int | None) -> Backend:
    """Copy a back end, with the threads that were asked for, or that it was given, or that are free."""
    threads = threads or vars(backend).get("threads")
    if threads or backend.has_own_clock:
        return backend.replace(threads=threads or torch.get_num_threads())
    threads, contention = Contention.choose_threads()
    return backend.replace(threads=threads, contention=contention)


def _default_for(precision: PrecisionSpec) -> str:
    """Return the name of the back end to use when none is given."""
    if precision is None:
        return Eager.name
    able = _able_to(precision)
    return OnnxRuntime.name if OnnxRuntime.name in able or not able else able[0]


def _able_to(precision: str | Precision) -> list[str]:
    return [name for name, kind in BACKENDS.items() if any(precision in (p, p.name) for p in kind.precisions)]


def _allowed(precision: PrecisionSpec, backend: Backend) -> list[Precision]:
    """Return what an option allows. With "auto", what a precision leaves in float may be of another type."""
    if precision != AUTO:
        return [] if precision is None else [_declared(precision, backend)]
    floats = [each for each in backend.precisions if each.is_float]
    others = [each for each in backend.precisions if not each.is_float]
    return [*others, *floats, *(replace(each, float_type=rest.name) for each in others for rest in floats)]


def _has_dot_products(
    processor: str, precisions: Sequence[Precision], backend: Backend, table: LatencyTable | None
) -> bool:
    """Return whether the named processor multiplies whole bytes without saturating."""
    if processor not in _PROCESSORS or not precisions:
        raise ThinnerError(
            f"processor goes with a precision, and is 'this' or 'vnni', or None for any; got {processor!r}."
        )
    if table and processor == "this":
        raise ThinnerError("A table is for another machine. Pass processor='vnni' if that has VNNI.")
    if (saturates := backend.saturates()) and processor == "vnni":
        raise ThinnerError(
            "This processor has no int8 dot products, so it cannot check a file for processor='vnni'. Leave "
            "that out, or compress on such a processor."
        )
    return not saturates


def _declared(precision: str | Precision, backend: Backend) -> Precision:
    """Return the back end's precision that is meant, or say which precisions and back ends there are."""
    for declared in backend.precisions:
        if precision in (declared, declared.name):
            return declared
    if not isinstance(precision, Precision) and precision not in list(PRECISIONS):
        names = " or ".join(
            map(repr, dict.fromkeys([*PRECISIONS, *(p.name for p in backend.precisions), AUTO]))
        )
        raise ThinnerError(
            f"precision is {names}, a Precision, or None to keep the model's; got {precision!r}."
        )
    has = ", ".join(p.name for p in backend.precisions) or "only the model's own"
    if backend.name in _able_to(precision):
        raise ThinnerError(f"This processor lacks {precision}. On it, {backend.name!r} has {has}.")
    able = " or ".join(f"runtime={other!r}" for other in _able_to(precision)) or "a back end that declares it"
    raise ThinnerError(f"precision={precision!r} needs {able}, not {backend.name!r}, which has {has}.")
