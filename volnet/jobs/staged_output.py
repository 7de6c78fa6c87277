"""An output that a job's tasks put together in a folder beside it, and that is then published whole."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from volnet.errors import InputError
from volnet.files.atomic import naming
from volnet.files.locks import BusyError, exclusive, lock_beside
from volnet.files.recipe import Recipe
from volnet.geometry import Triple
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.output import Output
from volnet.progress import Progress, silent
from volnet.volumes import partial as partials
from volnet.volumes.partial import Partial, read_partial
from volnet.volumes.source import file_stamps
from volnet.volumes.writer import Writer

log = logging.getLogger(__name__)


class StagedOutput(Output):
    """Nothing appears under its name, and nothing there is lost, before `commit`.

    `folder` outlives a kill. It holds `partial`, the job's ledger in `state_folder` and, unless --scratch
    is given, the writer's bulky files.
    """

    partial: Partial
    guard: Callable[[], contextlib.AbstractContextManager[None]] = staticmethod(contextlib.nullcontext)
    """Entered for each write."""

    def __init__(self, writer: Writer, recipe: Recipe, cluster: Cluster) -> None:
        super().__init__(writer.name.text, recipe, overwrite=writer.options.overwrite)
        self.writer, self.target, self.options, self.cluster = writer, writer.name, writer.options, cluster
        scratch = self.options.scratch
        self.folder = writer.folder = partials.job_folder(self.target, scratch)
        self.state_folder = self.folder / "state"
        self._staging = f"{self.name} (staged in {scratch})" if scratch else self.name
        self.started = False
        if cluster.shard is not None:
            self.remedy = "Delete it, or first run the command with --stage plan --overwrite and no --shard."
            self.restart = f"delete {self.folder}"

    @property
    def chunks(self) -> Triple:
        """Blocks that are multiples of this are the quickest to write. Any others are safe."""
        return self.writer.chunks

    def size(self, blocks: int) -> tuple[int, int]:
        """The most bytes and files that it has on its way, if it is written in so many blocks."""
        return 0, 1  # a plain file's bytes are counted by the stage that saves it

    def signature(self) -> str | None:
        path = self.writer.path
        return file_stamps([path]) if path in self.writer.replaced() else None  # or it holds more than this

    def _new_partial(self) -> Partial:
        scratch = self.options.scratch and partials.scratch_folder(self.folder, self.options.scratch)
        return Partial(self.recipe.stamp, str(scratch or ""), self.replaces)

    def _use(self, partial: Partial) -> None:
        self.partial = partial
        self.writer.recipe, self.writer.scratch = partial.stamp, partial.scratch_in(self.folder)

    def _open(self, *, fresh: bool) -> None:
        with naming(self._staging):
            self.writer.open(fresh=fresh)

    # Starting.

    @contextlib.contextmanager
    def hold(self) -> Iterator[Self]:
        with contextlib.ExitStack() as stack:
            if self.make_folders():
                stack.enter_context(self.lock())
                stack.callback(self.leave)
                self.start()
            yield self

    def lock(self, purpose: str = "lock", *, wait: bool = False) -> contextlib.AbstractContextManager[None]:
        return exclusive(lock_beside(self.folder.with_suffix(""), purpose), self.target, wait=wait)

    def make_folders(self) -> bool:
        """Make the folders that it is to lie in. False says that it is finished, in a read-only one."""
        scratch = self.options.scratch
        for folder in [self.folder.parent, *([Path(scratch)] if scratch else [])]:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                if not self.anew and self.folder.parent.is_dir() and self.is_made():
                    self.decide(None)
                    return False
                cause = "Not a folder" if isinstance(error, FileExistsError) else error.strerror
                raise InputError(
                    f"{self.target} cannot be written: {folder}: {cause}. Choose another place."
                ) from error
        if self.target.remote:
            partials.point_to_job(self.target, self.folder)
        return True

    def decide(self, partial: Partial | None) -> Partial | None:
        resumed = super().decide(partial)
        if self.finished:
            log.info("%s is already finished.", self.name)
        if resumed and resumed.begun and self.cluster.shard is not None:
            self._require_scratch(resumed)
        return resumed if resumed and resumed.scratch_in(self.folder).is_dir() else None

    def preview(self) -> bool:
        """Decide as `start` would, with nothing written. Say whether it would start afresh."""
        resumed = self.decide(read_partial(self.folder))
        if not self.finished:
            self._use(resumed or self._new_partial())
        return not self.finished and not resumed

    def start(self) -> None:
        """Keep, resume or begin the output. Its lock is held."""
        if running := writers.running_shard(self.folder):
            if self.cluster.shard is None or not self.attach():
                raise BusyError(self.target, running)
            return
        writers.revoke_workers(self.folder)
        partial = read_partial(self.folder)
        if partial and partial.whole and self.recipe.made(partial.stamp):
            self._use(partial)
            if not self.anew:
                return self._publish(silent)
            if self.writer.is_half_published():  # or its files could not be told from the user's
                self._publish(silent)
                partial, self.finished = None, False
        resumed = self.decide(partial)
        if self.finished:
            if partial is None:  # a kill may have cut short the deleting of its staged blocks
                partials.discard(self.folder, self.options.scratch)
            return
        self._use(resumed or self._new_partial())
        self.started = True
        if not resumed:
            partials.discard(self.folder, self.options.scratch, partial)
        partials.make_folder(self.folder)
        self.writer.scratch.mkdir(parents=True, exist_ok=True)
        self._open(fresh=not resumed)
        if not resumed:
            self.partial.save(self.folder)

    def attach(self) -> bool:
        """Open what another process has started, if it is this very output."""
        partial = read_partial(self.folder)
        if not (partial and self.recipe.made(partial.stamp)):
            return False
        self._require_scratch(partial)
        self._use(partial)
        self._open(fresh=False)
        self.started = True
        return True

    def _require_scratch(self, partial: Partial) -> None:
        if not (scratch := partial.scratch_in(self.folder)).is_dir():
            raise InputError(
                f"{self.name} keeps blocks in {scratch}, which is not on this machine. "
                f"Delete {self.folder}, and give a --scratch that every machine shares."
            )

    # Ending.

    def sync(self) -> None:
        with naming(self._staging):
            self.writer.flush()

    def flush(self, share: float) -> None:
        """Sync, and note that `share` of the job is done. From then on the work is kept, whatever ends it."""
        self.sync()
        self.partial.begun, self.partial.share_done = True, share
        self.partial.save(self.folder)

    def commit(self, progress: Progress = silent) -> None:
        """Make the output whole, and put it under its name. No other process is writing it."""
        if self.finished:
            return
        self.flush(1)
        with naming(self.name):
            self.writer.finish(progress)
        self.writer.close()
        self._publish(progress)

    def _publish(self, progress: Progress) -> None:
        """Hours may have passed since the name was checked, so it is again, while no other job can write."""
        partial, lock = self.partial, partials.publishing_lock(self.target, self.folder)
        with exclusive(lock, self.target, wait=True), naming(self.name):
            try:
                if not (partial.whole and self.writer.is_half_published()):
                    partial.whole = False
                    self.require_replaceable(partial, "It appeared while this job ran. Move it away.")
                    partial.whole = True
            except InputError as error:
                raise InputError(
                    f"{error} The work is kept in {self.folder}, and repeating the command"
                    f"{' without --overwrite' * self.anew} finishes it."
                ) from None
            finally:
                partial.save(self.folder)
            self.writer.publish(progress)
        partials.discard(self.folder, partial=partial)
        self.finished = True

    def abandon(self) -> None:
        """Keep nothing of an output that can never be finished, so that it blocks no other."""
        self.writer.close()
        partials.discard(self.folder, partial=self.partial)

    def leave(self) -> None:
        """Close the output, and clear it away if nobody has done, or is doing, anything for it."""
        self.writer.close()
        if self.finished or not self.started or writers.running_shard(self.folder):
            return
        if not ((partial := read_partial(self.folder)) and partial.begun):
            self.abandon()
        elif self.anew:
            log.info("To finish %s, leave out --overwrite, which would start again.", self.name)
