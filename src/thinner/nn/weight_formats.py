"""The formats in which a language model's matrices are stored: llama.cpp's block types, and integer groups.

A row is cut into blocks, and a block into groups. A weight is `step * level + base`, where its code picks the
level, and its group has the step and the base. One table of bits serves both packing and unpacking.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Fields: TypeAlias = Mapping[str, Tensor]
"""The numbers of some blocks, as (blocks, entries). "step" and "base" are floats, and the rest bytes."""

_FLOATS = ("step", "base")


class Bits(NamedTuple):
    """So many bits, from `shift` up, of some entries of a field. Each entry goes into another byte."""

    field: str
    entries: range
    shift: int = 0
    width: int = 8
    is_signed: bool = False
    """Whether the byte holds the entry less 128."""

    @property
    def at(self) -> slice:
        return slice(self.entries.start, self.entries.stop, self.entries.step)


Run: TypeAlias = Sequence[Bits]
"""Consecutive bytes, and what each holds from its lowest bit up."""


@dataclass(frozen=True)
class FloatFormat:
    """Weights as 16-bit floats."""

    name: str
    dtype: torch.dtype
    block, block_bytes, input_block = 1, 2, None

    def encode(self, weight: Tensor) -> Tensor:
        """Return the bytes of each row."""
        return weight.to(self.dtype).contiguous().view(torch.uint8)

    def decode(self, rows: Tensor) -> Tensor:
        """Return the weights that rows of bytes stand for, in float32."""
        return rows.view(self.dtype).float()


@dataclass(frozen=True, eq=False)
class BlockFormat:
    """Weights as codes of a few bits.

    >>> q4 = FORMATS["Q4_0"]
    >>> q4.block, q4.block_bytes
    (32, 18)
    """

    name: str
    levels: Sequence[int]
    layout: Sequence[Run]
    group: int = 32
    multipliers: range | None = None
    """If set, a block has 256 weights, and each group's step and base are such multiples of the block's."""
    dtype: torch.dtype = torch.float16
    """The type of a block's step and base."""
    signed_steps: bool = True
    rounds_inputs: bool = True

    @property
    def block(self) -> int:
        return 256 if self.multipliers else self.group

    @property
    def input_block(self) -> int | None:
        """How many inputs share a scale when the runtime rounds them to 8 bits, if it does."""
        return self.block if self.rounds_inputs else None

    @cached_property
    def block_bytes(self) -> int:
        return sum(len(run[0].entries) for run in self.layout)

    @cached_property
    def has_base(self) -> bool:
        return "base" in self._lengths

    def grid(self, fields: Fields) -> tuple[Tensor, Tensor | None]:
        """Return each group's step and base, as (blocks, groups)."""
        step, base = fields["step"].float(), fields["base"].float() if self.has_base else None
        if not self.multipliers:
            return step, base
        step = step * (fields["steps"].float() + self.multipliers.start)
        return step, None if base is None else -base * fields["bases"].float()

    def pack(self, fields: Fields) -> Tensor:
        """Return the bytes of each block."""
        raw = {name: values.contiguous().view(torch.uint8) for name, values in fields.items()}
        runs = []
        for run in self.layout:
            packed = torch.zeros_like(raw[run[0].field][:, run[0].at])
            for bits in reversed(run):
                part = (raw[bits.field][:, bits.at] >> bits.shift) & (2**bits.width - 1)
                packed = (packed << bits.width % 8) | (part ^ 128 if bits.is_signed else part)
            runs.append(packed)
        return torch.cat(runs, 1)

    def unpack(self, blocks: Tensor) -> Fields:
        """Undo `pack`."""
        raw = {name: blocks.new_zeros(len(blocks), length) for name, length in self._lengths.items()}
        sizes = [len(run[0].entries) for run in self.layout]
        for run, packed in zip(self.layout, blocks.split(sizes, 1), strict=True):
            for bits in run:
                part = packed ^ 128 if bits.is_signed else packed & (2**bits.width - 1)
                raw[bits.field][:, bits.at] |= part << bits.shift
                packed = packed >> bits.width % 8
        return {name: each.view(self.dtype) if name in _FLOATS else each for name, each in raw.items()}

    def decode(self, rows: Tensor) -> Tensor:
        """Return the weights that rows of bytes stand for, in float32."""
        fields = self.unpack(rows.reshape(-1, self.block_bytes))
        codes, (step, base) = fields["codes"], self.grid(fields)
        if isinstance(self.levels, range):
            levels = codes.float().add_(self.levels.start)
        else:
            levels = step.new_tensor(self.levels).index_select(0, codes.flatten().int())
        weights = levels.view(*step.shape, self.group).mul_(step[..., None])
        return (weights if base is None else weights.add_(base[..., None])).view(len(rows), -1)

    @cached_property
    def _lengths(self) -> dict[str, int]:
        every = sorted((bits.entries[-1] + 1, bits.field) for run in self.layout for bits in run)
        return {name: length for length, name in every}


WeightFormat: TypeAlias = FloatFormat | BlockFormat


def row_bytes(format: WeightFormat, columns: int) -> int:
    """Return the size of one row."""
    return columns // format.block * format.block_bytes


def _whole(field: str, count: int = 2, *, is_signed: bool = False) -> list[Run]:
    return [[Bits(field, range(count), is_signed=is_signed)]]


def _spread(field: str, count: int, width: int, span: int, shift: int = 0) -> list[Run]:
    """Lay out bits so that the entries which share a byte are `span` apart."""
    shared = 8 // width
    if span == 1:
        return [[Bits(field, range(k, count, shared), shift, width) for k in range(shared)]]
    return [
        [Bits(field, range(at, at + span), shift, width) for at in range(start, start + shared * span, span)]
        for start in range(0, count, shared * span)
    ]


_STEP, _BASE = _whole("step"), _whole("base")
_NIBBLES, _FIFTH_BITS = _spread("codes", 32, 4, 16), _spread("codes", 32, 1, 1, shift=4)
_K_PAIRS, _K_NIBBLES = _spread("codes", 256, 2, 32), _spread("codes", 256, 4, 32)
_SIX_BITS: list[Run] = [
    *([Bits(field, range(4), 0, 6), Bits(field, range(4, 8), 4, 2)] for field in ("steps", "bases")),
    [Bits("steps", range(4, 8), 0, 4), Bits("bases", range(4, 8), 0, 4)],
]
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

F16, BF16 = FloatFormat("F16", torch.float16), FloatFormat("BF16", torch.bfloat16)
GGML: list[BlockFormat] = [
    BlockFormat("Q8_0", range(-128, 128), _STEP + _whole("codes", 32, is_signed=True)),
    BlockFormat("Q5_1", range(32), _STEP + _BASE + _FIFTH_BITS + _NIBBLES),
    BlockFormat("Q5_0", range(-16, 16), _STEP + _FIFTH_BITS + _NIBBLES),
    BlockFormat("Q4_1", range(16), _STEP + _BASE + _NIBBLES),
    BlockFormat("Q4_0", range(-8, 8), _STEP + _NIBBLES),
    BlockFormat("IQ4_NL", _NONLINEAR, _STEP + _NIBBLES),
    BlockFormat(
        "IQ4_XS",
        _NONLINEAR,
        _STEP + _spread("steps", 8, 2, 1, shift=4) + _spread("steps", 8, 4, 1) + _spread("codes", 256, 4, 16),
        multipliers=range(-32, 32),
    ),
    BlockFormat(
        "Q6_K",
        range(-32, 32),
        [
            *_spread("codes", 256, 4, 64),
            *_spread("codes", 256, 2, 32, shift=4),
            *_whole("steps", 16, is_signed=True),
            *_STEP,
        ],
        group=16,
        multipliers=range(-128, 128),
    ),
    BlockFormat(
        "Q5_K",
        range(32),
        _STEP + _BASE + _SIX_BITS + _spread("codes", 256, 1, 32, shift=4) + _K_NIBBLES,
        multipliers=range(64),
    ),
    BlockFormat("Q4_K", range(16), _STEP + _BASE + _SIX_BITS + _K_NIBBLES, multipliers=range(64)),
    BlockFormat(
        "Q3_K",
        range(-4, 4),
        [
            *_spread("codes", 256, 1, 32, shift=2),
            *_K_PAIRS,
            *_spread("steps", 16, 4, 8),
            *_spread("steps", 16, 2, 4, shift=4),
            *_STEP,
        ],
        group=16,
        multipliers=range(-32, 32),
    ),
    BlockFormat(
        "Q2_K",
        range(4),
        [[Bits("steps", range(16), 0, 4), Bits("bases", range(16), 0, 4)], *_K_PAIRS, *_STEP, *_BASE],
        group=16,
        multipliers=range(16),
    ),
]
"""llama.cpp's types, under its names."""
INTEGER_GROUPS: list[BlockFormat] = [
    BlockFormat(
        f"int{bits}-g{group}",
        range(-(2 ** (bits - 1)), 2 ** (bits - 1)),
        _STEP + _spread("codes", group, bits, 1),
        group,
        dtype=torch.bfloat16,
        signed_steps=False,
        rounds_inputs=False,
    )
    for bits in (8, 4)
    for group in (128, 64, 32)
]
"""The symmetric groups that GPU servers read. A step in bfloat16 survives loading in any type of float."""
_ALL: list[WeightFormat] = [F16, BF16, *GGML, *INTEGER_GROUPS]
FORMATS = {each.name: each for each in _ALL}
