"""Run a job block by block, reading the next and writing the last while one is computed.

    reader thread    read 0 | read 1    | read 2    |
    calling thread          | compute 0 | compute 1 | compute 2 |
    writer thread                       | write 0   | write 1   | write 2

So at most two blocks of input and two of output are in memory at once.
"""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from volnet.blocks.ledger import Ledger
from volnet.blocks.tiling import Tiling
from volnet.errors import Interrupted, VolnetError
from volnet.geometry import Box
from volnet.progress import Progress, Update, silent

# Making data durable can take longer than a small block does, and a kill loses only this much work.
SECONDS_BETWEEN_RECORDS = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BlockJob:
    """What to do with each block. No step may depend on which blocks came before.

    A block is `write(box, compute(box, read(box)))`. `compute` runs in the calling thread, and `read` and
    `write` each in another. `flush` makes all that was written durable. `notes` gives what the blocks so
    far were computed with, for the ledger.
    """

    task: str
    tiling: Tiling
    read: Callable[[Box], Any]
    write: Callable[[Box, Any], None]
    compute: Callable[[Box, Any], Any] = lambda box, data: data
    flush: Callable[[], None] = lambda: None
    notes: Callable[[], Mapping[str, Any]] = dict


def run_blocks(job: BlockJob, ledger: Ledger | None = None, progress: Progress = silent) -> None:
    """Do the blocks that the ledger lacks. However it ends, those that were written are recorded."""
    total = len(job.tiling)
    todo = [index for index in range(total) if ledger is None or index not in ledger.done]
    if len(todo) < total:
        log.info("Resuming: %d of %d blocks are finished already.", total - len(todo), total)
    writer = _Writer(job, ledger)

    def report(computed: int) -> None:
        progress(Update(job.task, total - len(todo) + computed, total, "blocks"))

    try:
        try:
            _overlap(job, todo, writer, report)
        except BaseException:
            with contextlib.suppress(Exception):  # the first failure is the one to report
                writer.record()
            raise
        writer.record()
    except KeyboardInterrupt as stop:
        if ledger is None:
            raise
        raise Interrupted(
            stop.signal if isinstance(stop, Interrupted) else signal.SIGINT,
            f"Interrupted. {len(ledger.done)} of {total} blocks are kept; repeat the command to finish.",
        ) from None


class _Writer:
    """Writes blocks, and enters them in the ledger only once they are durable."""

    def __init__(self, job: BlockJob, ledger: Ledger | None) -> None:
        self.job, self.ledger = job, ledger
        self.written: list[int] = []
        self.notes: Mapping[str, Any] = {}
        self.recorded_at = -SECONDS_BETWEEN_RECORDS

    def write(self, index: int, result: Any, notes: Mapping[str, Any]) -> None:
        with _naming("write", self.job.tiling, index):
            self.job.write(self.job.tiling[index], result)
            self.written.append(index)
            self.notes = notes
            if time.monotonic() - self.recorded_at >= SECONDS_BETWEEN_RECORDS:
                self.record()

    def record(self) -> None:
        # A flush that failed may have dropped data that a second one would not miss, so never retry.
        written, self.written = self.written, []
        if written and self.ledger is not None:
            self.job.flush()
            self.ledger.record(written, self.notes)
        self.recorded_at = time.monotonic()


def _overlap(job: BlockJob, todo: list[int], writer: _Writer, report: Callable[[int], None]) -> None:
    def read(index: int) -> Any:
        with _naming("read", job.tiling, index):
            return job.read(job.tiling[index])

    report(0)
    if not todo:
        return
    with ThreadPoolExecutor(1, "volnet-read") as reading, ThreadPoolExecutor(1, "volnet-write") as writing:
        ahead = reading.submit(read, todo[0])
        behind: Future[None] | None = None
        for position, index in enumerate(todo):
            data = ahead.result()
            if position + 1 < len(todo):
                ahead = reading.submit(read, todo[position + 1])
            result = job.compute(job.tiling[index], data)
            if behind:
                behind.result()
            behind = writing.submit(writer.write, index, result, dict(job.notes()))
            del data, result
            report(position + 1)
        if behind:
            behind.result()


@contextlib.contextmanager
def _naming(verb: str, tiling: Tiling, index: int) -> Iterator[None]:
    """Say which block a failure of the disk belongs to."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise VolnetError(
            f"Could not {verb} block {index} ({tiling[index]}): {where}{cause}. "
            "Mend that and repeat the command, which keeps the finished blocks."
        ) from error
