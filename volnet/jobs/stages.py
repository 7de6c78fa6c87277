"""A job is a list of stages, and a stage is a number of independent tasks."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from volnet.errors import VolnetError, cause_of
from volnet.geometry import Box
from volnet.jobs.tiling import Tiling
from volnet.progress import Progress, Update


@dataclass(frozen=True)
class Cost:
    """What a stage takes: `seconds` for all its tasks on one worker, and that worker's `memory` in bytes.

    `disk` (bytes) and `files` count what it keeps for later stages, and not the outputs. For what it
    deletes they are negative.
    """

    seconds: float = 0.0
    memory: int = 0
    disk: int = 0
    files: int = 0


@dataclass(frozen=True)
class Stage:
    """Task `i` is `write(i, compute(i, read(i)))`. Tasks may be repeated, in any order and on any machine.

    `name` is unique, and `title` is for the progress bar. `compute` always runs in one thread, and
    `read` and `write` in others. `box` says where a task lies. `after` runs in the process that finishes the
    job, just before the outputs are put in place. `unit` is what messages call a task.

    Consecutive stages may be steps of one that users know: they are `part_of` it, and one of them may bear
    its name instead. `seconds` guesses what all the tasks take on one core, for the share that is done.
    """

    name: str
    title: str
    count: int
    compute: Callable[[int, Any], Any] = lambda index, data: data
    read: Callable[[int], Any] = lambda index: None
    write: Callable[[int, Any], None] = lambda index, result: None
    box: Callable[[int], Box] | None = None
    cost: Callable[[], Cost] = Cost
    after: Callable[[], None] = lambda: None
    unit: str = "block"
    part_of: str | None = None
    seconds: float = 0.0

    @property
    def group(self) -> str:
        """The name that `--stage` and reports know it by."""
        return self.part_of or self.name

    @property
    def is_reduce(self) -> bool:
        """Whether it is one task that gathers what the stage before made. No worker is needed for that."""
        return self.box is None and self.count == 1

    def show(self, progress: Progress, done: int, total: int) -> None:
        if not self.is_reduce:
            progress(Update(self.title, done, total, f"{self.unit}s"))

    def task_name(self, index: int) -> str:
        if self.box:
            return f"block {index} ({self.box(index)})" if self.unit == "block" else f"{self.unit} {index}"
        return f'the stage "{self.name}"' if self.is_reduce else f'task {index} of "{self.name}"'

    def call(self, step: Literal["read", "compute", "write"], index: int, *data: Any) -> Any:
        with self.naming(step, index):
            return getattr(self, step)(index, *data)

    @contextlib.contextmanager
    def naming(self, verb: str, index: int) -> Iterator[None]:
        """Say which task a failure belongs to."""
        try:
            yield
        except OSError as error:
            raise VolnetError(
                f"Could not {verb} {self.task_name(index)}: {cause_of(error)}. "
                "Mend that and repeat the command, without --overwrite to keep the finished blocks."
            ) from error
        except VolnetError as error:
            if self.count > 1:  # the error keeps its type, by which callers know it
                error.args = (f"In {self.task_name(index)}: {error}",)
            raise


def block_stage(
    name: str,
    title: str,
    tiling: Tiling,
    *,
    read: Callable[[Box], Any],
    write: Callable[[Box, Any], None],
    compute: Callable[[Box, Any], Any] = lambda box, data: data,
    cost: Callable[[], Cost] = Cost,
    part_of: str | None = None,
    seconds: float = 0.0,
) -> Stage:
    """A stage with a task for each block: `write(box, compute(box, read(box)))`."""
    return Stage(
        name,
        title,
        len(tiling),
        compute=lambda index, data: compute(tiling[index], data),
        read=lambda index: read(tiling[index]),
        write=lambda index, result: write(tiling[index], result),
        box=tiling.__getitem__,
        cost=cost,
        part_of=part_of,
        seconds=seconds,
    )
