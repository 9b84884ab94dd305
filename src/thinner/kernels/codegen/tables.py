"""Making the tables that the inner loops read: a matrix's groups, and a gather's pieces."""

from typing import Any

import numpy as np

from thinner.kernels.codegen.jit import jit
from thinner.kernels.codegen.micro import MERGES


@jit
def write_groups(
    order: Any,
    starts: Any,
    lengths: Any,
    flags: Any,
    columns: Any,
    rows: Any,
    span: int,
    indices: Any,
    picks: Any,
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
                indices[index] = columns[entry] % span if lengths[member] else 0
                picks[pick] = entry if step < lengths[member] else -1
                index += 1
                pick += 1


@jit
def write_pieces(sources: Any, picks: Any, starts: Any, pieces: Any) -> None:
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
    write_pieces(vectors, picks, starts, np.empty((0, 4), np.int32))
    pieces = np.empty((starts[-1], 4), np.int32)
    write_pieces(vectors, picks, starts, pieces)
    return pieces, starts
