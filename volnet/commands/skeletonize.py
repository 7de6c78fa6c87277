"""`volnet skeletonize`: centre lines with radii for each object."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.objects.parts import Parts
from volnet.objects.shapes import PRECOMPUTED, ShapeOptions, Shapes, open_shapes
from volnet.objects.skeletons import precomputed, swc
from volnet.objects.skeletons.lattices import LatticeFiles
from volnet.options import number, option, takes
from volnet.progress import Progress, silent
from volnet.volumes import Name, Volume

_FORMATS = ("swc", PRECOMPUTED)
_BRANCH_VOXELS = 10


@dataclass(frozen=True)
class SkeletonizeOptions(ShapeOptions):
    format: str | None = option(
        None,
        "The files to write.  [default: swc, or precomputed for X.precomputed]",
        choices=_FORMATS,
    )
    branch_radii: float = option(
        1.5,
        "A branch must reach further from the rest than so many of its radii, plus --branch-length.",
        number(float, 1, 1000),
        "X",
        shapes=True,
    )
    branch_length: float | None = option(
        None,
        f"In nm (or voxels, with no voxel size).  [default: {_BRANCH_VOXELS} voxels, were they cubes]",
        number(float, 0, 1e12),
        "NM",
        shapes=True,
    )


class Skeletons(Shapes):
    command, revision, title, formats, info = "skeletonize", 1, "Tracing", _FORMATS, precomputed.INFO
    work_bytes, part_bytes, seconds = 20, 0.2, 3e-7

    def __init__(self, volume: Volume, options: SkeletonizeOptions, format: str) -> None:
        from volnet.objects.skeletons.tracer import Tracer

        super().__init__(volume, options, format)
        length = options.branch_length
        length = _BRANCH_VOXELS * math.cbrt(math.prod(self.voxel_size)) if length is None else length
        self.tracer = Tracer(volume.info.box, self.voxel_size, options.branch_radii, length, self.wanted)
        self.cells = self.tracer.cells

    def prepare(self, job: Job, tiling: Tiling) -> list[Stage]:
        self.samples = LatticeFiles(job, self.volume, tiling, self.tracer.lattices)
        return [self.samples.stage()]

    def split(self, cell: Box, labels: np.ndarray) -> Parts:
        return self.tracer.split(cell, labels, self.samples.read)

    def encode(self, parts: Parts) -> tuple[bytes, ...]:
        joined = self.tracer.join(parts)
        placed = replace(joined, vertices=joined.vertices + self.first_centre)
        return (precomputed.encode(placed) if self.format == PRECOMPUTED else swc.encode(placed, self.unit),)


@takes(SkeletonizeOptions)
def skeletonize(
    labels: Name, output: Name, *, options: SkeletonizeOptions, progress: Progress = silent
) -> dict[str, Any]:
    """Write the centre lines of each object of `labels` into the folder `output`. Say how far the job is."""
    opener = functools.partial(open_shapes, Skeletons, labels, output, options)
    return run_job(opener, options.cluster, progress)
