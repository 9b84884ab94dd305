"""The processor for which code is made, and turning LLVM IR into a function that it can call."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from thinner.core.digests import digest_bytes
from thinner.core.errors import ThinnerError
from thinner.core.files import cache_folder, write_file

SYMBOL = "kernel"
_DIGEST = 32
_engines: list[tuple[llvm.ExecutionEngine, bytes]] = []
"""Each owns the memory of a function's code."""


@dataclass(frozen=True)
class CpuTarget:
    """An instruction set, with the floats in one of its vectors and the number of its vector registers."""

    triple: str
    cpu: str
    features: str
    lanes: int
    registers: int

    def machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=3, codemodel="jitdefault", jit=True)


def current() -> CpuTarget:
    """Return the target of this processor. $THINNER_VECTOR_BITS holds it to narrower vectors."""
    return _host(os.environ.get("THINNER_VECTOR_BITS") or "512")


def describe() -> str:
    """Describe what decides the speed of the code, besides the processor."""
    return f"llvmlite {llvmlite.__version__} on {32 * current().lanes} bits"


@cache
def _host(most_bits: str) -> CpuTarget:
    if most_bits not in ("128", "256", "512"):
        raise ThinnerError(f"THINNER_VECTOR_BITS is 128, 256 or 512; got {most_bits!r}.")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.FeatureMap()
    with suppress(RuntimeError):  # some systems do not tell
        features = llvm.get_host_cpu_features()
    bits = min(int(most_bits), 512 if features.get("avx512f") else 256 if features.get("avx") else 128)
    if bits < 512:
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "evex"))})
    triple = llvm.get_process_triple()
    registers = 16 if triple.startswith("x86") and bits < 512 else 32
    return CpuTarget(triple, llvm.get_host_cpu_name(), features.flatten(), bits // 32, registers)


@global_compiler_lock
def load(source: str, target: CpuTarget) -> int:
    """Compile the function in some IR, or read its code from the cache, and return its address."""
    key = digest_bytes(f"{llvmlite.__version__} {target} {source}", 32)
    path = cache_folder() / "kernels" / f"{key}.bin"
    stored = _own_file(path)
    checksum, code = stored[:_DIGEST], stored[_DIGEST:]
    if checksum != sha256(key.encode() + code).digest():
        code = target.machine().emit_object(optimized(source, target))
        with suppress(ThinnerError):  # a cache that cannot be written only costs time
            write_file(path, sha256(key.encode() + code).digest() + code, overwrite=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append((engine, code))
    return engine.get_function_address(SYMBOL)


def _own_file(path: Path) -> bytes:
    """Read a file unless it is another user's: in a shared folder, anyone could leave code to be run."""
    with suppress(OSError), path.open("rb") as file:
        if not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid == os.geteuid():
            return file.read()
    return b""


def optimized(source: str, target: CpuTarget) -> llvm.ModuleRef:
    """Run LLVM's passes over some IR, except those that would reshape its loops."""
    machine, module = target.machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module
