"""Kernels that run on every thread, the routines that they call, and the records of integers that both get.

Each is specialised on a few constants, such as a tile size. A kernel knows its routines only by address,
so each compiles once, whatever it is combined with.

Every address of data counts floats, not bytes, so that plain element offsets add to it.
"""

import functools
import inspect
import itertools
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from volnet.kernels.net import threads
from volnet.kernels.net.integers import INDEX, Int
from volnet.kernels.net.native import machine_code
from volnet.kernels.net.vectors import LINE, Code, Grid, Pointer

Writer = Callable[..., None]
Place = tuple[Int | int, ...]  # n, z, y, x


def write_module(write: Writer, constants: tuple[Any, ...], direct: int, symbol: str) -> ir.Module:
    """A function of a table of integers, and of `direct` more that come first in `write`'s arguments."""
    kind = ir.FunctionType(ir.VoidType(), [INDEX.as_pointer(), *[INDEX] * direct])
    function = ir.Function(ir.Module(), kind, symbol)
    builder, (table, *given) = ir.IRBuilder(function.append_basic_block()), function.args
    listed = (builder.load(builder.gep(table, [INDEX(position)])) for position in itertools.count())
    code, numbers = Code(builder), (Int(builder, each) for each in itertools.chain(given, listed))

    def read(kind: Any) -> Any:
        if kind in (Pointer, Int, int):
            return code.pointer(next(numbers)) if kind is Pointer else next(numbers)
        return kind(*map(read, kind.__annotations__.values()))

    parameters = list(inspect.signature(write).parameters.values())[1 + len(constants) :]
    write(code, *constants, *(read(parameter.annotation) for parameter in parameters))
    builder.ret_void()
    return function.module


def compiled(write: Writer, constants: tuple[Any, ...], direct: int) -> int:
    name = f"{write.__module__}.{write.__name__}{constants}"
    return machine_code(name, functools.partial(write_module, write, constants, direct))


def routine(write: Writer) -> Callable[..., int]:
    """Turn `write(code, *constants, *arguments)` into a function from constants to an address for `call`.

    An argument is an `Int`, a `Pointer` or a named tuple of those. A field that is declared `int`, because
    a planner fills it, arrives as an `Int`.
    """
    return functools.cache(lambda *constants: compiled(write, constants, 0))


def packed(*arguments: Any) -> "array[int]":
    """Integers and nested tuples of them, as a kernel's table. A constant part can be packed once."""
    table = array("q")
    for each in arguments:
        if type(each) in (View, array):
            table.extend(each)
        elif isinstance(each, tuple):
            table += packed(*each)
        else:
            table.append(each)
    return table


def parallel(write: Writer) -> Callable[..., Callable[..., None]]:
    """Like `routine`, for `write(code, *constants, piece, scratch, *arguments)`.

    `kernel(*constants)(pieces, *arguments, scratch=floats)` runs it for each piece, on any thread.
    """

    @functools.cache
    def specialised(*constants: Any) -> Callable[..., None]:
        entry = compiled(write, constants, 2)

        def run(pieces: int, *arguments: Any, scratch: int = 0) -> None:
            threads.run_pieces(entry, packed(*arguments), pieces, scratch)

        return run

    return specialised


class View(NamedTuple):
    """A channels-last volume in memory, counted in floats. Each voxel's last vector may be read whole."""

    address: int = 0
    batch: int = 0
    depth: int = 0
    height: int = 0
    width: int = 0
    batch_step: int = 0
    z_step: int = 0
    y_step: int = 0
    x_step: int = 0

    @property
    def rows(self) -> int:
        return self.batch * self.depth * self.height

    def row_start(self, row: Int) -> Place:
        plane = row // self.height
        return plane // self.depth, plane % self.depth, row % self.height, 0

    def at(self, place: Place) -> Any:
        """The address of a voxel."""
        n, z, y, x = place
        return self.address + n * self.batch_step + z * self.z_step + y * self.y_step + x * self.x_step


def grid(code: Code, view: View, place: Place, y_gap: Int | int = 1, x_gap: Int | int = 1) -> Grid:
    """The voxels of a slice from `place` on."""
    steps = map(code.integer, (view.y_step * y_gap, view.x_step * x_gap))
    return Grid(code.pointer(view.at(place)), *steps)


class Rows(NamedTuple):
    """Cuts the rows of a volume into pieces of work."""

    total: int
    each: int

    @property
    def pieces(self) -> int:
        return -(-self.total // self.each)

    def of(self, code: Code, piece: Int) -> Any:
        """A loop over a piece's rows."""
        return code.range(code.min((piece + 1) * self.each, self.total), start=piece * self.each)


def cut_rows(total: int, pieces_per_thread: int = 16, *, least: int = 1) -> Rows:
    """A piece has at `least` so many rows, unless a thread would be left without any."""
    share = -(-total // threads.thread_count())
    return Rows(total, max(-(-share // pieces_per_thread), min(least, share), 1))


def aligned_floats(count: int) -> np.ndarray:
    """Uninitialised floats that start on a cache line."""
    spare = np.empty(count + LINE, np.float32)
    first = -address_of(spare) % LINE
    return spare[first : first + count]


def address_of(values: np.ndarray) -> int:
    return values.ctypes.data // 4


def staggered(floats: int) -> int:
    """A stride of an odd number of cache lines, so that rows this far apart do not evict each other."""
    return (-(-floats // LINE) | 1) * LINE
