"""Run tasks in this process, reading the next and writing the last while one is computed.

    reader thread    read 0 | read 1    | read 2    |
    calling thread          | compute 0 | compute 1 | compute 2 |
    writer thread                       | write 0   | write 1   | write 2

So at most two blocks of input and two of output are in memory at once.
"""

import itertools
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from volnet.jobs.stages import Stage
from volnet.progress import Progress, silent

Tell = Callable[[int], None]


def run_stage(stage: Stage, progress: Progress = silent) -> None:
    """Do every task in order, and keep no record."""
    run_tasks(stage, range(stage.count), lambda done: stage.show(progress, done, stage.count))


def run_tasks(
    stage: Stage, todo: Collection[int], computed: Tell, written: Tell = lambda index: None
) -> None:
    """`computed` is told how many tasks are, and `written` which one is, in the writer's thread."""

    def write(index: int, result: Any) -> None:
        with stage.naming("write", index):
            stage.write(index, result)
            written(index)

    computed(0)
    if len(todo) < 2:  # with nothing to overlap, threads would only cost their start
        for index in todo:
            write(index, stage.call("compute", index, stage.call("read", index)))
            computed(1)
        return
    with ThreadPoolExecutor(1, "volnet-read") as reading, ThreadPoolExecutor(1, "volnet-write") as writing:
        ahead = reading.submit(stage.call, "read", next(iter(todo)))
        behind: Future[None] | None = None
        for position, (index, following) in enumerate(itertools.pairwise(itertools.chain(todo, [-1]))):
            data = ahead.result()
            if following >= 0:
                ahead = reading.submit(stage.call, "read", following)
            result = stage.call("compute", index, data)
            if behind:
                behind.result()
            behind = writing.submit(write, index, result)
            del data, result
            computed(position + 1)
        if behind:
            behind.result()
