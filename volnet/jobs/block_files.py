"""Blocks that wait in files of their own, until one process copies them into the output.

Two machines must not write one file, since a shared file system caches whole pages, and each would undo
the other's bytes. That rules out a flat file, and a chunk that two blocks share.
"""

import shutil
from pathlib import Path

import numpy as np

from volnet.files.atomic import saving
from volnet.geometry import Box, triple
from volnet.progress import Progress, Update
from volnet.volumes.writer import Writer

_BYTES_BETWEEN_FLUSHES = 1 << 30
_FOLDER = "parcels"  # as version 1 named it


def save(scratch: Path, box: Box, array: np.ndarray) -> None:
    """Keep a block for `gather`. It is durable on return."""
    z, y, x = box.start
    with saving(scratch / _FOLDER / str(z) / f"{y}_{x}.npy") as file:
        np.save(file, array)


def gather(writer: Writer, progress: Progress) -> None:
    """Copy every waiting block into the staged array. They go as they arrive, to spare the disk."""
    paths = sorted((writer.scratch / _FOLDER).glob("*/*.npy"))
    copied, size = [], 0
    for done, path in enumerate(paths, 1):
        array = np.load(path)
        start = triple(map(int, (path.parent.name, *path.stem.split("_"))))
        writer.write(Box.of(array.shape[-3:], start), array)
        copied.append(path)
        size += array.nbytes
        if size >= _BYTES_BETWEEN_FLUSHES or done == len(paths):
            writer.flush()
            for each in copied:
                each.unlink()
            copied, size = [], 0
        progress(Update("Gathering", done, len(paths), "blocks"))


def drop(scratch: Path) -> None:
    shutil.rmtree(scratch / _FOLDER, ignore_errors=True)
