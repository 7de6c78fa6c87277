"""`volnet mesh`: a closed surface for each object."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.jobs.runner import run_job
from volnet.objects.meshes import precomputed
from volnet.objects.meshes.formats import Mesh, encode_obj, encode_ply
from volnet.objects.parts import Parts
from volnet.objects.shapes import PRECOMPUTED, ShapeOptions, Shapes, open_shapes
from volnet.options import number, option, takes
from volnet.progress import Progress, silent
from volnet.volumes import Name, Volume

_FORMATS = ("ply", "obj", PRECOMPUTED)
# In voxels. Neuroglancer's format has 16 bits for a fragment, so it is coarser only for the largest objects.
_FILE_PRECISION, _SHARD_PRECISION = 1 / 256, 1 / 8


@dataclass(frozen=True)
class MeshOptions(ShapeOptions):
    format: str | None = option(
        None,
        "The files to write.  [default: ply, or precomputed for X.precomputed]",
        choices=_FORMATS,
    )
    max_error: float | None = option(
        None,
        "How far simplifying may move the surface, in nm (or voxels, with no voxel size). 0 keeps every "
        "triangle.  [default: a quarter of a voxel's longest side]",
        number(float, 0, 1e12),
        "NM",
        shapes=True,
    )
    smooth: int = option(4, "Rounds of smoothing.", number(int, 0, 20), "N", shapes=True)


class Meshes(Shapes):
    command, revision, title, formats, info = "mesh", 1, "Meshing", _FORMATS, precomputed.INFO
    work_bytes = 32

    def __init__(self, volume: Volume, options: MeshOptions, format: str) -> None:
        from volnet.objects.meshes.mesher import Mesher

        super().__init__(volume, options, format)
        if format == PRECOMPUTED:
            precomputed.draco()
        error = max(self.voxel_size) / 4 if options.max_error is None else options.max_error
        self.mesher = Mesher(volume.info.box, self.voxel_size, options.smooth, error, self.wanted)
        self.cells = self.mesher.cells
        self.part_bytes, self.seconds = (1, 4e-7) if error >= max(self.voxel_size) / 16 else (12, 2e-7)

    def split(self, cell: Box, labels: np.ndarray) -> Parts:
        return self.mesher.split(cell, labels)

    def encode(self, parts: Parts) -> tuple[bytes, ...]:
        joined, size = self.mesher.join(parts), np.array(self.voxel_size)
        placed = Mesh(joined.vertices * size + self.first_centre, joined.faces)
        if self.format == PRECOMPUTED:
            return precomputed.encode(placed, _SHARD_PRECISION * size)
        return (
            (encode_ply if self.format == "ply" else encode_obj)(
                placed, self.unit, _FILE_PRECISION * size.min()
            ),
        )


@takes(MeshOptions)
def mesh(labels: Name, output: Name, *, options: MeshOptions, progress: Progress = silent) -> dict[str, Any]:
    """Write a closed surface for each object of `labels` into the folder `output`. Say how far the job is."""
    return run_job(functools.partial(open_shapes, Meshes, labels, output, options), options.cluster, progress)
