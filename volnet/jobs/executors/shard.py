"""The job of a shard: one of several commands that share a job, and know each other only by its files.

    take a turn:  open the outputs; store a plan, or follow the one there; take a seat
                  do this share of the tasks, with no lock but the seat
    take a turn:  give up the seat; if no seat is taken and every task is done, commit

So the last to leave finishes the output, and never while another is writing it.
"""

import contextlib
from collections.abc import Iterator, Sequence

from volnet.files.locks import BusyError, exclusive
from volnet.geometry import Triple
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.progress import Progress
from volnet.volumes import Output, VolumeInfo, writers
from volnet.volumes.claiming import make_way


@contextlib.contextmanager
def _turn(output: Output, *, seated: bool) -> Iterator[None]:
    """Wait for other shards, but for no other job: one that comes while this is seated is turned away."""
    with exclusive(output.lock_file("turn"), output.target, wait=True), output.locked(wait=seated):
        yield


class ShardJob(Job):
    def __init__(self, cluster: Cluster, progress: Progress, workers: int) -> None:
        super().__init__(cluster, progress, workers)
        self._turns, self._seats = self.enter_context(contextlib.ExitStack()), contextlib.ExitStack()
        self._joined: list[Output] = []
        self._has_turn, self._has_company = True, False
        self.callback(self._leave)

    def _open(self, output: Output, info: VolumeInfo, block: Triple | None) -> None:
        if make_way(output):
            self._turns.enter_context(_turn(output, seated=False))
            output.settle(shard=True)
        if not output.finished:
            self._joined.append(output)
            self._has_company |= bool(writers.running_shard(output.folder))
        output.start(info, block)
        if not output.finished:
            self._seats.enter_context(writers.seat(output.folder))

    def _follows(self) -> bool:
        return self._has_company or super()._follows()

    def adopt(self, stages: Sequence[Stage]) -> None:
        if self._has_company and self.ledger.plan is None:
            raise BusyError(self.pending[0].name)  # by shards that were given other outputs beside it
        super().adopt(stages)
        self._turns.close()
        self._has_turn = False

    def _stand_up(self) -> None:
        if not self._has_turn:
            self._has_turn = True
            try:
                for output in self._joined:
                    self._turns.enter_context(_turn(output, seated=True))
            except BaseException:
                self._joined.clear()  # without its turn, a shard may clear nothing away
                raise
        self._seats.close()

    def finish(self, stages: Sequence[Stage]) -> None:
        self._stand_up()
        self.ledger.read_done()
        if not any(writers.running_shard(output.folder) for output in self._joined):
            for output in self._joined:
                output.flush(self.ledger.share_done)
            super().finish(stages)

    def _leave(self) -> None:
        with self._seats:
            self._stand_up()
        for output in self._joined:
            output.leave()
