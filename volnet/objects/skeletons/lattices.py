"""Labels sampled on coarse lattices, from which the radii of thick objects are measured."""

from collections.abc import Sequence

import numpy as np

from volnet.geometry import Box, Triple, triple
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage, block_stage
from volnet.jobs.tiling import Tiling
from volnet.volumes import Volume

_SECONDS_PER_VOXEL = 5e-9


def sample(labels: np.ndarray, steps: Triple) -> np.ndarray:
    """The label of each step whose voxels all have the same, and else 0. So no boundary is missed."""
    for axis, step in enumerate(steps):
        firsts = np.moveaxis(labels[(*[slice(None)] * axis, slice(None, None, step))].copy(), axis, 0)
        for others in (np.moveaxis(labels, axis, 0)[k::step] for k in range(1, step)):
            firsts[: len(others)] *= firsts[: len(others)] == others
        labels = np.moveaxis(firsts, 0, axis)
    return labels


def on_lattice(box: Box, steps: Triple) -> Box:
    return Box(triple(np.floor_divide(box.start, steps)), triple(-(-np.array(box.stop) // steps)))


def interpolate(values: np.ndarray, known: Box, steps: Triple, box: Box) -> np.ndarray:
    """In `box`, from the `known` part of the lattice. A voxel's value is the same in any box."""
    for axis, step in enumerate(steps):
        low, past = np.divmod(np.arange(box.start[axis], box.stop[axis]) - step // 2, step)
        a, b = (values.take(low + k - known.start[axis], axis, mode="clip") for k in (0, 1))
        b -= a
        b *= np.float32(past / step).reshape(-1, *[1] * (2 - axis))
        values = np.add(a, b, out=a)
    return values


class LatticeFiles:
    """A file for each block and lattice, in the job's folder. A block is whole steps."""

    def __init__(self, job: Job, volume: Volume, tiling: Tiling, lattices: Sequence[Triple]) -> None:
        self.job, self.volume, self.tiling, self.lattices = job, volume, tiling, lattices

    def stage(self) -> Stage:
        info, files = self.volume.info, len(self.tiling) * len(self.lattices)
        disk = sum(on_lattice(info.box, steps).size for steps in self.lattices) * info.voxel_bytes
        cost = Cost(
            info.box.size * _SECONDS_PER_VOXEL, 2 * self.tiling[0].size * info.voxel_bytes, disk, files
        )
        return block_stage(
            "samples",
            "Sampling",
            self.tiling,
            read=self.volume.read,
            compute=lambda _, labels: [sample(labels, steps) for steps in self.lattices],
            write=self._save,
            cost=lambda: cost,
        )

    def _file(self, block: int, level: int) -> str:
        return f"samples/{block // 1000}/{block}-{level}.npy"

    def _save(self, box: Box, levels: Sequence[np.ndarray]) -> None:
        for level, labels in enumerate(levels):
            with self.job.saving(self._file(self.tiling.touching(box)[0], level)) as file:
                np.save(file, labels)

    def read(self, level: int, box: Box) -> np.ndarray:
        steps, labels = self.lattices[level], np.empty(box.shape, self.volume.info.dtype)
        for block in self.tiling.touching(box.scaled(steps)):
            stored = np.load(self.job.folder / self._file(block, level), mmap_mode="r")
            shared = (own := on_lattice(self.tiling[block], steps)).intersect(box)
            labels[shared.relative_to(box).slices] = stored[shared.relative_to(own).slices]
        return labels
