"""Labels to closed surfaces, a cell at a time.

    cell     marching cubes, smoothing, and simplification but for the vertices on the cell's faces
    object   the fragments are welded at those seams, which are then simplified too

A cell's context covers all that smoothing depends on, so both sides of a seam put it in the same place.
"""

import math
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Spacing, triple
from volnet.kernels.meshes.collapse import simplify
from volnet.kernels.meshes.cubes import Surface, cut_cubes, march
from volnet.kernels.meshes.fragments import on_faces, trim, weld
from volnet.kernels.meshes.smoothing import restore_volume, smooth, vertex_normals
from volnet.objects.cells import Cells, number_ids
from volnet.objects.meshes.formats import Mesh
from volnet.objects.parts import Parts

CELL = 128

_EMPTY: dict[str, np.ndarray] = {
    "corner": np.empty((0, 3), np.int64),
    "voxels": np.empty(0, np.int64),
    "vertices": np.empty((0, 3), np.float32),
    "faces": np.empty((0, 3), np.uint32),
    "seam": np.empty(0, np.uint32),  # the vertices that other fragments have too
    "lines": np.empty(0, np.int64),  # what names them in the whole volume
    "points": np.empty((0, 3), np.float32),  # the smoothed vertices that faces at the seam stand for
    "normals": np.empty((0, 3), np.float32),
    "owners": np.empty(0, np.uint32),
}


@dataclass(frozen=True)
class Mesher:
    """`error` is in the unit of `voxel_size`."""

    box: Box
    voxel_size: Spacing
    rounds: int
    error: float
    wanted: tuple[int, ...] = ()

    @property
    def cells(self) -> Cells:
        return Cells(self.box, triple(CELL), triple(2 * self.rounds + 1 + bool(self.rounds)))

    @property
    def _limits(self) -> tuple[float, float]:
        # Along the smoothed surface, a vertex is seldom further away than half a voxel's diagonal.
        return self.error, math.hypot(self.error, math.hypot(*self.voxel_size) / 2)

    def split(self, cell: Box, labels: np.ndarray) -> Parts:
        """The fragment of each object in a cell. It has the cubes whose last corner is one of its voxels."""
        codes, ids = number_ids(labels, self.wanted)
        box = self.cells.around(cell).grow(1)
        core = cell.grow(0, np.equal(cell.stop, self.box.stop).astype(int)).shift(-1).relative_to(box)
        fragments = {}
        for label, cubes in zip(ids[1:].tolist(), cut_cubes(np.pad(codes, 1), len(ids) - 1), strict=True):
            if surface := march(cubes, box, core, linked=self.rounds > 0):
                fragments[label] = self._fragment(surface, box, core)
        return Parts.of(fragments, _EMPTY)

    def _fragment(self, surface: Surface, box: Box, core: Box) -> dict[str, np.ndarray]:
        faces, size = surface.faces, np.array(self.voxel_size)
        used, owners = trim(faces, len(surface.lines))
        vertices = smooth(surface, self.rounds).take(used, 0)
        on_seam = on_faces(vertices, core)
        tracked = {name: _EMPTY[name] for name in ("points", "normals", "owners")}
        if self.error:
            points, moved = vertices * size, vertices * size
            normals = vertex_normals(points, faces)
            faces = simplify(moved, faces, on_seam, points, normals, owners, *self._limits).copy()
            near, left = on_seam[faces].any(axis=1)[owners], trim(faces, len(moved))[0]
            tracked = {"points": points[near], "normals": normals[near], "owners": owners[near]}
            vertices, used, on_seam = moved[left] / size, used[left], on_seam[left]
        seam = np.flatnonzero(on_seam)
        lines = np.add(surface.lines[used[seam]], (*box.start, 0))
        return {
            "corner": np.array([box.start]),
            "voxels": np.array([surface.volume]),
            "vertices": vertices.astype(np.float32),
            "faces": faces,
            "seam": seam,
            "lines": np.ravel_multi_index(tuple(lines.T), (*np.add(self.box.shape, 1), 3), "wrap"),
            **tracked,
        }

    def join(self, parts: Parts) -> Mesh:
        """From an object's fragments, in voxels from the centre of the first."""
        arrays, size = parts.arrays, np.array(self.voxel_size)
        corners, seam = arrays["corner"].astype(float), parts.numbered("seam", "vertices")
        numbers = np.arange(len(arrays["vertices"]), dtype=np.uint32)
        if len(seam):
            _, first, same = np.unique(arrays["lines"], return_index=True, return_inverse=True)
            numbers[seam] = seam[first][same]
        ends = np.array([parts.starts["vertices"], parts.starts["faces"]])
        vertices, faces = weld(arrays["vertices"], arrays["faces"], ends, corners, numbers)
        if self.error and len(seam):
            fixed = np.ones(len(vertices), bool)
            fixed[numbers[seam]] = False
            points = arrays["points"] + (corners * size).repeat(parts.counts["points"], 0)
            vertices *= size
            normals, owners = arrays["normals"].astype(float), parts.numbered("owners", "faces")
            faces = simplify(vertices, faces, fixed, points, normals, owners, *self._limits)
            vertices = vertices[trim(faces, len(vertices))[0]] / size
        restore_volume(vertices, faces, int(arrays["voxels"].sum()))
        return Mesh(vertices, faces)
