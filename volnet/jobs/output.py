"""The rule that lets any command be repeated: keep an output, resume it, start it anew, or refuse."""

import contextlib
import dataclasses
import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from volnet.errors import InputError
from volnet.files.atomic import naming
from volnet.files.locks import BusyError, exclusive, is_held, lock_beside
from volnet.files.recipe import Recipe, Stamp
from volnet.geometry import Triple
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.status import Status
from volnet.progress import Progress, silent
from volnet.volumes import partial as partials
from volnet.volumes.partial import Partial, read_partial
from volnet.volumes.source import file_stamps
from volnet.volumes.writer import Writer

FOREIGN = Stamp("")
"""Stands for the stamp of something that volnet did not write."""

log = logging.getLogger(__name__)


class Output(ABC):
    """A volume, a model or a file. A kind of output says what is on the disk, and `decide` what follows.

    If it is `finished`, this very recipe made what stands under its name. With `anew`, all is computed
    again whatever is finished.
    """

    foreign = "already exists"
    remedy = "Give --overwrite to replace it, or choose another name."
    restart = "give --overwrite"

    def __init__(self, name: str, recipe: Recipe, *, overwrite: bool) -> None:
        self.name, self.recipe, self.finished = name, recipe, False
        self.overwrite = self.anew = overwrite
        self.replaces: str | None = None

    @abstractmethod
    def published(self) -> Stamp | None:
        """The stamp of what stands under the name, or None if the name is free."""

    @abstractmethod
    def check(self) -> None:
        """Refuse what not even --overwrite allows: the loss of an input, or of more than was named."""

    def signature(self) -> str | None:
        """What tells the present output from a later one, better than its stamp does."""
        return None

    def _is_current(self, stamp: Stamp | None) -> bool:
        if stamp is None or not self.recipe.made(stamp):
            return False
        return stamp.fingerprint != self.recipe.version_1 or self.recipe.version_1_is_current()

    def decide(self, partial: Partial | None) -> Partial | None:
        """Give `partial`, the unfinished work, if it is to be resumed. Nothing on the disk is changed."""
        own = partial is not None and self.recipe.made(partial.stamp)
        resumed = partial if own and not self.anew else None
        is_replacement = resumed and (resumed.whole or resumed.replaces)
        if not self.anew and not is_replacement and self._is_current(self.published()):
            self.finished = True
            return None
        self.replaces = self.require_replaceable(resumed, self.remedy)
        if partial and partial.begun and not own and not self.overwrite:
            raise InputError(
                f"{self.name} is unfinished, and was started from {self._other(partial.stamp)}. "
                f"Repeat that command to finish it, or {self.restart} to start again."
            )
        return resumed

    def require_replaceable(self, resumed: Partial | None, remedy: str) -> str | None:
        """Refuse to lose what is under the name, unless that was allowed. Give what stands for it."""
        stamp = self.published()
        self.check()
        if stamp is None:
            return None
        present = self.signature() or stamp.fingerprint or "unknown"
        if self.overwrite or self._is_current(stamp) or (resumed and resumed.replaces == present):
            return present
        origin = f"was made from {self._other(stamp)}" if stamp.fingerprint else self.foreign
        raise InputError(f"{self.name} {origin}. {remedy}")

    def _other(self, stamp: Stamp) -> str:
        if self.recipe.made(stamp):
            return "these inputs by volnet 1, whose rules give another result"
        changed = self.recipe.differences(stamp)
        return "other inputs or options" + (f" (another {', '.join(changed)})" if changed else "")


class StagedOutput(Output):
    """An output that tasks put together in `folder`, beside it. Its name is untouched before `commit`.

    `folder` outlives a kill. It holds `partial`, the job's ledger in `state_folder` and, unless --scratch
    is given, the writer's bulky files. `planned` is the `partial` of a fresh start.
    """

    guard: Callable[[], contextlib.AbstractContextManager[None]] = staticmethod(contextlib.nullcontext)
    """Entered for each write."""

    def __init__(self, writer: Writer, recipe: Recipe, cluster: Cluster) -> None:
        super().__init__(writer.name.text, recipe, overwrite=writer.options.overwrite)
        self.writer, self.target, self.options, self.cluster = writer, writer.name, writer.options, cluster
        scratch = self.options.scratch
        self.folder = writer.folder = partials.job_folder(self.target, scratch)
        self.state_folder, self.status = self.folder / "state", Status(self.folder, cluster)
        staging = str(partials.scratch_folder(self.folder, scratch)) if scratch else ""
        self.partial = self.planned = Partial(recipe.stamp, staging, folder=self.folder)
        self._staged_name = f"{self.name} (staged in {scratch})" if scratch else self.name
        self.started = False
        if cluster.shard is not None:
            self.remedy = "Delete it, or first run the command with --stage plan --overwrite and no --shard."
            self.restart = f"delete {self.folder}"

    @property
    def chunks(self) -> Triple:
        """Blocks that are multiples of this are the quickest to write. Any others are safe."""
        return self.partial.chunks

    def size(self, blocks: int) -> tuple[int, int]:
        """The most bytes and files that it has on its way, if it is written in so many blocks."""
        return 0, 1  # a plain file's bytes are counted by the stage that saves it

    def signature(self) -> str | None:
        path = self.writer.path
        return file_stamps([path]) if path in self.writer.replaced() else None  # or it holds more than this

    def lock(self, purpose: str = "lock", *, wait: bool = False) -> contextlib.AbstractContextManager[None]:
        return exclusive(self._lock_file(purpose), self.target, wait=wait)

    def _lock_file(self, purpose: str) -> Path:
        return lock_beside(self.folder.with_suffix(""), purpose)

    def make_folders(self) -> bool:
        """Make the folders that it is to lie in. False says that it is finished, in a read-only one."""
        scratch = [self.planned.staging.parent] if self.options.scratch else []
        for folder in (self.folder.parent, *scratch):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                if not self.anew and self.folder.parent.is_dir() and self._is_current(self.published()):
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
            self._require_staging(resumed)
        if resumed and not (resumed.staging.is_dir() and resumed.info == self.planned.info):
            resumed = None
        self._use(resumed or dataclasses.replace(self.planned, replaces=self.replaces))
        return resumed

    def start(self) -> None:
        """Keep, resume or begin the output. Its lock is held."""
        if running := writers.running_shard(self.folder):
            if self.cluster.shard is None or not self.attach():
                raise BusyError(self.target, running)
            return self.status.begin()
        writers.revoke_workers(self.folder)
        if self.cluster.shard is None and (turn := self._lock_file("turn")).exists():
            is_held(turn)  # which clears away that of a killed shard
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
        if not resumed:
            partials.discard(self.folder, self.options.scratch)
        partials.make_folder(self.folder)
        self.status.begin()
        self._open(fresh=not resumed)
        self.partial.save()

    def attach(self) -> bool:
        """Open what another process has started, if it is this very output."""
        partial = read_partial(self.folder)
        if not (partial and self.recipe.made(partial.stamp)):
            return False
        self._require_staging(partial)
        self._use(partial)
        self._open(fresh=False)
        return True

    def _use(self, partial: Partial) -> None:
        self.partial, writer = partial, self.writer
        writer.recipe, writer.scratch, writer.chunks = partial.stamp, partial.staging, partial.chunks
        if partial.info and self.planned.info:
            writer.info = partial.info.replace(ome_origin=self.planned.info.ome_origin)  # which is not stored

    def _open(self, *, fresh: bool) -> None:
        self.started = True
        with naming(self._staged_name):
            self.writer.scratch.mkdir(parents=True, exist_ok=True)
            self.writer.open(fresh=fresh)

    def _require_staging(self, partial: Partial) -> None:
        if not partial.staging.is_dir():
            raise InputError(
                f"{self.name} keeps blocks in {partial.staging}, which is not on this machine. "
                f"Delete {self.folder}, and give a --scratch that every machine shares."
            )

    def sync(self) -> None:
        with naming(self._staged_name):
            self.writer.flush()

    def flush(self, share: float) -> None:
        """Sync, and note that `share` of the job is done. From then on the work is kept, whatever ends it."""
        self.sync()
        if not self.partial.begun or int(100 * share) != int(100 * self.partial.share_done):
            self.partial.begun, self.partial.share_done = True, share
            self.partial.save()

    def commit(self, progress: Progress = silent) -> None:
        """Make the output whole, and put it under its name. No other process is writing it."""
        if self.finished:
            return
        self.sync()
        self.partial.begun, self.partial.share_done = True, 1
        with naming(self.name):
            self.writer.finish(progress)
        self.writer.close()
        self._publish(progress)

    def _publish(self, progress: Progress) -> None:
        """Hours may have passed since the name was checked, so it is again, while no other job can write."""
        partial, lock = self.partial, partials.publishing_lock(self.target, self.folder)
        self.status.begin()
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
                partial.save()
            self.writer.publish(progress)
        self.status.end()
        partials.discard(self.folder, self.options.scratch)
        self.finished = True

    def abandon(self) -> None:
        """Keep nothing of an output that can never be finished, so that it blocks no other."""
        self.writer.close()
        self.status.end()
        partials.discard(self.folder, self.options.scratch)

    def leave(self) -> None:
        """Close the output, and clear it away if nobody has done, or is doing, anything for it."""
        self.writer.close()
        if self.finished or not self.started or writers.running_shard(self.folder):
            return
        if not ((partial := read_partial(self.folder)) and partial.begun):
            self.abandon()
        elif self.anew:
            log.info("To finish %s, leave out --overwrite, which would start again.", self.name)
