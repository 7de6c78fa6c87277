"""Small compiled routines that the drivers call through their addresses.

A routine is specialised on a few constants, such as a tile size, and compiles in a fraction of a second.
A driver holds the loops around routines. It knows them only by address, so it compiles once for all.

Every address of data counts floats, not bytes, so that drivers add plain element offsets to it.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from volnet.kernels.compiler import c_function
from volnet.kernels.net.vectors import Code, Int, Pointer

intrinsic: Any = extending.intrinsic  # its own annotations count the typing context as an argument

_INDEX = ir.IntType(64)
_writers: dict[str, tuple[Callable[..., None], tuple[Any, ...]]] = {}
_compiled: list[Any] = []  # keeps the machine code alive


@intrinsic(prefer_literal=True)
def _write_body(typing: Any, name: Any, arguments: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    write, constants = _writers[name.literal_value]
    parameters = list(inspect.signature(write).parameters.values())[1 + len(constants) :]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        numbers = (builder.load(builder.gep(values[1], [_INDEX(position)])) for position in itertools.count())

        def read(kind: Any) -> Any:
            if kind is Pointer:
                address = builder.mul(next(numbers), _INDEX(4))
                return Pointer(builder, builder.inttoptr(address, ir.FloatType().as_pointer()))
            return (
                Int(builder, next(numbers))
                if kind is Int
                else kind(*map(read, kind.__annotations__.values()))
            )

        write(Code(builder), *constants, *(read(parameter.annotation) for parameter in parameters))

    return types.none(name, arguments), generate


def routine(write: Callable[..., None]) -> Callable[..., int]:
    """Turn `write(code, *constants, *arguments)` into a function from constants to a routine's address.

    The arguments, each an `Int`, a `Pointer` or a named tuple of those, are what `call` passes.
    """

    @functools.cache
    @functools.wraps(write)
    def address(*constants: Any) -> int:
        name = "_".join(map(str, (write.__name__, *constants)))
        _writers[name] = write, constants

        def entry(arguments: Any) -> None:
            _write_body(name, arguments)  # captures only a string, so it can be cached on disk

        entry.__qualname__ = entry.__name__ = name
        compiled = c_function(entry, types.void(types.CPointer(types.int64)))
        _compiled.append(compiled)
        return compiled.address

    return address


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Inside a driver: run the routine at `address` on a tuple of integers."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        block = cgutils.alloca_once(builder, _INDEX, size=len(arguments))
        for position, value in enumerate(cgutils.unpack_tuple(builder, values[1])):
            number = context.cast(builder, value, arguments[position], types.int64)
            builder.store(number, builder.gep(block, [_INDEX(position)]))
        kind = ir.FunctionType(ir.VoidType(), [block.type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [block])

    return types.none(types.int64, arguments), generate
