"""Vectors, pointers, loops and branches that write LLVM instructions.

An auto-vectoriser will not hold a block of sums in registers, so the kernels are written with explicit
vectors. The functions that use these types run once, while a routine compiles: a Python loop in them
unrolls, and `with code.range(...)` is a loop at run time.
"""

import contextlib
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from llvmlite import ir

from volnet.kernels.net.integers import INDEX, Flag, Int, Value, index
from volnet.kernels.processor import cpu_features


def vector_unit(machine: str, features: frozenset[str]) -> tuple[int, int]:
    """The floats in a vector register, and the number of such registers."""
    if machine.lower() in ("arm64", "aarch64"):
        return 4, 32
    if "avx512f" in features:
        return 16, 32
    return (8, 16) if "avx" in features else (4, 16)


LANES, REGISTERS = vector_unit(platform.machine(), cpu_features())
LINE = 16  # floats in a cache line

_FLOAT = ir.FloatType()
_FLOATS = ir.VectorType(_FLOAT, LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_FUSE = ["contract"]  # lets a product and a sum become one instruction; nothing is reordered


def padded(channels: int) -> int:
    """A channel count rounded up to whole vectors."""
    return -(-channels // LANES) * LANES


class Mask(Value):
    """One truth value per lane."""

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.builder, self.builder.or_(self.value, other.value))

    def choose(self, yes: "Vector | float", no: "Vector | float") -> "Vector":
        return Vector(self.builder, self.builder.select(self.value, _floats(yes), _floats(no)))


def _floats(operand: "Vector | float") -> Any:
    return operand.value if isinstance(operand, Vector) else _FLOATS([float(operand)] * LANES)


class Vector(Value):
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


class Pointer(Value):
    """A place in memory. Offsets count floats, and `pointer[offset]` is the vector that starts there."""

    def __add__(self, offset: Int | int) -> "Pointer":
        return Pointer(self.builder, self.builder.gep(self.value, [index(offset)]))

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

    def gather(self, offsets: Sequence[Int]) -> Vector:
        """A float from each offset, for the first lanes."""
        vector = _FLOATS(None)
        for lane, offset in enumerate(offsets):
            vector = self.builder.insert_element(
                vector, self.builder.load((self + offset).value), INDEX(lane)
            )
        return Vector(self.builder, vector)

    def scatter(self, offsets: Sequence[Int], vector: Vector) -> None:
        """The first lanes, each to its offset. Where offsets repeat, the earliest lane stays."""
        for lane, offset in reversed(list(enumerate(offsets))):
            self.builder.store(self.builder.extract_element(vector.value, INDEX(lane)), (self + offset).value)

    def entry(self, position: Int | int) -> Int:
        """An entry of the table of 64-bit integers that starts here."""
        return Int(self.builder, self.builder.load(self.builder.gep(self._as(INDEX), [index(position)])))

    def set_entry(self, position: Int | int, value: Int | int) -> None:
        self.builder.store(index(value), self.builder.gep(self._as(INDEX), [index(position)]))

    def prefetch(self) -> None:
        """Start to bring this line into the cache. Any address is safe."""
        word, place = ir.IntType(32), self._as(ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [place.type, word, word, word])
        function = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.builder.call(function, [place, word(0), word(2), word(1)])

    @property
    def address(self) -> Int:
        return Int(self.builder, self.builder.ptrtoint(self.value, INDEX)) // 4


class Grid(NamedTuple):
    """Voxels in memory, whose rows and columns lie these many floats apart."""

    start: Pointer
    row: Int
    column: Int

    def at(self, row: Int | int, column: Int | int, lane: Int | int) -> Pointer:
        return self.start + (self.row * row + self.column * column + lane)


class Extent(NamedTuple):
    rows: Int
    columns: Int
    floats: Int  # of each voxel


_V = TypeVar("_V", bound=Value)


class Register(Generic[_V]):
    """A value that a run-time loop or branch updates."""

    def __init__(self, initial: _V) -> None:
        self._builder, self._kind = initial.builder, type(initial)
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.value.type)
        self.value = initial

    @property
    def value(self) -> _V:
        return self._kind(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: _V) -> None:
        self._builder.store(new.value, self._slot)


def _leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    for each in arguments:
        yield from _leaves(each) if isinstance(each, tuple) else [each]


@dataclass(frozen=True)
class Code:
    """The routine being written."""

    builder: ir.IRBuilder

    def zero(self) -> Vector:
        return Vector(self.builder, _floats(0))

    def integer(self, number: Int | int) -> Int:
        return Int(self.builder, index(number))

    def pointer(self, address: Int | int) -> Pointer:
        return Pointer(self.builder, self.builder.inttoptr(index(address * 4), _FLOAT.as_pointer()))

    def choose(self, flag: Flag | bool, yes: Int | int, no: Int | int) -> Int:
        assert isinstance(flag, Flag)
        return Int(self.builder, self.builder.select(flag.value, index(yes), index(no)))

    def min(self, first: Int | int, second: Int | int) -> Int:
        return self.choose(first < second, first, second)

    def max(self, first: Int | int, second: Int | int) -> Int:
        return self.choose(first > second, first, second)

    def when(self, flag: Flag | bool) -> contextlib.AbstractContextManager[Any]:
        assert isinstance(flag, Flag)
        return self.builder.if_then(flag.value)

    def either(self, flag: Flag | bool) -> contextlib.AbstractContextManager[Any]:
        """`with code.either(flag) as (yes, no)`, and then `with yes` and `with no`."""
        assert isinstance(flag, Flag)
        return self.builder.if_else(flag.value)

    @contextlib.contextmanager
    def range(self, stop: Int | int, *, start: Int | int = 0, step: Int | int = 1) -> Iterator[Int]:
        counter = Register(self.integer(start))
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        now = counter.value
        self.builder.cbranch((now < stop).value, body, end)
        self.builder.position_at_end(body)
        yield now
        counter.value = Int(self.builder, self.builder.add(now.value, index(step), flags=["nsw"]))
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def over(self, size: Extent) -> Iterator[tuple[Int, Int, Int]]:
        """A loop over the place of each vector, as `Grid.at` takes it."""
        rows, columns, floats = size
        with self.range(rows) as row, self.range(columns) as column, self.range(floats, step=LANES) as lane:
            yield row, column, lane

    def call(self, routine: Int | int, *arguments: Any) -> None:
        """Run the routine at an address. A `Pointer` may be given as its address."""
        numbers = [each.address if isinstance(each, Pointer) else each for each in _leaves(arguments)]
        with self.builder.goto_entry_block():
            block = self.builder.alloca(INDEX, len(numbers))
        for position, number in enumerate(numbers):
            self.builder.store(index(number), self.builder.gep(block, [INDEX(position)]))
        kind = ir.FunctionType(ir.VoidType(), [block.type])
        self.builder.call(self.builder.inttoptr(index(routine), kind.as_pointer()), [block])
