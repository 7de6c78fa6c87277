"""A job holds its outputs, plans, and publishes them when every task is done.

An opener is a picklable function from a `Job` to the job's stages. The command calls it, and so does each
worker and each shard. Only the job differs, so an opener is written once.
"""

import contextlib
import dataclasses
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from volnet.errors import InputError
from volnet.files.atomic import naming, saving
from volnet.files.recipe import plain
from volnet.geometry import Triple, triple
from volnet.jobs import writers
from volnet.jobs.cluster import ALONE, Cluster
from volnet.jobs.executors.local import Tell, run_tasks
from volnet.jobs.ledger import Ledger
from volnet.jobs.output import StagedOutput
from volnet.jobs.stages import Stage
from volnet.jobs.status import Pace
from volnet.jobs.volume_output import BLOCK_FILES, VolumeOutput
from volnet.machine import usable_cores, usable_memory
from volnet.progress import Progress, Update, silent
from volnet.volumes import Name, VolumeInfo
from volnet.volumes.partial import read_partial

T = TypeVar("T")
Staged = TypeVar("Staged", bound=StagedOutput)
Opener = Callable[["Job"], Sequence[Stage]]


class Job(contextlib.ExitStack):
    """The job of a command that has its outputs to itself. `workers` is how many share the tasks.

    In a `dry_run` it decides and plans as ever, and writes nothing.
    """

    is_worker = False
    worker_memory: int | None = None
    """The least that a scheduler's worker has, where they say."""
    seconds_to_plan = 0.0
    """For a dry run to set, where it leaves out slow work that the plan needs."""

    def __init__(self, cluster: Cluster = ALONE, progress: Progress = silent) -> None:
        super().__init__()
        self.cluster, self.dry_run, self.parallel = cluster, cluster.dry_run, cluster.parallel
        self.workers = cluster.workers or cluster.share[1]
        self.outputs: list[StagedOutput] = []
        self._inputs = self.enter_context(contextlib.ExitStack())
        self._show, self._shown = progress, Update("", 0, 0, "")
        self._new_plan: dict[str, Any] | None = None
        self._may_follow = True
        self.pace = Pace()

    # What an opener calls.

    def enter(self, resource: contextlib.AbstractContextManager[T]) -> T:
        """Hold an input open. It is closed before the commit, since an output may be in the same file."""
        return self._inputs.enter_context(resource)

    def output(self, name: Name, info: VolumeInfo, **details: Any) -> VolumeOutput:
        """Add a volume. `details` are those of `VolumeOutput`, such as its `recipe`."""
        return self.add(VolumeOutput(name, info, self.cluster, **details))

    def add(self, output: Staged) -> Staged:
        """Hold an output, and decide whether it is kept, resumed or started."""
        if output.overwrite and self.cluster.shard is not None:
            raise InputError(
                "--overwrite is refused with --shard, since a late shard would undo the others' work. "
                "Run the command once with --stage plan --overwrite and no --shard, and then the shards "
                "without --overwrite."
            )
        # The stages of one run may all carry --overwrite. Only the first starts again.
        if output.anew and self.cluster.stage:
            stages = list(dict.fromkeys(Ledger(output.state_folder).groups.values()))
            output.anew = self.cluster.stage not in stages[1:]
        if not self.dry_run:
            self._open(output)
        elif not output.decide(read_partial(output.folder)) and not output.finished:
            self._may_follow = False  # a real run would delete the plan
        self.outputs.append(output)
        return output

    @property
    def pending(self) -> list[StagedOutput]:
        return [output for output in self.outputs if not output.finished]

    @property
    def finished(self) -> bool:
        return not self.pending

    @property
    def grain(self) -> Triple:
        """A block that is a multiple of this shares no file of a chunked output with another."""
        return triple(math.lcm(*(output.chunks[axis] for output in self.pending)) for axis in range(3))

    def preload(self, *modules: str) -> None:
        """Say that there is work, for which local workers can import these while this process plans."""

    def plan(
        self, decide: Callable[[], dict[str, Any]], usable: Callable[[dict[str, Any]], bool] = lambda _: True
    ) -> dict[str, Any]:
        """The stored plan if it is `usable`, or else that of `decide`. Either has been through JSON."""
        if (
            (stored := self.ledger.plan) is not None
            and self._may_follow
            and self._follows()
            and usable(stored)
        ):
            return stored
        self._new_plan = plan = plain(decide())
        return plan

    @property
    def planned_here(self) -> bool:
        return self._new_plan is not None

    def threads(self, given: int | None) -> int | None:
        """The threads to compute with. None leaves them as they are."""
        return given or (max(usable_cores() // self.workers, 1) if self.cluster.workers else None)

    def memory(self, given: int | None, default: int) -> int:
        """The bytes for each worker. By default it is at most half of what a worker has."""
        available = self.worker_memory or usable_memory() // (self.cluster.workers or 1)
        return given or min(default, available // 2)

    def memory_limit(self, given: int | None) -> int:
        """The bytes that no block may exceed. A scheduler's workers may have more than this machine."""
        if self.cluster.scheduler:
            return given or self.worker_memory or usable_memory()
        return min(given or usable_memory(), usable_memory())

    @functools.cached_property
    def folder(self) -> Path:
        """Where tasks leave files for later stages. Every process of the job sees it."""
        return self.pending[0].writer.scratch / "work"

    @contextlib.contextmanager
    def saving(self, name: str) -> Iterator[BinaryIO]:
        """A file of `folder` to fill. It appears whole, and is durable."""
        with self.pending[0].guard(), saving(self.folder / name) as file:
            yield file

    def delete(self, name: str) -> None:
        """Remove a file or a subfolder of `folder`, if it is there. Only earlier stages may have read it."""
        with self.pending[0].guard() if self.pending else contextlib.nullcontext():
            if (path := self.folder / name).is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def notes(self, offered: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What every process must compute with. The first to offer any decides it."""
        with self.pending[0].guard():
            return self.ledger.notes(offered)

    def progress(self, update: Update) -> None:
        self._shown = update
        self.note(activity=update.task, count=f"{update.done:.0f} of {update.total:.0f} {update.unit}")
        self._show(update)

    def partway(self, share: float) -> None:
        """Show that this share of a long task is done."""
        self._show(dataclasses.replace(self._shown, done=self._shown.done + share))

    # What a runner calls.

    @functools.cached_property
    def ledger(self) -> Ledger:
        ledger = Ledger(*(output.state_folder for output in self.pending))
        return ledger if self.is_worker else ledger.read_done()

    def note(self, **changes: Any) -> None:
        """Tell those who watch the outputs. These are fields of a `Run`."""
        for output in self.outputs:
            output.status.note(**changes)

    def open(self, opener: Opener) -> Sequence[Stage]:
        return opener(self)

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Entered while tasks run."""
        return contextlib.nullcontext()

    def share(self, stage: Stage) -> range:
        """The tasks that this process answers for."""
        return range(stage.count)

    def portions(self, stage: Stage) -> Generator[Collection[int]]:
        """The tasks of its share that are missing. Each portion is recorded before the next is asked for."""
        yield self.ledger.done[stage.name].missing(self.share(stage))

    def run_tasks(self, stage: Stage, todo: Collection[int], computed: Tell, written: Tell) -> None:
        run_tasks(stage, todo, computed, written)

    def adopt(self, stages: Sequence[Stage]) -> None:
        """Store the plan, if it is new, now that its stages are known."""
        if self._new_plan is None and self.ledger.plan is not None:
            if not self.ledger.has_steps(stages):
                self.ledger.change_steps(stages)
            return
        # The ledger forgets first, so that a kill leaves no task marked as done whose files are gone.
        self.ledger.store(self._new_plan or {}, stages)
        for output in self.pending:
            for name in (BLOCK_FILES, self.folder.name):
                shutil.rmtree(output.writer.scratch / name, ignore_errors=True)
        self.folder.mkdir()

    def record(self, stage: str, tasks: Sequence[int]) -> None:
        """Make what is written durable, and mark `tasks` as done. Even none binds later runs to the plan."""
        for output in self.pending:
            output.flush(self.ledger.share_done(stage, len(tasks)))
        self.ledger.record(stage, tasks)

    def finish(self, stages: Sequence[Stage]) -> None:
        """Put the outputs in place, if every task is done."""
        if not self.ledger.next_stage:
            self.commit(stages)

    def close_inputs(self) -> None:
        self._inputs.close()

    def commit(self, stages: Sequence[Stage]) -> None:
        for output in self.pending:
            writers.revoke_workers(output.folder)
        self.note(activity="Finishing the output", count="")
        for stage in stages:
            stage.after()
        self.close_inputs()
        for output in reversed(self.pending):  # the first holds `folder`, which a repeat would need
            output.commit(self.progress)

    def _open(self, output: StagedOutput) -> None:
        if output.make_folders():
            self._lock(output)
            self.callback(output.leave)
            self.push(lambda kind, error, trace: output.status.end(error))
            output.start()

    def _lock(self, output: StagedOutput) -> None:
        self.enter_context(output.lock())

    def _follows(self) -> bool:
        # A plan that finished nothing binds nobody: perhaps it was killed for taking too much memory.
        # Nor does one whose stages have lost what they hand on, with an output that is no longer wanted.
        return self.ledger.begun and (len(self.ledger.counts) == 1 or self.folder.is_dir())


class TemporaryJob(Job):
    """A job of this process alone, with no output. Its folder lies under `scratch`, and goes when it ends."""

    def __init__(self, scratch: Name | None = None, progress: Progress = silent) -> None:
        super().__init__(progress=progress)
        self._scratch = Path(scratch).expanduser() if scratch else None

    @functools.cached_property
    def folder(self) -> Path:
        try:
            if self._scratch:
                self._scratch.mkdir(parents=True, exist_ok=True)
            return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="volnet-", dir=self._scratch)))
        except OSError as error:
            raise InputError(
                f"{self._scratch or 'The temporary folder'} cannot be written: {error.strerror}. "
                "Give another --scratch."
            ) from error

    @contextlib.contextmanager
    def saving(self, name: str) -> Iterator[BinaryIO]:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with naming(path), path.open("wb") as file:
            yield file
