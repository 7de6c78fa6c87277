"""The surface of some fragments, in two meshes: one around a point, which is quick, and one for the rest.

No index says where a fragment lies. So the rest is found cell by cell, nearest first: from the cells of its
contacts, and on into each cell that it reaches.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from volnet.geometry import Box, Triple, spacing
from volnet.jobs.tiling import Tiling
from volnet.objects.meshes.formats import Mesh
from volnet.objects.meshes.mesher import Mesher
from volnet.objects.meshes.precomputed import encode_legacy
from volnet.proofreading.graph import Contacts
from volnet.proofreading.page.voxels import Voxels

_CELL = 96  # of the finest voxels
_MOST_CELLS, _MOST_FACES = 1000, 2_000_000


class Surface:
    """Of the fragments that are `members`, which has a flag for each."""

    def __init__(self, voxels: Voxels, members: np.ndarray, point: Triple) -> None:
        self.voxels, self.members, self.point = voxels, members, np.floor_divide(point, voxels.stride)
        box, cell = voxels.coarse.info.box, Tiling(Box.of(voxels.extent(_CELL)), voxels.stride).counts
        self.size = np.multiply(voxels.voxel_size, voxels.stride)
        self.cells, self.mesher = Tiling(box, cell), Mesher(box, spacing(self.size), rounds=2, error=0)
        self.nearest = self.cells.touching(Box.of(cell, self.point - np.floor_divide(cell, 2)))

    def near(self) -> bytes:
        return self._encode(self._mesh(self.cells[index], self._read(index)) for index in self.nearest)

    def far(self, contacts: Contacts, wanted: Callable[[], bool]) -> bytes:
        """It stops early once it is no longer `wanted`."""
        places = contacts.place[self.members[contacts.a] | self.members[contacts.b]]
        voxels = np.unravel_index(places, self.voxels.fragments.info.shape)
        cells = np.transpose(voxels) // np.multiply(self.voxels.stride, self.cells.block)
        seeds = np.unique(np.ravel_multi_index(tuple(cells.T), self.cells.counts)).tolist()
        return self._encode(self._follow({*self.nearest, *seeds}, wanted))

    def _follow(self, seen: set[int], wanted: Callable[[], bool]) -> Iterator[Mesh | None]:
        queue, faces = sorted(map(self._with_distance, seen)), 0
        for _ in range(_MOST_CELLS):
            if not queue or faces > _MOST_FACES or not wanted():
                return
            index = heapq.heappop(queue)[1]
            cell, mask = self.cells[index], self._read(index)
            for other in self._reached(cell, mask) - seen:
                seen.add(other)
                heapq.heappush(queue, self._with_distance(other))
            if index not in self.nearest and (mesh := self._mesh(cell, mask)):
                faces += len(mesh.faces)
                yield mesh

    def _with_distance(self, index: int) -> tuple[float, int]:
        cell = self.cells[index]
        return float(np.linalg.norm((np.add(cell.start, cell.stop) / 2 - self.point) * self.size)), index

    def _read(self, index: int) -> np.ndarray:
        return self.members[self.voxels.coarse.read(self.mesher.cells.around(self.cells[index]))]

    def _reached(self, cell: Box, mask: np.ndarray) -> set[int]:
        """The cells that have a part of the surface within what was read."""
        around = self.mesher.cells.around(cell)
        return {
            index
            for index in self.cells.touching(around)
            if mask[self.cells[index].grow(1).intersect(around).relative_to(around).slices].any()
        }

    def _mesh(self, cell: Box, mask: np.ndarray) -> Mesh | None:
        if not mask.any() or not len((parts := self.mesher.split(cell, mask.view(np.uint8))).ids):
            return None
        vertices = (parts.arrays["vertices"] + parts.arrays["corner"]) * self.voxels.stride + 0.5
        return Mesh(vertices * self.voxels.voxel_size, parts.arrays["faces"])

    def _encode(self, found: Iterable[Mesh | None]) -> bytes:
        meshes = [Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.uint32)), *filter(None, found)]
        starts = np.cumsum([0, *(len(each.vertices) for each in meshes)])
        faces = [each.faces + start for each, start in zip(meshes, starts, strict=False)]
        return encode_legacy(Mesh(np.concatenate([each.vertices for each in meshes]), np.concatenate(faces)))
