"""The job of a shard: one of several commands that share a job, and know each other only by its files.

    take a turn:  open the outputs; store a plan, or follow the one there; take a shard's lock
                  do this share of the tasks, with no lock but that
    take a turn:  release it; if no shard holds one and every task is done, commit

So the last to leave finishes the output, and never while another is writing it.
"""

import contextlib
from collections.abc import Iterator, Sequence

from volnet.files.locks import BusyError
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.jobs.stages import Stage
from volnet.progress import Progress


class ShardJob(Job):
    def __init__(self, cluster: Cluster, progress: Progress) -> None:
        super().__init__(cluster, progress)
        self._turn = self.enter_context(contextlib.ExitStack())

    def _lock(self, output: StagedOutput, *, wait: bool = False) -> None:
        """Take a turn, after other shards. Another kind of job that holds the output refuses a new shard."""
        self._turn.enter_context(output.lock("turn", wait=True))
        self._turn.enter_context(output.lock(wait=wait))

    def _others_run(self) -> bool:
        return any(writers.running_shard(output.folder) for output in self.pending)

    def _follows(self) -> bool:
        return self._others_run() or super()._follows()

    def adopt(self, stages: Sequence[Stage]) -> None:
        if self._others_run() and self.ledger.plan is None:
            raise BusyError(self.pending[0].name)  # by shards that were given other outputs beside it
        super().adopt(stages)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with contextlib.ExitStack() as running:
            for output in self.pending:
                running.enter_context(writers.shard_lock(output.folder))
                output.started = False  # without its turn, a shard may clear nothing away
            self._turn.close()
            try:
                yield
            finally:
                for output in self.pending:
                    self._lock(output, wait=True)
                    output.started = True

    def finish(self, stages: Sequence[Stage]) -> None:
        self.ledger.read_done()
        if not self._others_run():
            for output in self.pending:
                output.flush(self.ledger.share_done())
            super().finish(stages)
