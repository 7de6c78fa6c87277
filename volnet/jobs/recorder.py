"""Enter a stage's finished tasks in the ledger, and show how far it is."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator

from volnet.errors import Interrupted
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage

# Making data durable can take longer than a small block does, and a kill loses only this much work.
SECONDS_BETWEEN_RECORDS = 2.0

log = logging.getLogger(__name__)


class Recorder:
    """`todo` holds the tasks of this job's share of the stage that the ledger lacks."""

    def __init__(self, stage: Stage, job: Job) -> None:
        self.stage, self.job, self.ledger = stage, job, job.ledger
        shard, shards = job.cluster.share
        # Neighbours go to different shards, which spreads a mask's empty parts evenly.
        own, done = range(stage.count)[shard::shards], self.ledger.done[stage.name]
        self.total, self.todo = len(own), [index for index in own if index not in done]
        self._written: list[int] = []
        self._recorded_at = -SECONDS_BETWEEN_RECORDS

    def show(self, computed: int) -> None:
        self.stage.show(self.job.progress, self.total - len(self.todo) + computed, self.total)

    def add(self, index: int) -> None:
        """Count a task whose writes have returned."""
        self._written.append(index)
        if time.monotonic() - self._recorded_at >= SECONDS_BETWEEN_RECORDS:
            self._record()

    def _record(self) -> None:
        # A flush that failed may have dropped data that a second one would not miss, so never retry.
        written, self._written = self._written, []
        share = self.ledger.share_done + len(written) / max(sum(self.ledger.counts.values()), 1)
        for output in self.job.pending:
            output.flush(share)
        self.ledger.record(self.stage.name, written)
        self._recorded_at = time.monotonic()

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """However the work within ends, the tasks that were written are recorded."""
        if 0 < len(self.todo) < self.total:
            log.info(
                "Resuming: %d of %d blocks are finished already.", self.total - len(self.todo), self.total
            )
        try:
            yield
            # Even an empty share is recorded, since it would not be empty under every plan.
            if self._written or not self.ledger.begun:
                self._record()
        except BaseException as error:
            with contextlib.suppress(Exception):  # the first failure is the one to report
                if self._written:
                    self._record()
            if not isinstance(error, KeyboardInterrupt):
                raise
            kept = f"{len(self.ledger.done[self.stage.name])} of {self.stage.count} blocks are"
            raise Interrupted(
                error.signal if isinstance(error, Interrupted) else signal.SIGINT,
                f"Interrupted. {'The earlier stages are' if self.stage.is_reduce else kept} kept; "
                "repeat the command to finish. With --overwrite it would start again.",
            ) from None
