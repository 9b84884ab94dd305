"""A sparse matrix in the order in which `micro.multiply` reads it."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from thinner.kernels.codegen.micro import FIRST, LAST, ROWS
from thinner.kernels.codegen.tables import write_groups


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
    """Sort the lines of each block by their length and take them in groups.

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
    write_groups(order, starts, lengths, flags, columns, rows, tiling.span, indices, picks)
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
