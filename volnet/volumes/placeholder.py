"""An output of no voxels, which gives a job that only writes a plain file its lock and its folder."""

from pathlib import Path

import numpy as np

from volnet.progress import Progress
from volnet.volumes.names import VolumeName
from volnet.volumes.options import WriteOptions
from volnet.volumes.output import Output
from volnet.volumes.volume import VolumeInfo
from volnet.volumes.writer import FlatWriter

PLACEHOLDER = VolumeInfo((1, 1, 1), np.dtype(np.uint8))


class _Writer(FlatWriter):
    title = "a file"

    def exists(self) -> bool:
        return False  # the job judges its own file

    def replaced(self) -> list[Path]:
        return []

    def publish(self, progress: Progress) -> None:
        pass


def name_placeholder(path: Path, fingerprint: str, *, overwrite: bool) -> Output:
    name = VolumeName(text=str(path), location=str(path))
    return Output(name, "file", _Writer(name, WriteOptions(overwrite=overwrite)), fingerprint)
