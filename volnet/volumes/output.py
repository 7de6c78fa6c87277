"""Outputs that can be repeated: an unfinished one is finished, a finished one is kept, another is refused."""

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple
from volnet.progress import Progress, silent
from volnet.volumes import formats, volume
from volnet.volumes.job import DEFAULT_DATASET, Job, discard, job_folder, place_of, read_job, scratch_folder
from volnet.volumes.locks import exclusive
from volnet.volumes.names import Name, VolumeName, output_format, parse_name
from volnet.volumes.options import AS_STATED, AS_USUAL, WriteOptions
from volnet.volumes.source import StoredVolume
from volnet.volumes.volume import Volume, VolumeInfo
from volnet.volumes.writer import Writer

log = logging.getLogger(__name__)

_STORAGE_OPTIONS = ("chunks", "compression", "pyramid", "zarr_format")


class Output:
    """A volume being written. Nothing appears under its name, and nothing there is lost, before `commit`.

    If `finished`, an earlier run made this very output and there is nothing to do. Otherwise `state_folder`
    is the caller's, to note which blocks are done: it outlives a kill, and is empty on a fresh start.
    """

    info: VolumeInfo

    def __init__(self, name: VolumeName, format: str, writer: Writer, fingerprint: str) -> None:
        self.name, self.format, self.finished = name.text, format, False
        self._writer, self._folder = writer, job_folder(name)
        self.state_folder = self._folder / "state"
        self._job: Job | None = None
        self._written = 0
        self._counting = threading.Lock()
        writer.folder, writer.fingerprint = self._folder, fingerprint

    @property
    def chunks(self) -> Triple:
        """Blocks that are multiples of this are the quickest to write. Any others are safe."""
        return self._writer.chunks

    @property
    def scratch_folder(self) -> Path:
        """For the caller's bulky files, once the output is started. It lasts as `state_folder` does."""
        return self._writer.scratch

    def _settle(self) -> None:
        """Decide between keeping, resuming, starting and refusing. The job's lock is held."""
        writer, job = self._writer, read_job(self._folder)
        ours = job is not None and job.fingerprint == writer.fingerprint
        if job and ours and job.whole:
            self._use(job)
            return self._publish(silent)
        exists = writer.exists()
        made_from = _fingerprint_of(writer.name, self.format) if exists else None
        if made_from == writer.fingerprint and not (job and job.whole):
            self.finished = True
            return log.info(f"{self.name} is already finished.")
        if writer.crowded:
            raise InputError(writer.crowded)
        if exists and not writer.options.overwrite:
            origin = "was made from other inputs or options" if made_from else "already exists"
            raise InputError(f"{self.name} {origin}. Give --overwrite to replace it, or choose another name.")
        if job and not ours and job.written and not writer.options.overwrite:
            raise InputError(
                f"{self.name} is unfinished, and was started from other inputs or options. "
                "Repeat that command "
                "to finish it, or give --overwrite to start again."
            )
        if job and ours and self._scratch_of(job).is_dir():
            self._job = job
        else:
            discard(self._folder, job)
        self.state_folder.mkdir(parents=True, exist_ok=True)

    def _scratch_of(self, job: Job) -> Path:
        return Path(job.scratch) if job.scratch else scratch_folder(self._folder, None)

    def _use(self, job: Job) -> None:
        self._job, self._written = job, job.written
        self._writer.info, self._writer.scratch = job.info, self._scratch_of(job)

    def start(self, info: VolumeInfo) -> None:
        """Say what the output holds, where `open_output` was not told."""
        self.info = info
        if self.finished:
            return
        writer = self._writer
        stored = writer.storable(info)
        if stored.dtype != info.dtype:
            log.info(
                f"{self.name}: {writer.title} has no {info.dtype}, "
                f"so the values are stored as {stored.dtype}."
            )
        if self._job and self._job.info == stored:
            self._use(self._job)
            return writer.open(fresh=False)
        discard(self._folder, self._job)
        scratch = writer.options.scratch and str(scratch_folder(self._folder, writer.options.scratch))
        self._use(job := Job(writer.fingerprint, stored, str(scratch or ""), writer.name.dataset))
        discard(self._folder, job)  # whatever a run that died before its first note left under --scratch
        self.state_folder.mkdir(parents=True)
        writer.scratch.mkdir(parents=True)
        writer.open(fresh=True)
        job.save(self._folder)

    def write(self, box: Box, array: np.ndarray) -> None:
        """Store `array` at `box`. Threads may write boxes that do not overlap."""
        shape = self._writer.info.shape_of(box)
        if not self.info.box.contains(box) or array.shape not in (shape, (1, *shape)):
            raise ValueError(f"an array of {array.shape} does not fit {box} in {self.info.array_shape}")
        if box.size:
            self._writer.write(
                box, array.reshape(shape).astype(self._writer.info.dtype, casting="safe", copy=False)
            )
        with self._counting:
            self._written += box.size

    def read(self, box: Box) -> np.ndarray:
        """What has been written at `box`, and 0 where nothing has."""
        return np.ascontiguousarray(self._writer.read(box), self.info.dtype).reshape(self.info.shape_of(box))

    def flush(self) -> None:
        """Return once everything written so far would survive a kill or a power cut."""
        assert self._job
        written = self._written
        self._writer.flush()
        with self._counting:
            self._job.written = max(self._job.written, written)
            self._job.save(self._folder)

    def commit(self, progress: Progress = silent) -> None:
        """Make the output whole, and put it under its name."""
        if self.finished:
            return
        assert self._job
        self.flush()
        self._writer.finish(progress)
        self._writer.close()
        self._job.whole, self._job.written = True, self.info.box.size
        self._job.save(self._folder)
        self._publish(progress)

    def abandon(self) -> None:
        """Keep nothing of an output that can never be finished, so that it blocks no other."""
        self._writer.close()
        discard(self._folder, self._job)

    def _publish(self, progress: Progress) -> None:
        self._writer.publish(progress)
        discard(self._folder, self._job)
        self.finished = True

    def _leave(self) -> None:
        self._writer.close()
        if not self.finished and not (self._job and self._job.written):
            self.abandon()


@contextlib.contextmanager
def open_output(
    name: Name,
    info: VolumeInfo | None,
    *,
    fingerprint: str,
    inputs: Sequence[Volume] = (),
    options: WriteOptions = AS_USUAL,
) -> Iterator[Output]:
    """Lock an output, refusing before any work one that cannot or may not be written.

    `fingerprint` stands for the options that shape the result; the identities of `inputs` and the storage
    options are added to it. With no `info`, call `Output.start` once it is known.
    """
    format, target = output_format(name), parse_name(name)
    writer = formats.writer(format, target, options)
    _refuse_inputs(target, format, inputs)
    storage = {key: getattr(options, key) for key in _STORAGE_OPTIONS}
    for key, value in storage.items():
        if key not in writer.accepts and value != getattr(AS_USUAL, key) and value != "none":
            raise InputError(
                f"{target}: --{key.replace('_', '-')} does not apply to {writer.title}. Leave it out, "
                "or write .zarr."
            )
    if info:
        writer.storable(info)
    whole = volume.fingerprint(fingerprint, [each.identity() for each in inputs], storage)
    output = Output(target, format, writer, whole)
    folder = job_folder(target)
    try:
        for place in filter(None, (folder.parent, options.scratch and Path(options.scratch).expanduser())):
            _make_writable(Path(place), target)
    except InputError:
        # A finished output needs no writing, so its folder may have been made read-only since.
        if not (folder.parent.is_dir() and writer.exists() and _fingerprint_of(target, format) == whole):
            raise
        log.info(f"{target} is already finished.")
        output.finished = True
    with contextlib.ExitStack() as stack:
        if not output.finished:
            stack.enter_context(exclusive(folder.with_name(f"{folder.name}.lock"), target))
            output._settle()
            stack.callback(output._leave)
        if (
            not output.finished
            and not target.remote
            and writer.path.exists()
            and not os.access(writer.path, os.W_OK)
        ):
            raise InputError(f"{target} is read-only. Allow writing to it, or choose another name.")
        if info:
            output.start(info)
        yield output


def _make_writable(folder: Path, name: VolumeName) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "Not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{name} cannot be written: {folder}: {cause}. Choose another place.") from error


def _fingerprint_of(name: VolumeName, format: str) -> str | None:
    """What the array under an output's name was made from, if volnet wrote it and it can still be read."""
    if format == "hdf5":
        name = parse_name(f"{name.location}:{name.dataset or DEFAULT_DATASET}")
    try:
        source = formats.reader(format)(name, AS_STATED.secondary())
    except InputError:
        return None
    source.close()
    return source.record.get("fingerprint")


def _refuse_inputs(target: VolumeName, format: str, inputs: Sequence[Volume]) -> None:
    here = place_of(target)
    for source in (
        source for each in inputs for source in each.sources() if isinstance(source, StoredVolume)
    ):
        there = place_of(source.stored_as)
        if format == "hdf5":
            clash = here == there and source.source.dataset == (target.dataset or DEFAULT_DATASET)
        elif format == "slices":
            clash = here == there or (
                source.format in ("tiff", "picture") and Path(there).parent == Path(here)
            )
        else:
            within = source.source.dataset or ""  # the array that a store's name led to
            clash = Path(there + within).is_relative_to(here) or (
                format == source.format and Path(here).is_relative_to(there + within)
            )
        if clash:
            raise InputError(
                f"The output {target} is also the input {source.name}. Give the output another name."
            )
