"""Where a volume waits for a later stage: in memory, or in a file for each block in the job's folder.

Each keeps as many of the first channels as its description has.
"""

from collections.abc import Callable, Iterable

import numpy as np

from volnet.geometry import Box
from volnet.jobs.job import Job
from volnet.volumes import ArrayVolume, Volume, VolumeInfo


def _kept(array: np.ndarray, info: VolumeInfo, box: Box) -> np.ndarray:
    return array[: info.channels].reshape(info.shape_of(box))


class InMemory(ArrayVolume):
    def __init__(self, name: str, info: VolumeInfo) -> None:
        super().__init__(np.zeros(info.array_shape, info.dtype), name=name)
        self.info = info

    def write(self, box: Box, array: np.ndarray) -> None:
        self.array[..., *box.slices] = _kept(array, self.info, box)


class InFiles(Volume):
    """No two machines write one file. `blocks` gives those that may touch a box.

    The blocks that start at one place along `axis` have a folder, so that they can be deleted together.
    """

    def __init__(
        self, name: str, info: VolumeInfo, job: Job, blocks: Callable[[Box], Iterable[Box]], axis: int = 0
    ) -> None:
        self.name, self.info, self.axis, self._job, self._blocks = name, info, axis, job, blocks

    def _file(self, block: Box) -> str:
        across = list(block.start)
        return "blocks/{}/{}_{}.npy".format(across.pop(self.axis), *across)

    def delete(self, starts: Iterable[int]) -> None:
        for start in starts:
            self._job.delete(f"blocks/{start}")

    def write(self, block: Box, array: np.ndarray) -> None:
        with self._job.saving(self._file(block)) as file:
            np.save(file, _kept(array, self.info, block))

    def write_zeros(self, block: Box) -> None:
        """As one number, so that a file that is missing is never taken for a block without objects."""
        with self._job.saving(self._file(block)) as file:
            np.save(file, np.zeros((), self.info.dtype))

    def _read(self, box: Box) -> np.ndarray:
        array = np.zeros(self.info.shape_of(box), self.info.dtype)
        for block in self._blocks(box):
            if (shared := block.intersect(box)).size:
                stored = np.load(self._job.folder / self._file(block), mmap_mode="r")
                if stored.ndim:
                    array[..., *shared.relative_to(box).slices] = stored[
                        ..., *shared.relative_to(block).slices
                    ]
        return array

    def identity(self) -> str:
        raise NotImplementedError("a job knows it by its inputs")
