"""How a product is divided, and the tables that the loops read: a matrix's groups, and a gather's pieces."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from thinner.kernels.codegen import micro
from thinner.kernels.codegen.driver import jit
from thinner.kernels.codegen.micro import FIRST, LAST, MERGES, ROWS
from thinner.kernels.codegen.target import CpuTarget
from thinner.kernels.layer import Matrix

_CACHE_SHARE = 0.8
"""How much of the first cache one block's tile of the input fills."""


def divide(matrix: Matrix, target: CpuTarget, vectors: int, threads: int, listed: bool) -> dict[str, Any]:
    """Return the fields of a product's job, for rows of so many vectors. The matrix is packed if need be."""
    run, rows = matrix.run, len(matrix.biases)
    # Four rows of sums must fit the registers. Short tiles make for long blocks, in which a row has more
    # non-zeros for each load and store of its sums. Listed offsets cost a load each, so those tiles are long.
    longest = 3 if target.registers < 32 else 4 if not listed else 7 if run == 1 else 6
    tiles = -(-vectors // longest)
    depth = int(_CACHE_SHARE * _first_cache() / (4 * target.lanes * longest * matrix.footprint))
    depth = _even(matrix.channels, max(1, min(depth, (2**16 - 1) // matrix.taps)))
    chunks = -(-rows // matrix.chunk)
    if tiles < 4 * threads and tiles % threads:  # the tiles alone would leave threads idle
        chunks += -chunks % threads
    tiling = Tiling(run, depth * matrix.taps, -(-rows // (4 * chunks)) * 4)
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
        size = Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text()
        return 1024 * int(size.strip().removesuffix("K"))
    return 32 * 1024


def _even(total: int, most: int) -> int:
    """The size of as few equal parts as hold `total`."""
    return -(-total // -(-total // most))


class Tiling(NamedTuple):
    """How a product is divided."""

    run: int
    """The rows in a line. They share their columns, so that one load serves them all."""
    span: int
    """The columns in a block, whose tile of the input stays in the first cache."""
    chunk: int
    """The rows in a chunk, whose tile of the output stays in the second."""


class Packed(NamedTuple):
    """For each chunk and block, `segments` has the number of groups and their addresses in the other two."""

    segments: np.ndarray
    indices: np.ndarray
    values: np.ndarray


def pack(matrix: sparse.csr_array, tiling: Tiling) -> Packed:
    """Put a matrix in the order in which `micro.multiply` reads it: in groups of lines of like length.

    So little is padded, and the processor foresees where each loop ends.
    """
    (height, width), run, lines = matrix.shape, tiling.run, ROWS // tiling.run
    pointers, columns, values = _lines(matrix, run)
    blocks, chunks = -(-width // tiling.span), -(-height // tiling.chunk)
    line, block, starts, lengths, flags = _stretches(pointers, columns // tiling.span, blocks)
    segment = line * run // tiling.chunk * blocks + block
    order = _groups(segment * 4 + flags, lengths, lines)
    rows = np.minimum(line[:, None] * run + np.arange(run), height - 1) % tiling.chunk

    def totals(each: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(segment[order[:, 0]], each, chunks * blocks).astype(np.int64)

    groups, entries = totals(), totals(lengths[order[:, 0]]) * lines
    words = groups * (2 + ROWS) + entries
    indices, picks = np.empty(words.sum(), np.uint16), np.empty(entries.sum(), np.int64)
    _write_groups(order, starts, lengths, flags, columns % tiling.span, rows, indices, picks)
    values = np.concatenate([values, np.zeros((1, run), values.dtype)])[picks]
    index_at = indices.ctypes.data + indices.itemsize * (words.cumsum() - words)
    value_at = values.ctypes.data + values.itemsize * run * (entries.cumsum() - entries)
    return Packed(np.stack([groups, index_at, value_at], 1).reshape(chunks, blocks, 3), indices, values)


def _lines(matrix: sparse.csr_array, run: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like CSR, with `run` values an entry. A last line that is short repeats the last row."""
    if run > 1:
        rows = np.minimum(np.arange(-(-matrix.shape[0] // run) * run), matrix.shape[0] - 1)
        matrix = matrix[rows].tobsr((run, 1))
    matrix.sort_indices()
    return matrix.indptr, matrix.indices.astype(np.int64), matrix.data.reshape(-1, run)


def _stretches(pointers: np.ndarray, block: np.ndarray, blocks: int) -> tuple[np.ndarray, ...]:
    """Each line's parts in the blocks: line, block, first entry, length and flags. An empty line has one."""
    count = len(pointers) - 1
    cells = np.repeat(np.arange(count) * blocks, np.diff(pointers)) + block
    lengths = np.bincount(cells, minlength=count * blocks)
    present = lengths > 0
    present[::blocks] |= np.diff(pointers) == 0
    kept = np.flatnonzero(present)
    line, block = np.divmod(kept, blocks)
    changes = np.diff(line, prepend=-1, append=count) > 0
    flags = FIRST * changes[:-1] + LAST * changes[1:]
    return line, block, (lengths.cumsum() - lengths)[kept], lengths[kept], flags


def _groups(kinds: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """Stretches of one kind, `size` to a row and the longest first.

    A short group repeats its last stretch, which then writes the same sums twice.
    """
    order = np.argsort(kinds * (lengths.max() + 1) - lengths, kind="stable")
    ends = np.flatnonzero(np.diff(kinds[order], append=-1)) + 1
    counts = -(-np.diff(ends, prepend=0) // size)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    firsts = np.repeat(np.r_[0, ends[:-1]], counts) + size * within
    return order[np.minimum(firsts[:, None] + np.arange(size), np.repeat(ends, counts)[:, None] - 1)]


@jit
def _write_groups(
    order: Any, starts: Any, lengths: Any, flags: Any, columns: Any, rows: Any, indices: Any, picks: Any
) -> None:
    """Write each group's header and columns to `indices`, and to `picks` the entries that are its values.

    A stretch is the part of a line in one block. `order` lists each group's stretches, longest first; the
    others are filled up with the entry -1 at their last column.
    """
    index = pick = 0
    for group in range(len(order)):
        members = order[group]
        length = lengths[members[0]]
        indices[index], indices[index + 1] = length, flags[members[0]]
        index += 2
        for member in members:
            for row in rows[member]:
                indices[index] = row
                index += 1
        for step in range(length):
            for member in members:
                entry = starts[member] + min(step, lengths[member] - 1)
                indices[index] = columns[entry] if lengths[member] else 0
                picks[pick] = entry if step < lengths[member] else -1
                index += 1
                pick += 1


@jit
def _write_pieces(sources: Any, picks: Any, starts: Any, pieces: Any) -> None:
    """Split each vector of `sources` (planes, vectors, lanes) into the sets of lanes that one load brings.

    A source is an offset, or -1 for a zero. Pieces that do not fit are only counted, in `starts`.
    """
    count = 0
    for vector in range(sources.shape[1]):
        for plane in range(len(sources)):
            wanted, left, merges = sources[plane, vector], 0, 0
            for lane in range(len(picks)):
                left |= (wanted[lane] >= 0) << lane
            while left or not merges:
                offset = bits = 0
                for lane in range(len(picks)):
                    if left >> lane & 1 and (not bits or wanted[lane] - picks[lane] == offset):
                        offset, bits = wanted[lane] - picks[lane], bits | 1 << lane
                if count < len(pieces):
                    piece = pieces[count]
                    piece[0], piece[1], piece[2], piece[3] = offset, vector, plane, bits | merges
                count, left, merges = count + 1, left & ~bits, MERGES
        starts[vector + 1] = count


def pieces_of(sources: np.ndarray, lanes: int, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pieces that gather `sources` (planes, places), and the first piece of each vector."""
    padded = np.pad(sources, ((0, 0), (0, -sources.shape[1] % lanes)), constant_values=-1)
    vectors = np.ascontiguousarray(padded, np.int32).reshape(len(sources), -1, lanes)
    picks, starts = (np.arange(lanes) * step).astype(np.int64), np.zeros(vectors.shape[1] + 1, np.int64)
    _write_pieces(vectors, picks, starts, np.empty((0, 4), np.int32))
    pieces = np.empty((starts[-1], 4), np.int32)
    _write_pieces(vectors, picks, starts, pieces)
    return pieces, starts
