"""Integers and truth values whose operators write LLVM instructions."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

INDEX = ir.IntType(64)


@dataclass(frozen=True)
class Value:
    builder: ir.IRBuilder
    value: Any

    def __bool__(self) -> bool:
        raise TypeError("This is known only at run time. Use `code.when` or `code.choose`.")


def index(operand: "Int | int") -> Any:
    return operand.value if isinstance(operand, Int) else INDEX(int(operand))


class Flag(Value):
    def __invert__(self) -> "Flag":
        return Flag(self.builder, self.builder.not_(self.value))

    def __and__(self, other: "Flag") -> "Flag":
        return Flag(self.builder, self.builder.and_(self.value, other.value))


class Int(Value):
    """64 bits with a sign. `//` and `%` hold only where neither side is negative."""

    def _apply(self, operation: str, left: "Int | int", right: "Int | int") -> "Int":
        return Int(self.builder, getattr(self.builder, operation)(index(left), index(right)))

    def _compare(self, relation: str, other: "Int | int") -> Flag:
        return Flag(self.builder, self.builder.icmp_signed(relation, self.value, index(other)))

    def __add__(self, other: "Int | int") -> "Int":
        return self._apply("add", self, other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._apply("sub", self, other)

    def __rsub__(self, other: int) -> "Int":
        return self._apply("sub", other, self)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._apply("mul", self, other)

    def __floordiv__(self, other: "Int | int") -> "Int":
        return self._apply("udiv", self, other)

    def __mod__(self, other: "Int | int") -> "Int":
        return self._apply("urem", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: "Int | int") -> Flag:
        return self._compare("<", other)

    def __le__(self, other: "Int | int") -> Flag:
        return self._compare("<=", other)

    def __gt__(self, other: "Int | int") -> Flag:
        return self._compare(">", other)

    def __ge__(self, other: "Int | int") -> Flag:
        return self._compare(">=", other)

    def equals(self, other: "Int | int") -> Flag:
        return self._compare("==", other)

    def within(self, size: "Int | int") -> Flag:
        """`0 <= self < size`."""
        return Flag(self.builder, self.builder.icmp_unsigned("<", self.value, index(size)))
