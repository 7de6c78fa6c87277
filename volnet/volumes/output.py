"""Outputs that can be repeated: an unfinished one is finished, a finished one is kept, another is refused."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeGuard

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import naming
from volnet.files.locks import BusyError, exclusive, lock_beside
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.progress import Progress, silent
from volnet.volumes import block_files, formats, writers
from volnet.volumes.freshness import matches
from volnet.volumes.inputs import Input, refuse_inputs
from volnet.volumes.names import VolumeName, parse_name
from volnet.volumes.options import AS_STATED
from volnet.volumes.partial import (
    DEFAULT_DATASET,
    Partial,
    discard,
    job_folder,
    make_folder,
    publishing_lock,
    read_job,
    scratch_folder,
)
from volnet.volumes.volume import VolumeInfo
from volnet.volumes.writer import Writer

log = logging.getLogger(__name__)


class Output:
    """A volume being written. Nothing appears under its name, and nothing there is lost, before `commit`.

    If `finished`, an earlier run made this very output and there is nothing to do. Otherwise `state_folder`
    is the caller's, to note which blocks are done: it outlives a kill, and is empty on a fresh start.
    """

    info: VolumeInfo
    distant = False
    """Whether other machines may be writing it too."""
    ome_origin: Spacing | None = None
    inputs: Sequence[Input] = ()
    """What the job reads, and so never replaces."""
    guard: Callable[[], contextlib.AbstractContextManager[None]] = staticmethod(contextlib.nullcontext)
    """Entered for each write."""

    def __init__(self, name: VolumeName, format: str, writer: Writer, fingerprint: str) -> None:
        self.target, self.name, self.format, self.finished = name, name.text, format, False
        self.options, self.folder = writer.options, job_folder(name, writer.options.scratch)
        self.state_folder = self.folder / "state"
        self._writer = writer
        self._job: Partial | None = None
        self._replaces: str | None = None
        self.anew = writer.options.overwrite
        """Whether to compute it all, whatever is finished."""
        writer.folder, writer.fingerprint = self.folder, fingerprint

    @property
    def chunks(self) -> Triple:
        """Blocks that are multiples of this are the quickest to write. Any others are safe."""
        return self._writer.chunks

    @property
    def is_store(self) -> bool:
        """Whether each chunk is a file, so that several machines can write it."""
        return self.format in formats.STORES

    @property
    def scratch_folder(self) -> Path:
        """For the caller's bulky files, once the output is started. It lasts as `state_folder` does."""
        return self._writer.scratch

    @property
    def _staging(self) -> str:
        """What a failed write is said of: the output, and the disk if that is another."""
        return f"{self.name} (staged in {self.options.scratch})" if self.options.scratch else self.name

    def lock_file(self, purpose: str = "lock") -> Path:
        return lock_beside(self.folder.with_suffix(""), purpose)

    def locked(self, *, wait: bool = False) -> contextlib.AbstractContextManager[None]:
        return exclusive(self.lock_file(), self.target, wait=wait)

    def is_made(self) -> bool:
        """Whether this very output stands under its name."""
        return matches(self._made_from(), self._writer.fingerprint)

    def _made_from(self) -> str | None:
        """None where the name is free, and empty where volnet did not write what is there."""
        return _fingerprint_of(self.target, self.format) if self._writer.exists() else None

    def _is_this(self, job: Partial | None) -> TypeGuard[Partial]:
        return job is not None and matches(job.fingerprint, self._writer.fingerprint)

    def keep(self) -> None:
        self.finished = True
        log.info(f"{self.name} is already finished.")

    def settle(self, *, shard: bool = False) -> None:
        """Decide between keeping, resuming, starting and refusing. The job's lock is held."""
        job = read_job(self.folder)
        if running := writers.running_shard(self.folder):
            if not (shard and self._is_this(job)):
                raise BusyError(self.target, running)
            self._require_scratch(job)
            self._job = job
            return
        writers.dismiss_workers(self.folder)
        if self._is_this(job) and job.whole:
            wanted = self._writer.fingerprint
            self._use(job)
            if not self.anew:
                return self._publish(silent)
            if self._writer.is_half_published():  # or its files could not be told from the user's
                self._publish(silent)
            self._writer.fingerprint, self._job, self.finished = wanted, None, False
            job = read_job(self.folder)
        self.judge(job, shard=shard)
        if not self.finished:
            if not self._job:
                discard(self.folder, job)
            make_folder(self.folder)
        elif job is None:  # a kill may have cut short the deleting of its staged blocks
            shutil.rmtree(scratch_folder(self.folder, self.options.scratch), ignore_errors=True)
            discard(self.folder, None)

    def judge(self, job: Partial | None, *, shard: bool = False) -> None:
        """Refuse what may not be replaced, and take up `job` if it is this one. Nothing is changed."""
        writer, overwrite, ours = self._writer, self.options.overwrite, self._is_this(job)
        resumes = job if ours and not self.anew else None
        if not self.anew and self.is_made() and not (resumes and (resumes.whole or resumes.replaces)):
            return self.keep()
        remedy = "Give --overwrite to replace it, or choose another name."
        if shard:
            remedy = "Delete it, or first run the command with --stage plan --overwrite and no --shard."
        self._replaces = self._check_name(resumes, remedy)
        if job and not ours and job.written and not overwrite:
            raise InputError(
                f"{self.name} is unfinished, and was started from other inputs or options. Repeat that "
                f"command to finish it, or {f'delete {self.folder}' if shard else 'give --overwrite'} "
                "to start again."
            )
        if not self.target.remote and writer.path.exists() and not os.access(writer.path, os.W_OK):
            raise InputError(f"{self.name} is read-only. Allow writing to it, or choose another name.")
        if resumes and shard and resumes.written:
            self._require_scratch(resumes)
        if resumes and self._scratch_of(resumes).is_dir():
            self._job = resumes

    def _check_name(self, job: Partial | None, remedy: str) -> str | None:
        """Refuse to lose what is under the name, unless that was allowed. Return what stands for it."""
        writer, made_from = self._writer, self._made_from()
        writer.refuse_losses()
        if made_from is None:
            return None
        present = writer.stamp() or made_from or "unknown"
        if (
            self.options.overwrite
            or matches(made_from, writer.fingerprint)
            or (job and job.replaces == present)
        ):
            return present
        origin = "was made from other inputs or options" if made_from else "already exists"
        raise InputError(f"{self.name} {origin}. {remedy}")

    def _scratch_of(self, job: Partial) -> Path:
        return Path(job.scratch) if job.scratch else scratch_folder(self.folder, None)

    def _require_scratch(self, job: Partial) -> None:
        if not self._scratch_of(job).is_dir():
            raise InputError(
                f"{self.name} keeps blocks in {self._scratch_of(job)}, which is not on this machine. "
                f"Delete {self.folder}, and give a --scratch that every machine shares."
            )

    def _use(self, job: Partial) -> None:
        self._job, writer = job, self._writer
        writer.fingerprint = job.fingerprint
        writer.info = job.info.replace(ome_origin=self.ome_origin)
        writer.scratch, writer.chunks = self._scratch_of(job), triple(job.chunks)

    def foresee(self, info: VolumeInfo, block: Triple | None = None) -> Partial | None:
        """Settle the layout that `start` would make, and give the job unless it is begun already."""
        self.info, writer = info, self._writer
        stored = writer.storable(info)
        if self._job and self._job.info == stored:
            self._use(self._job)
            return None
        scratch = writer.options.scratch and scratch_folder(self.folder, writer.options.scratch)
        chunks = writer.choose_chunks(stored, block)
        job = Partial(writer.fingerprint, stored, chunks, str(scratch or ""), writer.name.dataset)
        job.replaces = self._replaces
        self._use(job)
        return job

    def start(self, info: VolumeInfo, block: Triple | None = None) -> None:
        """Say what the output holds. Chunks that the user left open are made to fit `block`."""
        self.info, writer, earlier = info, self._writer, self._job
        if self.finished:
            return
        job = self.foresee(info, block)
        if writer.info.dtype != info.dtype:
            log.info(
                f"{self.name}: {writer.title} has no {info.dtype}, "
                f"so the values are stored as {writer.info.dtype}."
            )
        if job is None:
            return writer.open(fresh=False)
        discard(self.folder, earlier)
        discard(self.folder, job)  # whatever a run that died before its first note left under --scratch
        make_folder(self.folder)
        writer.scratch.mkdir(parents=True)
        with naming(self._staging):
            writer.open(fresh=True)
        job.save(self.folder)

    def attach(self, info: VolumeInfo) -> bool:
        """Open what another process has started and holds, if it is this very output."""
        job = read_job(self.folder)
        if not self._is_this(job):
            return False
        self.info = info
        self._use(job)
        self._require_scratch(job)
        self._writer.open(fresh=False)
        return True

    def write(self, box: Box, array: np.ndarray) -> None:
        """Store `array` at `box`. Threads may write boxes that do not overlap."""
        writer = self._writer
        shape = writer.info.shape_of(box)
        if not self.info.box.contains(box) or array.shape not in (shape, (1, *shape)):
            raise ValueError(f"an array of {array.shape} does not fit {box} in {self.info.array_shape}")
        if box.size:
            array = array.reshape(shape).astype(writer.info.dtype, casting="safe", copy=False)
            with self.guard(), naming(self._staging):
                if self.distant and not self._has_own_files(box):
                    block_files.post(writer, box, array)
                else:
                    writer.write(box, array)

    def _has_own_files(self, box: Box) -> bool:
        axes = zip(box.start, box.stop, self.chunks, self.info.shape, strict=True)
        return self.is_store and all(
            a % step == 0 and (b % step == 0 or b == end) for a, b, step, end in axes
        )

    def read(self, box: Box) -> np.ndarray:
        """What this machine has written at `box`, and 0 where nothing has been."""
        return np.ascontiguousarray(self._writer.read(box), self.info.dtype).reshape(self.info.shape_of(box))

    def sync(self) -> None:
        """Return once everything written so far would survive a kill or a power cut."""
        with naming(self._staging):
            self._writer.flush()

    def flush(self, share: float) -> None:
        """Sync, and note that `share` of the job is done. From then on the job is kept, whatever ends it."""
        assert self._job
        self.sync()
        self._job.written = max(round(share * self.info.box.size), 1)
        self._job.save(self.folder)

    def restart(self) -> None:
        """Forget blocks that were cut by another plan."""
        block_files.drop(self._writer)

    def commit(self, progress: Progress = silent) -> None:
        """Make the output whole, and put it under its name. No other process is writing it."""
        if self.finished:
            return
        assert self._job
        with naming(self._staging):
            block_files.deliver(self._writer, progress)
        self.flush(1)
        with naming(self.name):
            self._writer.finish(progress)
        self._writer.close()
        self._publish(progress)

    def abandon(self) -> None:
        """Keep nothing of an output that can never be finished, so that it blocks no other."""
        self._writer.close()
        discard(self.folder, self._job)

    def _publish(self, progress: Progress) -> None:
        """Hours may have passed since the name was judged, so it is judged again, while no other job can."""
        writer, job = self._writer, self._job
        assert job
        with exclusive(publishing_lock(self.target, self.folder), self.target, wait=True), naming(self.name):
            if not (job.whole and writer.is_half_published()):
                try:
                    refuse_inputs(self.target, self.format, writer.replaced(), self.inputs)
                    self._check_name(job, "It appeared while this job ran. Move it away.")
                except InputError as error:
                    job.whole = False
                    job.save(self.folder)
                    raise InputError(f"{error} {self._how_to_finish()}") from None
            job.whole = True
            job.save(self.folder)
            writer.publish(progress)
        discard(self.folder, self._job)
        self.finished = True

    def close(self) -> None:
        self._writer.close()

    def leave(self) -> None:
        """Close the output, and clear it away if nobody has done, or is doing, anything for it."""
        self.close()
        if self.finished or writers.running_shard(self.folder):
            return
        if not ((job := read_job(self.folder)) and job.written):
            self.abandon()
        elif self.anew:
            log.info(f"To finish {self.name}, leave out --overwrite, which would start again.")

    def _how_to_finish(self) -> str:
        without = " without --overwrite" * self.anew
        return f"The work is kept in {self.folder}, and repeating the command{without} finishes it."


def _fingerprint_of(name: VolumeName, format: str) -> str:
    """What the array under an output's name was made from, if volnet wrote it and it can still be read."""
    if format == "hdf5":
        name = parse_name(f"{name.location}:{name.dataset or DEFAULT_DATASET}")
    try:
        source = formats.reader(format)(name, AS_STATED.secondary())
    except InputError:
        return ""
    source.close()
    return source.record.get("fingerprint", "")
