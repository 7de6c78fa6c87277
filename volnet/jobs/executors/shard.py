"""The job of a shard: one of several commands that share a job, and know each other only by its files.

    take a turn:  open the outputs; store a plan, or follow the one there; take a shard's lock
                  do this share of the tasks, with no lock but that
    take a turn:  release it; if no shard holds one and every task is done, commit

So the last to leave finishes the output, and never while another is writing it.

A stage falls into fixed shares. Its further steps, and with --steal all tasks, go to whichever shard claims
them first. A shard waits only for tasks that a living one holds, so any number finish, at once or in turn.
"""

import contextlib
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path

from volnet.files.locks import BusyError, exclusive, is_locked
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.jobs.stages import Stage
from volnet.progress import Progress

PORTIONS = 1024
"""The most that a step is claimed in. It is the same for any number of shards, so that their locks agree."""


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
        if self._others_run() and (self.planned_here or not self.ledger.has_steps(stages)):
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

    def _is_claimed(self, stage: Stage) -> bool:
        return self.cluster.steal or stage.group != stage.name

    def share(self, stage: Stage) -> range:
        shard, shards = (0, 1) if self._is_claimed(stage) else self.cluster.share
        return range(
            shard, stage.count, shards
        )  # neighbours go to different shards, which spreads empty parts

    def portions(self, stage: Stage) -> Generator[Collection[int]]:
        yield from self._claimed(stage) if self._is_claimed(stage) else super().portions(stage)
        self.ledger.read_done()  # whoever ends a step last goes on to the next

    def _claimed(self, stage: Stage) -> Iterator[Collection[int]]:
        """Claim one portion after another, from this shard's place among them, until all are done."""
        (shard, shards), step = self.cluster.share, list(self.ledger.counts).index(stage.name)
        done, count = self.ledger.done[stage.name], min(stage.count, PORTIONS)
        order = ((shard * count // shards + offset) % count for offset in range(count))
        left = {
            writers.claim_lock(self.pending[0].folder, step, each): range(
                each * stage.count // count, (each + 1) * stage.count // count
            )
            for each in order
        }
        while left := {lock: tasks for lock, tasks in left.items() if not done.covers(tasks)}:
            free = next((lock for lock in left if not is_locked(lock)), None)
            with contextlib.ExitStack() as claim:
                if free is None:
                    _wait_for(next(iter(left)))
                    self.ledger.read_done()
                    continue
                try:
                    claim.enter_context(exclusive(free, free))
                except BusyError:
                    continue
                self.ledger.read_done()
                yield done.missing(left[free])

    def finish(self, stages: Sequence[Stage]) -> None:
        self.ledger.read_done()
        if not self._others_run():
            for output in self.pending:
                output.flush(self.ledger.share_done())
            super().finish(stages)


def _wait_for(lock: Path) -> None:
    """Ask less and less often, so that a wait ends at most a twentieth late and spares the file system."""
    started = time.monotonic()
    while is_locked(lock):
        time.sleep(min(0.01 + (time.monotonic() - started) / 20, 10))
