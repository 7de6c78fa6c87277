"""Processes on this machine that each take the next task when they are free.

A pool of the standard library would lose every task to one worker that the system kills for its memory.
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar

from volnet.errors import VolnetError

Task = TypeVar("Task")
Result = TypeVar("Result")

log = logging.getLogger("volnet")


def on_workers(
    run: Callable[[Task], Result], tasks: Sequence[Task], count: int
) -> Generator[tuple[int, Result | None]]:
    """Each task's index and result, as they end. It is None where the worker died, and another starts."""
    waiting = iter(enumerate(tasks))
    running: dict[Any, tuple[_Worker, int]] = {}  # by pipe, with its task

    def give(worker: _Worker) -> None:
        if entry := next(waiting, None):
            running[worker.start()] = worker, entry[0]
            with contextlib.suppress(ConnectionError):  # reading will show that it has died
                worker.pipe.send(entry[1])
        else:
            worker.stop()

    try:
        for rank in range(count):
            give(_Worker(run, rank))
        while running:
            for pipe in wait(list(running)):
                worker, index = running[pipe]
                kind, content = worker.receive()
                if kind == "log":
                    log.log(*content)
                elif kind == "result":
                    del running[pipe]
                    give(worker)
                    yield index, content
    finally:
        for worker, _ in running.values():
            worker.process.terminate()
        for worker, _ in running.values():
            worker.stop()


class _Worker:
    pipe: Any = None
    process: Any

    def __init__(self, run: Callable[[Any], Any], rank: int) -> None:
        self._run, self._rank, self._has_started = run, rank, False

    def start(self) -> Any:
        """The pipe to its process, which is started if none is running."""
        if self.pipe is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            arguments = self._run, theirs, self._rank, log.getEffectiveLevel()
            self.process = context.Process(target=_work, args=arguments)
            self.process.start()
            theirs.close()
        return self.pipe

    def receive(self) -> tuple[str, Any]:
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            if self._has_started:
                return "result", None
            raise VolnetError(
                "The workers did not start. A Python script must ask for them under "
                '`if __name__ == "__main__":`.'
            ) from None
        self._has_started = True
        return message

    def stop(self) -> None:
        if self.pipe:
            self.pipe.close()
            self.pipe = None
            self.process.join()


class _Forwarding(logging.Handler):
    def __init__(self, pipe: Any) -> None:
        super().__init__()
        self.pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self.pipe.send(("log", (record.levelno, "%s", record.getMessage())))


def _work(run: Callable[[Any], Any], pipe: Any, rank: int, level: int) -> None:
    """A worker ends with the command, which alone hears Ctrl-C, and it clears away what it has only begun."""
    os.environ["LOCAL_RANK"] = str(rank)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log.handlers, log.propagate = [_Forwarding(pipe)], False
    log.setLevel(level)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        pipe.send(("started", None))
        while True:
            pipe.send(("result", run(pipe.recv())))
    gc.freeze()  # a last collection over PyTorch's objects would add half a second
