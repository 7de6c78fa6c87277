"""The threads that share a kernel's pieces of work.

The caller posts a job on a board and starts on its pieces. Workers take pieces while any are left, so one
that is held up does fewer, and the caller waits only for pieces that were begun. An OpenMP region would
wait for every thread, which beside a busy process is slower than one thread alone. Whoever has nothing to
do spins for a moment, since the next job usually follows at once, and then sleeps.

Each thread starts at the front of its own range of the pieces, and then takes from the back of the others'.
So from layer to layer it mostly meets the same part of a volume, which is still in its own caches: writing
to memory that a distant core has read takes several times as long.
"""

import contextlib
import ctypes
import functools
import os
import platform
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from volnet.kernels.net.integers import INDEX, Flag, Int, index
from volnet.kernels.net.native import machine_code
from volnet.kernels.net.vectors import Code, Register

SPIN_SECONDS = 1e-4  # for each worker up to ten, since they wake one after the other
_HUGE_PAGE = 2**19  # floats. In one, the scratch memory spreads evenly over the cache's sets.

_APART = 16  # integers that keep two of them from sharing a cache line

# The board's entries. The first two change with every piece.
_TICKETS, _UNFINISHED = 0, _APART  # threads * 2**32 + pieces not yet taken; pieces not yet finished
_ENTRY, _ARGUMENTS, _PIECES, _THREADS, _SCRATCH, _SCRATCH_STEP, _WHICH_CORE, _CORE, _RESTING = range(32, 41)
_RANGES = 48  # from here on, for each thread: the front of its range * 2**32 + the back
MOST_THREADS = 1024


class _Board:
    """Writes the instructions that read and change the board."""

    def __init__(self, code: Code, start: Any) -> None:
        self.code, self.builder, self._start = code, code.builder, start

    def _place(self, entry: Int | int) -> Any:
        return self.builder.gep(self._start, [index(entry)])

    def __getitem__(self, entry: Int | int) -> Int:
        return Int(self.builder, self.builder.load_atomic(self._place(entry), "acquire", 8))

    def __setitem__(self, entry: Int | int, value: Int) -> None:
        self.builder.store_atomic(value.value, self._place(entry), "release", 8)

    def _replaced(self, entry: Int | int, old: Int, new: Int) -> Flag:
        swap = self.builder.cmpxchg(self._place(entry), old.value, new.value, "acq_rel", "acquire")
        return Flag(self.builder, self.builder.extract_value(swap, 1))

    def _call(self, function: Int, result: ir.Type, *arguments: Int) -> Any:
        kind = ir.FunctionType(result, [INDEX] * len(arguments)).as_pointer()
        return self.builder.call(self.builder.inttoptr(function.value, kind), [*map(index, arguments)])

    def _mark(self) -> Callable[[], object]:
        """Returns a function that jumps back to here."""
        self.builder.branch(here := self.builder.append_basic_block())
        self.builder.position_at_end(here)
        return lambda: self.builder.branch(here)

    @contextlib.contextmanager
    def core(self) -> Iterator[Int]:
        """The core that runs this thread. The block is skipped where that cannot be told."""
        with self.code.when((ask := self[_WHICH_CORE]) > 0):
            yield Int(self.builder, self.builder.sext(self._call(ask, ir.IntType(32)), INDEX))

    def _take_piece(self, thread: Int) -> Int:
        """For the holder of a ticket, one is always left."""
        owner, again = Register(thread), self._mark()
        own, entry = owner.value.equals(thread), _RANGES + owner.value * _APART
        front, back = (ends := self[entry]) // 2**32, ends % 2**32
        with self.code.when(front >= back):
            owner.value = (owner.value + 1) % self[_THREADS]
            again()
        with self.code.when(~self._replaced(entry, ends, ends + self.code.choose(own, 2**32, -1))):
            again()
        return self.code.choose(own, front, back - 1)

    @contextlib.contextmanager
    def working(self, thread: Int, turns: Int) -> Iterator[None]:
        """Work on pieces until none has come for `turns` turns. The block runs before each turn.

        The job is read only with a ticket in hand, when the caller can no longer replace it.
        """
        again = self._mark()
        with self.code.range(turns):
            yield
            tickets = self[_TICKETS]
            with self.code.when((tickets % 2**32 > 0) & (thread < tickets // 2**32)):
                with self.code.when(self._replaced(_TICKETS, tickets, tickets - 1)):
                    piece, scratch = self._take_piece(thread), self[_SCRATCH] + thread * self[_SCRATCH_STEP]
                    self._call(self[_ENTRY], ir.VoidType(), self[_ARGUMENTS], piece, scratch)
                    self.builder.atomic_rmw("sub", self._place(_UNFINISHED), INDEX(1), "release")
                again()
            if platform.machine().lower() in ("x86_64", "amd64"):  # make way for the core's other thread
                kind = ir.FunctionType(ir.VoidType(), [])
                self.builder.call(self.builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=kind), [])


def _native(write: Callable[[Code, _Board, Int, Int], None]) -> Callable[[int, int, int], int]:
    """`write` as a function of the board, a thread's number and the turns to spin. It frees the GIL."""

    def module(symbol: str) -> ir.Module:
        function = ir.Function(
            ir.Module(), ir.FunctionType(INDEX, [INDEX.as_pointer(), INDEX, INDEX]), symbol
        )
        code, (start, *numbers) = Code(ir.IRBuilder(function.append_basic_block())), function.args
        write(code, _Board(code, start), *(Int(code.builder, number) for number in numbers))
        code.builder.ret(INDEX(0))
        return function.module

    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(machine_code(write.__name__, module))


def _finish(code: Code, board: _Board, thread: Int, turns: Int) -> None:
    """Returns 1 once the job is done."""
    with board.working(thread, turns), code.when(board[_UNFINISHED] <= 0):
        code.builder.ret(INDEX(1))


def _post(code: Code, board: _Board, thread: Int, turns: Int) -> None:
    pieces, threads = board[_PIECES], board[_THREADS]
    with board.core() as core:
        board[_CORE] = core
    with code.range(threads) as owner:
        board[_RANGES + owner * _APART] = owner * pieces // threads * 2**32 + (owner + 1) * pieces // threads
    board[_UNFINISHED] = pieces
    board[_TICKETS] = threads * 2**32 + pieces
    _finish(code, board, thread, turns)


def _serve(code: Code, board: _Board, thread: Int, turns: Int) -> None:
    """Returns 1 if this worker finds itself on the caller's core."""
    with board.working(thread, turns):
        with code.when(board[_RESTING] > 0):
            code.builder.ret(INDEX(0))
        with board.core() as core, code.when(core.equals(board[_CORE])):
            code.builder.ret(INDEX(1))


def _leave(core: int) -> bool:
    """Move this thread off a core, without pinning it.

    Where every core is busy, Linux wakes a worker beside the caller, and the two take turns there.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # there is no other core
            allowed = os.sched_getaffinity(0)
            os.sched_setaffinity(0, allowed - {core})
            os.sched_setaffinity(0, allowed)
            return True
    return False


class _Pool:
    def __init__(self) -> None:
        self._post, self._finish, self._serve = map(_native, (_post, _finish, _serve))
        self._board = array("q", [0] * (_RANGES + MOST_THREADS * _APART))
        self._scratch = np.empty(0, np.float32)
        self._address = self._board.buffer_info()[0]
        self._alarms: list[threading.Lock] = []
        self._turn = threading.Lock()
        self._cores = self._which_core = 0
        if sys.platform == "linux":
            self._cores = len(os.sched_getaffinity(0))
            self._which_core = ctypes.cast(ctypes.CDLL(None).sched_getcpu, ctypes.c_void_p).value or 0
        self._turns = max(round(1000 * SPIN_SECONDS / min(self._seconds_to_spin(1000) for _ in range(5))), 4)

    def _seconds_to_spin(self, turns: int) -> float:
        start = time.perf_counter()
        self._serve(self._address, 1, turns)
        return max(time.perf_counter() - start, 1e-7)

    def _work(self, thread: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            turns = self._turns * min(len(self._alarms), 10)
            while self._serve(self._address, thread, turns) and _leave(self._board[_CORE]):
                pass

    def _wake(self, workers: int) -> None:
        while len(self._alarms) < workers:
            self._alarms.append(alarm := threading.Lock())
            threading.Thread(target=self._work, args=(len(self._alarms), alarm), daemon=True).start()
        for alarm in self._alarms[:workers]:
            if alarm.locked():
                alarm.release()

    def rest(self) -> None:
        self._board[_RESTING] = 1

    def _make_room(self, floats: int, threads: int) -> None:
        """Each thread keeps its place, far from the next: a core prefetches several strides past its data."""
        pages = -(-(floats + min(2 * floats, 4 * _HUGE_PAGE)) // _HUGE_PAGE)
        step = max(self._board[_SCRATCH_STEP], pages * _HUGE_PAGE)
        if step > self._board[_SCRATCH_STEP] or self._scratch.size < threads * step + _HUGE_PAGE:
            self._scratch = np.empty(threads * step + _HUGE_PAGE, np.float32)
            self._board[_SCRATCH_STEP] = step
            self._board[_SCRATCH] = -(-self._scratch.ctypes.data // (4 * _HUGE_PAGE)) * _HUGE_PAGE

    def run(self, entry: int, arguments: "array[int]", pieces: int, scratch: int, threads: int) -> None:
        board = self._board
        with self._turn:
            self._make_room(scratch, threads)
            board[_ENTRY], board[_ARGUMENTS] = entry, arguments.buffer_info()[0]
            board[_PIECES], board[_THREADS], board[_RESTING] = pieces, threads, 0
            board[_WHICH_CORE] = self._which_core if threads <= self._cores else 0
            self._wake(threads - 1)
            done = 0
            try:
                done = self._post(self._address, 0, self._turns)
                while not done:
                    time.sleep(SPIN_SECONDS / 4)
                    done = self._finish(self._address, 0, self._turns // 4)
            finally:  # even after Ctrl-C, since the job's memory is about to be freed
                while not done:
                    done = self._finish(self._address, 0, self._turns)


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of its parent's threads

_threads = 1


def set_threads(count: int) -> None:
    global _threads
    _threads = min(count, MOST_THREADS)


def thread_count() -> int:
    return _threads


def rest() -> None:
    """No job follows soon. The workers sleep at once, so that other threads find idle cores."""
    _pool().rest()


def run_pieces(entry: int, arguments: "array[int]", pieces: int, scratch: int) -> None:
    """Call `entry(arguments, piece, scratch)` for each piece, with `scratch` floats for each thread."""
    if pieces > 0:
        _pool().run(entry, arguments, pieces, scratch, min(_threads, pieces))
