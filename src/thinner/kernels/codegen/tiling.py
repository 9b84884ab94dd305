"""How a product is divided among registers, caches and threads."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from thinner.kernels.codegen import micro
from thinner.kernels.codegen.packing import Tiling, pack
from thinner.kernels.codegen.target import CpuTarget
from thinner.kernels.matrix import Matrix

_CACHE_SHARE = 0.8
"""How much of the first cache one block's tile of the input fills."""


def divide(matrix: Matrix, target: CpuTarget, vectors: int, threads: int, listed: bool) -> dict[str, Any]:
    """Return the fields of a product's job, for rows of so many vectors. The matrix is packed if need be."""
    run = matrix.run
    # Four rows of sums must fit the registers. Short tiles make for long blocks, in which a row has more
    # non-zeros for each load and store of its sums. Listed offsets cost a load each, so those tiles are long.
    longest = 3 if target.registers < 32 else 4 if not listed else 7 if run == 1 else 6
    tiles = -(-vectors // longest)
    depth = int(_CACHE_SHARE * _first_cache() / (4 * target.lanes * longest * matrix.footprint))
    depth = _even(matrix.channels, max(1, min(depth, (2**16 - 1) // matrix.taps)))
    chunks = -(-matrix.rows // matrix.chunk)
    if tiles < 4 * threads and tiles % threads:  # the tiles alone would leave threads idle
        chunks += -chunks % threads
    tiling = Tiling(run, depth * matrix.taps, -(-matrix.rows // (4 * chunks)) * 4)
    if tiling not in matrix.packs:
        matrix.packs.setdefault(tiling, pack(matrix.values(), tiling))
    segments = matrix.packs[tiling].segments
    options = run, listed, matrix.scales is not None, matrix.pools, matrix.activation, matrix.slope
    return {
        "narrow": micro.compiled(micro.multiply, target, vectors // tiles, *options),
        "wide": micro.compiled(micro.multiply, target, -(-vectors // tiles), *options),
        "vectors": vectors,
        "tiles": tiles,
        "chunk": tiling.chunk,
        "chunks": segments.shape[0],
        "depth": depth,
        "blocks": segments.shape[1],
        "segments": segments,
        "biases": matrix.biases,
        "scales": 0 if matrix.scales is None else matrix.scales,
    }


@cache
def _first_cache() -> int:
    """The bytes of a core's first data cache."""
    with suppress(OSError, ValueError):
        return 1024 * int(
            Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text().strip().removesuffix("K")
        )
    return 32 * 1024


def _even(total: int, most: int) -> int:
    """The size of as few equal parts as hold `total`."""
    return -(-total // -(-total // most))
