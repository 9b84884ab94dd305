"""Writing LLVM IR with Python's operators. Every argument, index and address is a 64-bit integer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from llvmlite import ir

from thinner.kernels.codegen.target import SYMBOL

I8, I32, I64 = map(ir.IntType, (8, 32, 64))
F32 = ir.FloatType()


@dataclass(frozen=True, eq=False)
class IrValue:
    """A value of the code that is being written. A Python number beside it takes its type."""

    code: "Code"
    value: Any

    @property
    def is_float(self) -> bool:
        return getattr(self.value.type, "element", self.value.type) == F32

    def like(self, other: "IrValue | float") -> Any:
        """Return the IR of another operand, or of a number in this value's type."""
        if isinstance(other, IrValue):
            return other.value
        kind = self.value.type
        return kind([other] * kind.count if isinstance(kind, ir.VectorType) else other)

    def _binary(self, name: str, other: "IrValue | float") -> "IrValue":
        operation = getattr(self.code.builder, f"f{name}" if self.is_float else name)
        return IrValue(self.code, operation(self.value, self.like(other)))

    def _compare(self, sign: str, other: "IrValue | float") -> "IrValue":
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return IrValue(self.code, compare(sign, self.value, self.like(other)))

    __add__, __sub__ = partialmethod(_binary, "add"), partialmethod(_binary, "sub")
    __mul__, __truediv__ = partialmethod(_binary, "mul"), partialmethod(_binary, "div")
    __and__, __lshift__ = partialmethod(_binary, "and_"), partialmethod(_binary, "shl")
    __rshift__ = partialmethod(_binary, "ashr")
    __lt__, __le__ = partialmethod(_compare, "<"), partialmethod(_compare, "<=")
    __gt__, __ge__ = partialmethod(_compare, ">"), partialmethod(_compare, ">=")

    def choose(self, chosen: "IrValue | float", otherwise: "IrValue") -> "IrValue":
        """Select one value or the other, lane by lane, by this truth value."""
        selected = self.code.builder.select(self.value, otherwise.like(chosen), otherwise.value)
        return IrValue(self.code, selected)

    def cast(self, how: str, kind: ir.Type) -> "IrValue":
        """Convert each lane to another type, by the LLVM instruction `how`."""
        if isinstance(self.value.type, ir.VectorType):
            kind = ir.VectorType(kind, self.value.type.count)
        return IrValue(self.code, getattr(self.code.builder, how)(self.value, kind))

    def shuffle(self, lanes: Sequence[int], other: "IrValue | None" = None) -> "IrValue":
        """Pick lanes of this vector, after which those of `other` are numbered."""
        picks = ir.VectorType(I32, len(lanes))(list(lanes))
        return IrValue(self.code, self.code.builder.shuffle_vector(self.value, (other or self).value, picks))


class LocalVariable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, first: IrValue) -> None:
        self.code = first.code
        with self.code.builder.goto_entry_block():
            self.slot = self.code.builder.alloca(first.value.type)
        self.set(first)

    def get(self) -> IrValue:
        return IrValue(self.code, self.code.builder.load(self.slot))

    def set(self, term: IrValue) -> None:
        self.code.builder.store(term.value, self.slot)


class Code:
    """One function, which works on vectors of so many floats."""

    def __init__(self, arguments: int, lanes: int) -> None:
        self.module, self.lanes, self.vector = ir.Module(), lanes, ir.VectorType(F32, lanes)
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64] * arguments), SYMBOL)
        function.attributes.add("nounwind")
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.arguments = [IrValue(self, argument) for argument in function.args]

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)

    def integers(self, numbers: Sequence[int], kind: ir.Type = I32) -> IrValue:
        return IrValue(self, ir.VectorType(kind, len(numbers))(list(numbers)))

    def full(self, number: float) -> IrValue:
        return IrValue(self, self.vector([number] * self.lanes))

    def vector_of(self, scalars: Sequence[IrValue]) -> IrValue:
        vector = ir.VectorType(scalars[0].value.type, len(scalars))(None)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar.value, I32(lane))
        return IrValue(self, vector)

    def splat(self, scalar: IrValue) -> IrValue:
        """Repeat a scalar in every lane."""
        return self.vector_of([scalar]).shuffle([0] * self.lanes)

    def load(self, address: IrValue, kind: ir.Type | None = None) -> IrValue:
        """Load what is at an address: by default, a vector."""
        return IrValue(self, self.builder.load(self._pointer(address, kind or self.vector), align=1))

    def store(self, address: IrValue, vector: IrValue) -> None:
        self.builder.store(vector.value, self._pointer(address, self.vector), align=1)

    def load_some(self, address: IrValue, mask: IrValue) -> IrValue:
        """Load the lanes in `mask`, and zeros for the others, whose memory is not touched."""
        pointer, name = self._pointer(address, self.vector), f"masked.load.v{self.lanes}f32.p0"
        return self._call(name, self.vector, pointer, I32(4), mask.value, self.full(0).value)

    def store_some(self, address: IrValue, vector: IrValue, mask: IrValue) -> None:
        """Write the lanes in `mask`."""
        pointer, name = self._pointer(address, self.vector), f"masked.store.v{self.lanes}f32.p0"
        self._call(name, ir.VoidType(), vector.value, pointer, I32(4), mask.value)

    def gather(self, addresses: IrValue, mask: IrValue) -> IrValue:
        """Load, for the lanes in `mask`, the float at each one's address."""
        pointers = addresses.cast("inttoptr", F32.as_pointer()).value
        name = f"masked.gather.v{self.lanes}f32.v{self.lanes}p0"
        return self._call(name, self.vector, pointers, I32(4), mask.value, self.full(0).value)

    def math(self, name: str, first: IrValue, *rest: IrValue | float) -> IrValue:
        """Call one of LLVM's functions of vectors of floats, such as "fmuladd"."""
        return self._call(f"{name}.v{self.lanes}f32", self.vector, first.value, *map(first.like, rest))

    @contextmanager
    def loop(self, count: IrValue) -> Iterator[IrValue]:
        """Repeat the body for each index below `count`."""
        index, builder = LocalVariable(IrValue(self, I64(0))), self.builder
        body, end = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch((count > 0).value, body, end)
        builder.position_at_end(body)
        yield index.get()
        index.set(index.get() + 1)
        builder.cbranch((index.get() < count).value, body, end)
        builder.position_at_end(end)

    def when(self, condition: IrValue) -> Any:
        return self.builder.if_then(condition.value)

    def either(self, condition: IrValue) -> Any:
        """Return a context that gives those of the two branches."""
        return self.builder.if_else(condition.value)

    def _pointer(self, address: IrValue, kind: ir.Type) -> Any:
        return self.builder.inttoptr(address.value, kind.as_pointer())

    def _call(self, name: str, result: ir.Type, *values: Any) -> IrValue:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = self.module.globals.get(f"llvm.{name}") or ir.Function(self.module, kind, f"llvm.{name}")
        return IrValue(self, self.builder.call(function, values))
