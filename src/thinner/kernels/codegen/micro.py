"""The three inner loops and their activations, for any width of vector. Pitches and offsets are in bytes."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

from llvmlite import ir

from thinner.kernels.codegen.code import F32, I8, I32, I64, Code, IrValue, LocalVariable
from thinner.kernels.codegen.target import CpuTarget, load

ROWS = 4
"""The rows in a group."""
FIRST, LAST = 1, 2
"""Flags of a group: its rows start from their bias, and they end with the activation."""
MERGES = 1 << 30
"""The flag of a piece that adds lanes to a vector which an earlier piece began."""
LONGEST_SHUFFLE = 4
"""A longer stride is gathered lane by lane."""
_TAIL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
"""erfc(z) exp(z^2) in powers of 1 / (1 + 0.3275911 z), to 1.5e-7: Abramowitz and Stegun, 7.1.26."""


@cache
def compiled(writer: Callable[..., str], target: CpuTarget, *options: Any) -> int:
    """Compile one of the loops below, and return its address."""
    return load(writer(target.lanes, *options), target)


def multiply(
    lanes: int, vectors: int, run: int, listed: bool, int8: bool, pools: bool, activation: str, slope: float
) -> str:
    """Add the products of one block of a matrix's columns to a tile of the output, `vectors` long.

    A group is four rows of one length, of which each `run` share their columns. It keeps its tile in
    registers across its non-zeros: each is a broadcast, then a load and a multiply-add for each vector.
    Its part of `indices` is its length and flags, its rows, and then each step's columns, all in 16 bits.
    The columns' values lie `offsets` apart in the source or, if they are `listed`, where the table at that
    address says.
    """
    code, lines, width = Code(11, lanes), ROWS // run, 4 * lanes
    groups, indices, values, offsets, source, target, pitch, residual, gap, biases, scales = code.arguments
    index, value = LocalVariable(indices), LocalVariable(values)
    sums = [[LocalVariable(code.full(0)) for _ in range(vectors)] for _ in range(ROWS)]

    def take(count: int) -> list[IrValue]:
        """The next indices, in one load, since loads are what the loop waits for."""
        word = code.load(index.get(), ir.IntType(16 * count)).cast("zext", I64)
        index.set(index.get() + 2 * count)
        return [(word >> 16 * n) & 0xFFFF for n in range(count)]

    def tile(base: IrValue, pitch: IrValue) -> list[tuple[LocalVariable, IrValue]]:
        return [
            (sums[r][v], base + row * pitch + v * width) for r, row in enumerate(rows) for v in range(vectors)
        ]

    def weights() -> list[IrValue]:
        """One load, and a shuffle within each 128 bits. The fence keeps LLVM from making four loads of it."""
        loaded = code.load(value.get(), ir.VectorType(I8 if int8 else F32, ROWS))
        loaded = loaded.cast("sitofp", F32) * scale if int8 else loaded
        repeated = code.math("arithmetic.fence", loaded.shuffle([lane % ROWS for lane in range(lanes)]))
        return [repeated.shuffle([lane - lane % ROWS + r for lane in range(lanes)]) for r in range(ROWS)]

    with code.loop(groups):
        (length, flags), rows = take(2), take(ROWS)
        if int8:
            scale = code.vector_of([code.load(scales + row * 4, F32) for row in rows])
        with code.either((flags & FIRST) > 0) as (begin, resume):
            with begin:
                for row, totals in zip(rows, sums, strict=True):
                    bias = code.splat(code.load(biases + row * 4, F32))
                    for total in totals:
                        total.set(bias)
                with code.when(residual > 0):
                    for total, address in tile(residual, gap):
                        total.set(total.get() + code.load(address))
            with resume:
                for total, address in tile(target, pitch):
                    total.set(code.load(address))
        with code.loop(length):
            factors = weights()
            for line, column in enumerate(take(lines)):
                start = source + (code.load(offsets + column * 8, I64) if listed else column * offsets)
                for v in range(vectors):
                    x = code.load(start + v * width)
                    for r in range(line * run, (line + 1) * run):
                        operands = ("maximum", x) if pools else ("fmuladd", factors[r], x)
                        sums[r][v].set(code.math(*operands, sums[r][v].get()))
            value.set(value.get() + ROWS * (1 if int8 else 4))
        with code.when((flags & LAST) > 0):
            for total in chain(*sums):
                total.set(FORMULAS[activation](total.get(), slope))
        for total, address in tile(target, pitch):
            code.store(address, total.get())
    return code.finish()


def gather(lanes: int, step: float) -> str:
    """Copy the same places of several channels into whole vectors, with zeros for the padding.

    A piece is four 32-bit numbers: where its first lane is in the source, the vector and the plane that it
    goes to, and its lanes as bits. Lane i comes from `i * step` floats further on. A piece is loaded whole
    and masked afterwards only if all of it lies between `low` and `high`.
    """
    code = Code(10, lanes)
    count, pieces, channels, source, source_pitch, low, high, target, target_pitch, plane = code.arguments
    picks = [int(lane * step) for lane in range(lanes)]
    span = lanes * -(-(picks[-1] + 1) // lanes)

    def copy(fetch: Callable[[IrValue], IrValue], merges: bool) -> None:
        with code.loop(channels) as channel:
            address = place + channel * target_pitch
            rest = code.load(address) if merges else code.full(0)
            code.store(address, mask.choose(fetch(start + channel * source_pitch), rest))

    def whole(address: IrValue) -> IrValue:
        return code.load(address, ir.VectorType(F32, span)).shuffle(picks)

    def lane_by_lane(address: IrValue) -> IrValue:
        return code.gather(code.splat(address) + code.integers([4 * pick for pick in picks], I64), mask)

    with code.loop(count) as piece:
        offset, vector, number, bits = (
            code.load(pieces + piece * 16 + 4 * k, I32).cast("sext", I64) for k in range(4)
        )
        start, place = source + offset * 4, target + vector * (4 * lanes) + number * plane
        mask = (code.splat(bits.cast("trunc", I32)) & code.integers([1 << n for n in range(lanes)])) > 0
        inside = (start >= low) & (start + (channels - 1) * source_pitch + 4 * span <= high)
        with code.either(inside & int(step <= LONGEST_SHUFFLE)) as branches:
            for branch, fetch in zip(branches, (whole, lane_by_lane), strict=True):
                with branch, code.either((bits & MERGES) > 0) as (later, first):
                    with later:
                        copy(fetch, merges=True)
                    with first:
                        copy(fetch, merges=False)
    return code.finish()


def transpose(lanes: int) -> str:
    """Turn a strip of `rows` rows by up to a vector of `columns` on its side, a square at a time.

    Each row of the target is written up to `fill`, with zeros after the last value.
    """
    code = Code(7, lanes)
    rows, columns, fill, source, source_pitch, target, target_pitch = code.arguments
    numbers = code.integers(range(lanes))

    def below(limit: IrValue) -> IrValue:
        return numbers < code.splat(limit.cast("trunc", I32))

    with code.loop((fill + (lanes - 1)) >> (lanes.bit_length() - 1)) as square:
        done = square * lanes
        reads = [source + (done + r) * source_pitch for r in range(lanes)]
        writes = [target + done * 4 + target_pitch * c for c in range(lanes)]
        with code.either((done + lanes <= rows) & (columns >= lanes)) as (whole, edge):
            with whole:
                for address, vector in zip(writes, _turned([code.load(a) for a in reads]), strict=True):
                    code.store(address, vector)
            with edge:
                block = [
                    code.load_some(address, below((done + r >= rows).choose(0, columns)))
                    for r, address in enumerate(reads)
                ]
                for c, (address, vector) in enumerate(zip(writes, _turned(block), strict=True)):
                    with code.when(columns > c):
                        code.store_some(address, vector, below(fill - done))
    return code.finish()


def _turned(square: list[IrValue]) -> list[IrValue]:
    """The transpose: swap the two off-diagonal quarters of ever smaller squares."""
    lanes = len(square)
    for half in (lanes >> k for k in range(1, lanes.bit_length())):
        upper = [lanes + n - half if n & half else n for n in range(lanes)]
        lower = [lanes + n if n & half else n + half for n in range(lanes)]
        square = [
            square[r - half].shuffle(lower, row) if r & half else row.shuffle(upper, square[r + half])
            for r, row in enumerate(square)
        ]
    return square


def _polynomial(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    total = x.code.full(coefficients[0])
    for coefficient in coefficients[1:]:
        total = x.code.math("fmuladd", total, x, coefficient)
    return total


def _clamp(x: IrValue, low: float, high: float) -> IrValue:
    x = (x < low).choose(low, x)
    return (x > high).choose(high, x)


def _exp(x: IrValue) -> IrValue:
    """2^n e^r, with r under half of log 2 in size. The clamp keeps products with it from going subnormal."""
    x = _clamp(x, -60.0, 60.0)
    shifted = x.code.math("fmuladd", x, 1 / math.log(2), 1.5 * 2**23 + 127)  # its low bits hold n + 127
    rest = x.code.math("fmuladd", shifted - (1.5 * 2**23 + 127), -math.log(2), x)
    power = (shifted.cast("bitcast", I32) << 23).cast("bitcast", F32)
    return _polynomial(rest, [1 / math.factorial(k) for k in range(6, -1, -1)]) * power


def _over_one_plus_exp(top: IrValue, exponent: IrValue) -> IrValue:
    return top / (_exp(exponent) + 1.0)


def _gelu(x: IrValue) -> IrValue:
    code = x.code
    t = code.full(1) / code.math("fmuladd", code.math("fabs", x), 0.3275911 / math.sqrt(2), 1.0)
    tail = _polynomial(t, [c / 2 for c in _TAIL]) * _exp(x * x * -0.5)
    return x * (x < 0).choose(tail, code.full(1) - tail)


def _gelu_tanh(x: IrValue) -> IrValue:
    scale = -2 * math.sqrt(2 / math.pi)
    return _over_one_plus_exp(x, x * x.code.math("fmuladd", x * x, 0.044715 * scale, scale))


def _hardsigmoid(x: IrValue) -> IrValue:
    return _clamp(x + 3.0, 0.0, 6.0) * (1 / 6)


FORMULAS: dict[str, Callable[[IrValue, float], IrValue]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: (x < 0).choose(0.0, x),
    "relu6": lambda x, _: _clamp(x, 0.0, 6.0),
    "leaky_relu": lambda x, slope: (x < 0).choose(x * slope, x),
    "gelu": lambda x, _: _gelu(x),
    "gelu_tanh": lambda x, _: _gelu_tanh(x),
    "silu": lambda x, _: _over_one_plus_exp(x, x * -1.0),
    "sigmoid": lambda x, _: _over_one_plus_exp(x.code.full(1), x * -1.0),
    "hardsigmoid": lambda x, _: _hardsigmoid(x),
    "hardswish": lambda x, _: x * _hardsigmoid(x),
}
"""The activations of a vector in its register, which also take a leaky one's slope. NaN stays NaN."""
