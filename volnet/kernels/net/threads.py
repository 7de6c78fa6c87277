"""The threads that share a kernel's pieces of work.

The caller posts a job on a board and starts on its pieces. Workers take pieces while any are left, so one
that is held up does fewer, and the caller waits only for pieces that were begun. An OpenMP region would
wait for every thread, which beside a busy process is slower than one thread alone. Whoever has nothing to
do spins for a moment, since the next job usually follows at once, and then sleeps.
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
from volnet.kernels.net.vectors import Code

SPIN_SECONDS = 3e-4
_HUGE_PAGE = 2**19  # floats. In one, the scratch memory spreads evenly over the cache's sets.

# The board's entries. The first two change with every piece, and have cache lines of their own.
_TICKET, _UNFINISHED = 0, 16  # threads * 2**32 + pieces not yet taken; pieces not yet finished
_ENTRY, _ARGUMENTS, _PIECES, _THREADS, _SCRATCH, _SCRATCH_STEP, _WHICH_CORE, _CORE = range(32, 40)


class _Board:
    """Writes the instructions that read and change the board."""

    def __init__(self, code: Code, start: Any) -> None:
        self.code, self.builder, self._start = code, code.builder, start

    def _place(self, entry: int) -> Any:
        return self.builder.gep(self._start, [INDEX(entry)])

    def __getitem__(self, entry: int) -> Int:
        return Int(self.builder, self.builder.load_atomic(self._place(entry), "acquire", 8))

    def __setitem__(self, entry: int, value: Int) -> None:
        self.builder.store_atomic(value.value, self._place(entry), "release", 8)

    def _call(self, function: Int, result: ir.Type, *arguments: Int) -> Any:
        kind = ir.FunctionType(result, [INDEX] * len(arguments)).as_pointer()
        return self.builder.call(self.builder.inttoptr(function.value, kind), [*map(index, arguments)])

    @contextlib.contextmanager
    def core(self) -> Iterator[Int]:
        """The core that runs this thread. The block is skipped where that cannot be told."""
        with self.code.when((ask := self[_WHICH_CORE]) > 0):
            yield Int(self.builder, self.builder.sext(self._call(ask, ir.IntType(32)), INDEX))

    def work_on_a_piece(self, thread: Int, then: Callable[[], object]) -> None:
        """The job is read after a piece is taken, when the caller can no longer replace it."""
        ticket = self[_TICKET]
        with self.code.when((ticket % 2**32 > 0) & (thread < ticket // 2**32)):
            swap = self.builder.cmpxchg(
                self._place(_TICKET), ticket.value, index(ticket - 1), "acq_rel", "acquire"
            )
            with self.code.when(Flag(self.builder, self.builder.extract_value(swap, 1))):
                piece, scratch = self[_PIECES] - ticket % 2**32, self[_SCRATCH] + thread * self[_SCRATCH_STEP]
                self._call(self[_ENTRY], ir.VoidType(), self[_ARGUMENTS], piece, scratch)
                self.builder.atomic_rmw("sub", self._place(_UNFINISHED), INDEX(1), "release")
            then()

    def pause(self) -> None:
        """Leave the core's units to its other hardware thread."""
        if platform.machine().lower() in ("x86_64", "amd64"):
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


def _spin(code: Code, board: _Board, thread: Int, turns: Int, stop_if: Callable[[], None]) -> None:
    """Work on pieces, until `stop_if` returns or none has come for `turns` turns."""
    again = code.builder.append_basic_block()
    code.builder.branch(again)
    code.builder.position_at_end(again)
    with code.range(turns):
        stop_if()
        board.work_on_a_piece(thread, then=lambda: code.builder.branch(again))
        board.pause()


def _finish(code: Code, board: _Board, thread: Int, turns: Int) -> None:
    """Returns 1 once the job is done."""

    def stop_if() -> None:
        with code.when(board[_UNFINISHED] <= 0):
            code.builder.ret(INDEX(1))

    _spin(code, board, thread, turns, stop_if)


def _post(code: Code, board: _Board, thread: Int, turns: Int) -> None:
    with board.core() as core:
        board[_CORE] = core
    board[_UNFINISHED] = board[_PIECES]
    board[_TICKET] = board[_THREADS] * 2**32 + board[_PIECES]
    _finish(code, board, thread, turns)


def _serve(code: Code, board: _Board, thread: Int, turns: Int) -> None:
    """Returns 1 if this worker finds itself on the caller's core."""

    def stop_if() -> None:
        with board.core() as core, code.when(core.equals(board[_CORE])):
            code.builder.ret(INDEX(1))

    _spin(code, board, thread, turns, stop_if)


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
        self._board, self._scratch = array("q", [0] * 48), np.empty(0, np.float32)
        self._address, self._room = self._board.buffer_info()[0], 0
        self._alarms: list[threading.Lock] = []
        self._turn = threading.Lock()
        self._cores = self._which_core = 0
        if sys.platform == "linux":
            self._cores = len(os.sched_getaffinity(0))
            self._which_core = ctypes.cast(ctypes.CDLL(None).sched_getcpu, ctypes.c_void_p).value or 0
        self._turns = round(1000 * SPIN_SECONDS / min(self._seconds_to_spin(1000) for _ in range(5)))

    def _seconds_to_spin(self, turns: int) -> float:
        start = time.perf_counter()
        self._serve(self._address, 1, turns)
        return max(time.perf_counter() - start, 1e-7)

    def _work(self, thread: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            while self._serve(self._address, thread, self._turns) and _leave(self._board[_CORE]):
                pass

    def _wake(self, workers: int) -> None:
        while len(self._alarms) < workers:
            self._alarms.append(alarm := threading.Lock())
            threading.Thread(target=self._work, args=(len(self._alarms), alarm), daemon=True).start()
        for alarm in self._alarms[:workers]:
            if alarm.locked():
                alarm.release()

    def run(self, entry: int, arguments: "array[int]", pieces: int, scratch: int, threads: int) -> None:
        board, step = (
            self._board,
            -(-scratch // 1024) * 1024,
        )  # whole pages, so no thread prefetches another's
        with self._turn:
            if self._room < threads * step:
                self._room, self._scratch = (
                    threads * step,
                    np.empty(threads * step + 2 * _HUGE_PAGE, np.float32),
                )
                board[_SCRATCH] = -(-self._scratch.ctypes.data // 4 // _HUGE_PAGE) * _HUGE_PAGE
            board[_ENTRY], board[_ARGUMENTS], board[_PIECES] = entry, arguments.buffer_info()[0], pieces
            board[_THREADS], board[_SCRATCH_STEP] = threads, step
            board[_WHICH_CORE] = self._which_core if threads <= self._cores else 0
            self._wake(threads - 1)
            done = 0
            try:
                done = self._post(self._address, 0, self._turns)
                while not done:
                    time.sleep(SPIN_SECONDS / 10)
                    done = self._finish(self._address, 0, self._turns // 10)
            finally:  # even after Ctrl-C, since the job's memory is about to be freed
                while not done:
                    done = self._finish(self._address, 0, self._turns)


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of its parent's threads

_threads = 1


def set_threads(count: int) -> None:
    global _threads
    _threads = count


def thread_count() -> int:
    return _threads


def run_pieces(entry: int, arguments: "array[int]", pieces: int, scratch: int) -> None:
    """Call `entry(arguments, piece, scratch)` for each piece, with `scratch` floats for each thread."""
    if pieces > 0:
        _pool().run(entry, arguments, pieces, scratch, min(_threads, pieces))
