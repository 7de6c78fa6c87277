"""How the graph kernels are compiled and shared among threads.

Each kernel is serial, releases the interpreter's lock and works on a part of the volume. That compiles
several times faster than a parallel loop, and lets any thread call it, a training loader's too.
"""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from volnet.kernels.compiler import kernel
from volnet.machine import usable_cores

T = TypeVar("T")

# Callers allocate every array, so kernels need no reference counts, which would cost more than a `find`.
loop = kernel(_nrt=False, no_cfunc_wrapper=True)
# A step is called by kernels only, and is compiled into them.
step = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
# An index that cannot be negative needs no wrapping around, which would keep a loop from using vectors.
at: Any = np.uint64

PART_SIZE = 2**18  # the least work that is worth a thread

_threads: ContextVar[int | None] = ContextVar("threads", default=None)


@contextlib.contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Run the kernels called inside on this many threads. None changes nothing."""
    before = _threads.get()
    _threads.set(threads or before or usable_cores())
    try:
        yield
    finally:
        _threads.set(before)  # not by a token, since a worker's job may be closed in another thread


def thread_count() -> int:
    return _threads.get() or usable_cores()


def parts(count: int, weight: int = 1) -> list[tuple[int, int]]:
    """Cut `count` items, each of `weight` units of work, into one range for each thread."""
    number = max(1, min(thread_count(), count, count * weight // PART_SIZE))
    return list(itertools.pairwise(count * i // number for i in range(number + 1)))


def row_parts(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Ranges of the rows of a volume, where row `z * height + y` holds the voxels `[z, y, :]`."""
    depth, height, width = shape[-3:]
    return parts(depth * height, width)


def run(function: Callable[..., T], calls: Iterable[tuple[Any, ...]], *shared: Any) -> list[T]:
    """`function(*shared, *call)` for each call, side by side."""
    calls = list(calls)
    workers = min(len(calls), thread_count())
    if workers <= 1:
        return [function(*shared, *call) for call in calls]

    results: list[Any] = [None] * len(calls)
    left = iter(range(len(calls)))

    def work() -> None:
        with using_threads(1):
            for index in left:
                results[index] = function(*shared, *calls[index])

    # This thread works too, since another can take as long to wake as a small kernel to run.
    helpers = [_pool(workers - 1, os.getpid()).submit(work) for _ in range(workers - 1)]
    try:
        work()
    finally:
        collections.deque(left, 0)  # after a failure, nothing more is begun
        started = [each for each in helpers if not each.cancel()]
        wait(started)  # for all, so that none still writes when a failure is raised
    for each in started:
        each.result()
    return results


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Starting threads takes as long as a small kernel. A forked process has none, so it gets its own."""
    return ThreadPoolExecutor(workers, "volnet-kernels")
