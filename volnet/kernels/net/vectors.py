"""Vectors, pointers and integers whose operators write LLVM instructions.

numba's auto-vectoriser will not hold a block of sums in registers, so the inner loops are written with
explicit vectors. The functions that use these types run once, while a routine compiles: a Python loop
in them unrolls, and `with code.range(...)` is a loop at run time.
"""

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from volnet.kernels.compiler import cpu_features


def vector_unit(machine: str, features: frozenset[str]) -> tuple[int, int]:
    """The floats in a vector register, and the number of such registers."""
    if machine.lower() in ("arm64", "aarch64"):
        return 4, 32
    if "avx512f" in features:
        return 16, 32
    return (8, 16) if "avx" in features else (4, 16)


LANES, REGISTERS = vector_unit(platform.machine(), cpu_features())
LINE = 16  # floats in a cache line

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_INDEX = ir.IntType(64)
_FUSE = ["contract"]  # lets a product and a sum become one instruction; nothing is reordered


def padded(channels: int) -> int:
    """A channel count rounded up to whole vectors."""
    return -(-channels // LANES) * LANES


@dataclass(frozen=True)
class _Value:
    builder: ir.IRBuilder
    value: Any


def _index(operand: "Int | int") -> Any:
    return operand.value if isinstance(operand, Int) else _INDEX(operand)


class Int(_Value):
    def __add__(self, other: "Int | int") -> "Int":
        return Int(self.builder, self.builder.add(self.value, _index(other)))

    def __sub__(self, other: "Int | int") -> "Int":
        return Int(self.builder, self.builder.sub(self.value, _index(other)))

    def __mul__(self, other: "Int | int") -> "Int":
        return Int(self.builder, self.builder.mul(self.value, _index(other)))

    def __mod__(self, other: int) -> "Int":
        return Int(self.builder, self.builder.urem(self.value, _index(other)))

    def wrapped(self, size: int) -> "Int":
        """`self % size` for a value below twice `size`, without dividing."""
        inside = self.builder.icmp_signed("<", self.value, _INDEX(size))
        return Int(self.builder, self.builder.select(inside, self.value, (self - size).value))


class Mask(_Value):
    """One truth value per lane."""

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.builder, self.builder.or_(self.value, other.value))

    def choose(self, yes: "Vector | float", no: "Vector | float") -> "Vector":
        return Vector(self.builder, self.builder.select(self.value, _floats(yes), _floats(no)))


def _floats(operand: "Vector | float") -> Any:
    return operand.value if isinstance(operand, Vector) else _FLOATS([float(operand)] * LANES)


class Vector(_Value):
    """`LANES` floats."""

    def _apply(self, operation: str, left: "Vector | float", right: "Vector | float") -> "Vector":
        write = getattr(self.builder, operation)
        return Vector(self.builder, write(_floats(left), _floats(right), flags=_FUSE))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply("fadd", self, other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply("fsub", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._apply("fsub", other, self)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply("fmul", self, other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._apply("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._apply("fdiv", other, self)

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> "Vector":
        return (self < 0).choose(-self, self)

    def __lt__(self, other: "Vector | float") -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered("<", self.value, _floats(other)))

    def __gt__(self, other: "Vector | float") -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(">", self.value, _floats(other)))

    def equals(self, other: "Vector") -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered("==", self.value, other.value))

    def is_nan(self) -> Mask:
        return Mask(self.builder, self.builder.fcmp_unordered("uno", self.value, self.value))

    def rounded_with_power(self) -> tuple["Vector", "Vector"]:
        """The nearest whole number n, and 2**n, for values from -126 to 127."""
        shifted = self + 1.5 * 2**23  # this pushes the fraction out, and leaves n in the low bits
        exponent = self.builder.add(self.builder.bitcast(shifted.value, _WORDS), _WORDS([127] * LANES))
        power = self.builder.bitcast(self.builder.shl(exponent, _WORDS([23] * LANES)), _FLOATS)
        return shifted - 1.5 * 2**23, Vector(self.builder, power)


class Pointer(_Value):
    """A place in memory. Offsets count floats, and `pointer[offset]` is the vector that starts there."""

    def __add__(self, offset: Int | int) -> "Pointer":
        return Pointer(self.builder, self.builder.gep(self.value, [_index(offset)]))

    def _as(self, kind: ir.Type) -> Any:
        return self.builder.bitcast(self.value, kind.as_pointer())

    def __getitem__(self, offset: Int | int) -> Vector:
        return Vector(self.builder, self.builder.load((self + offset)._as(_FLOATS), align=4))

    def __setitem__(self, offset: Int | int, vector: Vector | float) -> None:
        self.builder.store(_floats(vector), (self + offset)._as(_FLOATS), align=4)

    def broadcast(self, offset: Int | int) -> Vector:
        """One float, in every lane."""
        scalar = self.builder.load((self + offset).value)
        first = self.builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
        return Vector(self.builder, self.builder.shuffle_vector(first, first, _WORDS(None)))

    def entry(self, index: Int | int) -> Int:
        """An entry of the table of 64-bit integers that starts here."""
        return Int(self.builder, self.builder.load(self.builder.gep(self._as(_INDEX), [_index(index)])))

    def prefetch(self) -> None:
        """Start to bring this line into the cache. Any address is safe."""
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, [self._as(ir.IntType(8)), word(0), word(2), word(1)])


class Grid(NamedTuple):
    """Voxels in memory, whose rows and columns lie these many floats apart."""

    start: Pointer
    row: Int
    column: Int

    def at(self, row: Int, column: Int | int, lane: Int) -> Pointer:
        return self.start + (self.row * row + self.column * column + lane)


class Extent(NamedTuple):
    rows: Int
    columns: Int
    floats: Int  # of each voxel


class Register:
    """A vector that a run-time loop updates."""

    def __init__(self, initial: Vector) -> None:
        self._builder, self._slot = initial.builder, cgutils.alloca_once_value(initial.builder, initial.value)

    @property
    def value(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Vector) -> None:
        self._builder.store(new.value, self._slot)


@dataclass(frozen=True)
class Code:
    """The routine being written."""

    builder: ir.IRBuilder

    def zero(self) -> Vector:
        return Vector(self.builder, _floats(0))

    @contextlib.contextmanager
    def range(self, stop: Int, *, start: Int | int = 0, step: int = 1) -> Iterator[Int]:
        with cgutils.for_range_slice(self.builder, _index(start), stop.value, _INDEX(step)) as (index, _):
            yield Int(self.builder, index)

    @contextlib.contextmanager
    def over(self, size: Extent) -> Iterator[tuple[Int, Int, Int]]:
        """A loop over the place of each vector, as `Grid.at` takes it."""
        rows, columns, floats = size
        with self.range(rows) as row, self.range(columns) as column, self.range(floats, step=LANES) as lane:
            yield row, column, lane

    def unless_zero(self, flag: Int) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(self.builder.icmp_signed("!=", flag.value, _INDEX(0)))
