"""The job of a shard: one of several commands that share a job, and know each other only by its files.

    take a turn:  open the outputs; store a plan, or follow the one there; take a shard's lock
                  do this share of the tasks, with no lock but that
    take a turn:  release it; if no shard holds one and every task is done, commit

So the last to leave finishes the output, and never while another is writing it.
"""

import contextlib
from collections.abc import Sequence

from volnet.files.locks import BusyError
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.staged_output import StagedOutput
from volnet.jobs.stages import Stage
from volnet.progress import Progress


class ShardJob(Job):
    def __init__(self, cluster: Cluster, progress: Progress, workers: int) -> None:
        super().__init__(cluster, progress, workers)
        self._turns, self._running = self.enter_context(contextlib.ExitStack()), contextlib.ExitStack()
        self._joined: list[StagedOutput] = []
        self._has_turn, self._others_run = True, False
        self.callback(self._leave)

    def _take_turn(self, output: StagedOutput, *, running: bool) -> None:
        """Wait for other shards, but for no other job: one that comes while this is running is refused."""
        self._turns.enter_context(output.lock("turn", wait=True))
        self._turns.enter_context(output.lock(wait=running))

    def _open(self, output: StagedOutput) -> None:
        if not output.make_folders():
            return
        self._take_turn(output, running=False)
        self._joined.append(output)
        output.start()
        if output.finished:
            self._joined.pop()
        else:
            self._others_run |= bool(writers.running_shard(output.folder))
            self._running.enter_context(writers.shard_lock(output.folder))

    def _follows(self) -> bool:
        return self._others_run or super()._follows()

    def adopt(self, stages: Sequence[Stage]) -> None:
        if self._others_run and self.ledger.plan is None:
            raise BusyError(self.pending[0].name)  # by shards that were given other outputs beside it
        super().adopt(stages)
        self._turns.close()
        self._has_turn = False

    def _stop_running(self) -> None:
        with self._running:
            if not self._has_turn:
                # Without its turn, a shard may clear nothing away.
                joined, self._joined, self._has_turn = self._joined, [], True
                for output in joined:
                    self._take_turn(output, running=True)
                self._joined = joined

    def finish(self, stages: Sequence[Stage]) -> None:
        self._stop_running()
        self.ledger.read_done()
        if not any(writers.running_shard(output.folder) for output in self._joined):
            for output in self._joined:
                output.flush(self.ledger.share_done)
            super().finish(stages)

    def _leave(self) -> None:
        self._stop_running()
        for output in self._joined:
            output.leave()
