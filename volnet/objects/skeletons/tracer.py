"""Labels to centre lines, a cell at a time.

    cell     depths, a graph of bricks, and TEASAR, which must also reach the crossings on the cell's faces
    object   the cells' trees are welded at the crossings, and TEASAR picks the final tree from them

Neighbouring cells share a plane of voxels, and find the same depths and crossings in it. An object that runs
along that plane has a line on both sides, and the second TEASAR keeps the better one.

Depths are exact as far as a cell's context goes. Greater ones come from labels sampled on coarser lattices.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Spacing, Triple, spacing, triple
from volnet.kernels.skeletons import bricks
from volnet.kernels.skeletons.depth import depth
from volnet.kernels.skeletons.routes import route
from volnet.kernels.skeletons.teasar import ROOT, UNUSED, teasar
from volnet.kernels.skeletons.trees import finish
from volnet.objects.cells import Cells, number_ids
from volnet.objects.parts import Parts
from volnet.objects.skeletons.lattices import interpolate, on_lattice
from volnet.objects.skeletons.skeleton import Skeleton

CELL_BRICKS = 48
_BRICK_SIDE, _LONGEST_BRICK = 3, 8  # in voxels, were they cubes; and along any axis
_EXACT_BRICKS = 8
_COARSER = 8  # each lattice measures so many times as far as the one before

Samples = Callable[[int, Box], np.ndarray]
"""The labels in a box of the lattice with this number."""


@dataclass(frozen=True)
class Tracer:
    """A branch must reach further from the tree than `scale` radii and `length`, in `voxel_size`'s unit."""

    box: Box
    voxel_size: Spacing
    scale: float
    length: float
    wanted: tuple[int, ...] = ()

    @functools.cached_property
    def brick(self) -> Triple:
        side = _BRICK_SIDE * math.cbrt(math.prod(self.voxel_size))
        return triple(min(max(round(side / size), 1), _LONGEST_BRICK) for size in self.voxel_size)

    @property
    def lattices(self) -> tuple[Triple, Triple]:
        return self.brick, triple(_COARSER * side for side in self.brick)

    @functools.cached_property
    def exact(self) -> float:
        """How deep depths are exact."""
        return _EXACT_BRICKS * float(np.multiply(self.brick, self.voxel_size).min())

    @property
    def cells(self) -> Cells:
        context = triple(math.ceil(self.exact / size) + 1 for size in self.voxel_size)
        return Cells(self.box, triple(CELL_BRICKS * side for side in self.brick), context)

    def split(self, cell: Box, labels: np.ndarray, samples: Samples) -> Parts:
        """The segments of each object's lines in a cell, as pairs of voxels."""
        codes, ids = number_ids(labels, self.wanted)
        core = cell.grow(0, 1).intersect(self.box)
        inner = core.relative_to(self.cells.around(cell))
        pairs, radii, owners = np.empty((0, 2), np.int64), np.empty((0, 2), np.float32), codes.ravel()[:0]
        if codes[inner.slices].any():
            depths = self._deepened(depth(codes, inner, self.voxel_size, self.exact), core, samples)
            crossings = np.pad(self._crossings(codes[inner.slices], depths, cell), 1)
            codes, depths = np.pad(codes[inner.slices], 1), np.pad(depths, 1)
            pairs = self._trace(codes, depths, np.flatnonzero(crossings))
            pairs = pairs[codes.take(pairs[:, 0]).argsort(kind="stable")]
            radii, owners = depths.take(pairs), codes.take(pairs[:, 0])
            voxels = np.add(np.unravel_index(pairs, codes.shape), np.reshape(core.start, (3, 1, 1)) - 1)
            pairs = np.ravel_multi_index(tuple(voxels), self.box.shape)
        present, counts = np.unique(owners, return_counts=True)
        return Parts(ids[present], {"voxels": pairs, "radii": radii}, {"voxels": counts, "radii": counts})

    def _deepened(self, depths: np.ndarray, core: Box, samples: Samples) -> np.ndarray:
        limit = self.exact
        for level, steps in enumerate(self.lattices):
            if not (deep := depths >= 0.999 * limit).any():
                break
            sizes, own = spacing(np.multiply(steps, self.voxel_size)), on_lattice(core, steps).grow(1)
            reach = triple(math.ceil(_COARSER * limit / size) for size in sizes)
            box = own.grow(reach).intersect(on_lattice(self.box, steps))
            own = own.intersect(box)
            coarse = depth(number_ids(samples(level, box))[0], own.relative_to(box), sizes, _COARSER * limit)
            coarse += min(sizes) / 2  # the nearest step that holds a boundary has it mostly in its far half
            np.maximum(depths, interpolate(coarse, own, steps, core), out=depths, where=deep)
            limit *= _COARSER
        return depths

    def _crossings(self, codes: np.ndarray, depths: np.ndarray, cell: Box) -> np.ndarray:
        found = np.zeros(codes.shape, bool)
        for axis in range(3):
            for end in [0] * (cell.start[axis] > 0) + [-1] * (cell.stop[axis] < self.box.stop[axis]):
                own, deep, marks = (np.moveaxis(each, axis, 0)[end] for each in (codes, depths, found))
                marks |= bricks.find_peaks(own, deep, np.delete(self.voxel_size, axis), self.exact)
        return found

    def _trace(self, codes: np.ndarray, depths: np.ndarray, crossings: np.ndarray) -> np.ndarray:
        nodes, voxels = bricks.find_nodes(codes, depths, self.brick)
        places, radii = self._places(voxels, codes.shape), depths.take(voxels).astype(float)
        edges, required = bricks.find_edges(codes, nodes, len(voxels)), nodes.take(crossings)
        # A line that covers a branch here may be dropped later, so more branches are kept than will stay.
        parents = teasar(places, radii, edges, self.scale * radii + self.length / 2, required)
        used = np.flatnonzero(parents != UNUSED)
        above = np.where(
            parents[used] == ROOT, used, parents[used]
        )  # a piece of one node needs a segment too
        pairs = np.column_stack([np.append(voxels[used], crossings), voxels[np.append(above, required)]])
        return route(codes, nodes, pairs, math.prod(self.brick))

    def _places(self, voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.column_stack(np.unravel_index(voxels, shape)) * np.array(self.voxel_size)

    def join(self, parts: Parts) -> Skeleton:
        """From an object's segments, in the unit of `voxel_size`, from the centre of the first voxel."""
        voxels, first, ends = np.unique(parts.arrays["voxels"], return_index=True, return_inverse=True)
        places, radii = self._places(voxels, self.box.shape), parts.arrays["radii"].take(first).astype(float)
        edges = ends.reshape(-1, 2).astype(np.int32)
        parents = teasar(places, radii, edges, self.scale * radii + self.length, edges[:0, 0])
        free = np.minimum(radii, self.exact) - math.hypot(*self.voxel_size) / 2
        return Skeleton(*finish(parents, places, radii, free))
