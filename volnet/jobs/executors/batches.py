"""Hand a stage's tasks to Dask in batches, since each thing submitted costs some milliseconds."""

import itertools
from collections.abc import Collection, Iterator

from volnet.jobs.executors.dask_worker import SECONDS_FOR_A_BATCH, TASKS_AT_ONCE


class Batches:
    """The tasks that no worker has yet. A slow task goes alone, and quick ones together."""

    def __init__(self, todo: Collection[int]) -> None:
        self._fresh: Iterator[int] = iter(todo)
        self._returned: list[int] = []
        self._left, self._size = len(todo), 1

    def __len__(self) -> int:
        return self._left

    def take(self, workers: int, running: int) -> list[int]:
        """The next batch, or none while enough are `running`."""
        # The last tasks wait for a worker that is idle, and not behind another on one that is busy.
        window = workers * (TASKS_AT_ONCE + 1 if self._left > workers else 1)
        if running >= window:
            return []
        size = max(min(self._size, self._left // window), 1)
        batch, self._returned = self._returned[:size], self._returned[size:]
        batch += itertools.islice(self._fresh, size - len(batch))
        self._left -= len(batch)
        return batch

    def ended(self, batch: list[int], done: int, seconds: float) -> None:
        """A worker did the first `done` of them, and gave back the rest."""
        self._returned += batch[done:]
        self._left += len(batch) - done
        self._size = max(int(done * min(SECONDS_FOR_A_BATCH / 2 / max(seconds, 1e-9), 8)), 1)
