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


def _folder(writer: Writer) -> Path:
    return writer.scratch / "parcels"


def post(writer: Writer, box: Box, array: np.ndarray) -> None:
    """Keep a block for `deliver`. It is durable on return."""
    z, y, x = box.start
    with saving(_folder(writer) / str(z) / f"{y}_{x}.npy") as file:
        np.save(file, array)


def deliver(writer: Writer, progress: Progress) -> None:
    """Copy every waiting block into the staged array. They go as they arrive, to spare the disk."""
    paths = sorted(_folder(writer).glob("*/*.npy"))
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


def drop(writer: Writer) -> None:
    shutil.rmtree(_folder(writer), ignore_errors=True)
