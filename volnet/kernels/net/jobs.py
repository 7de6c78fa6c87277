"""Small compiled routines, and the drivers that call them on every thread, over a record of integers.

A routine is specialised on a few constants, such as a tile size, and compiles in a fraction of a second.
A driver holds the loops around routines. It knows them only by address, so it compiles once for all.

Every address of data counts floats, not bytes, so that drivers add plain element offsets to it.
"""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from volnet.kernels.compiler import c_function, kernel
from volnet.kernels.net.vectors import LINE, Code, Int, Pointer

helper = extending.register_jitable(error_model="numpy", _nrt=False)
intrinsic: Any = extending.intrinsic  # its own annotations count the typing context as an argument

_INDEX = ir.IntType(64)
_writers: dict[str, tuple[Callable[..., None], tuple[Any, ...]]] = {}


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
            if kind is Int:
                return Int(builder, next(numbers))
            return kind(*map(read, kind.__annotations__.values()))

        write(Code(builder), *constants, *(read(parameter.annotation) for parameter in parameters))

    return types.none(name, arguments), generate


def routine(write: Callable[..., None]) -> Callable[..., int]:
    """Turn `write(code, *constants, *arguments)` into a function from constants to a routine's address.

    The arguments, each an `Int`, a `Pointer` or a named tuple of those, are what `call` passes.
    """

    @functools.cache  # which also keeps the machine code alive
    def compiled(*constants: Any) -> Any:
        name = "_".join(map(str, (write.__name__, *constants)))
        _writers[name] = write, constants

        def entry(arguments: Any) -> None:
            _write_body(name, arguments)  # captures only a string, so it can be cached on disk

        entry.__qualname__ = entry.__name__ = name
        return c_function(entry, types.void(types.CPointer(types.int64)))

    return lambda *constants: compiled(*constants).address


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


@helper
def grid(view: Any, place: tuple[int, ...], y_gap: int = 1, x_gap: int = 1) -> tuple[int, int, int]:
    """The voxels of a slice from `place` = (n, z, y, x) on, as a routine's `Grid`."""
    n, z, y, x = place
    start = view.address + n * view.batch_step + z * view.z_step + y * view.y_step + x * view.x_step
    return start, view.y_step * y_gap, view.x_step * x_gap


def record_type(kind: type) -> np.dtype:
    """The record that holds a named tuple of integers and of other such tuples."""
    fields = kind.__annotations__.items()
    return np.dtype([(name, np.int64 if field is int else record_type(field)) for name, field in fields])


def aligned_floats(count: int) -> np.ndarray:
    """Uninitialised floats that start on a cache line."""
    spare = np.empty(count + LINE, np.float32)
    first = -address_of(spare) % LINE
    return spare[first : first + count]


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data // 4


def staggered(floats: int) -> int:
    """A stride of an odd number of cache lines, so that rows this far apart do not evict each other."""
    return (-(-floats // LINE) | 1) * LINE


class Worker(NamedTuple):
    """What one thread knows of itself."""

    thread: int
    threads: int
    scratch: int  # its own memory
    counter: int  # shared by all, for `take`
    item: int  # the piece of work that it took last


@intrinsic
def _count_up(typing: Any, counter: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        place = builder.inttoptr(values[0], values[0].type.as_pointer())
        return builder.atomic_rmw("add", place, values[0].type(1), "monotonic")

    return types.int64(types.int64), generate


@helper
def take(worker: Any, pieces: int) -> bool:
    """Take the next piece of work, if one is left. So a thread that is held up does fewer."""
    worker.item = _count_up(worker.counter)
    return worker.item < pieces


@intrinsic
def _enter(typing: Any, entry: Any, job: Any, worker: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [values[0].type] * 2)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.none(types.int64, types.int64, types.int64), generate


@kernel(parallel=True)
def _run_on_threads(entry: int, job: int, workers: int, worker_bytes: int, count: int) -> None:
    for index in numba.prange(count):
        _enter(entry, job, workers + np.int64(index) * worker_bytes)


class Driver:
    """`function(job, worker)`, compiled on first use. It gets both named tuples as records."""

    _scratch = aligned_floats(0)  # shared by all drivers, which run one at a time
    _turn = threading.Lock()

    def __init__(self, function: Callable[[Any, Any], None]) -> None:
        self._function = function

    @functools.cache  # noqa: B019 (drivers live as long as their module)
    def _compile(self, job_kind: type) -> tuple[Any, np.dtype, np.dtype]:
        records = record_type(job_kind), record_type(Worker)
        return c_function(self._function, types.void(*map(numba.from_dtype, records))), *records

    def __call__(self, job: tuple[Any, ...], *, scratch: int = 0) -> None:
        """Run the job, with `scratch` floats for each thread."""
        count, scratch, counter = numba.get_num_threads(), staggered(scratch), np.zeros(1, np.int64)
        with self._turn:
            compiled, job_record, worker_record = self._compile(type(job))
            if Driver._scratch.size < count * scratch:
                Driver._scratch = aligned_floats(count * scratch)
            start, shared = address_of(Driver._scratch), counter.ctypes.data
            each = [(thread, count, start + thread * scratch, shared, 0) for thread in range(count)]
            jobs, workers = np.array([job], job_record), np.array(each, worker_record)
            _run_on_threads(compiled.address, jobs.ctypes.data, workers.ctypes.data, workers.itemsize, count)
