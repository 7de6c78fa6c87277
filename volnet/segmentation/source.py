"""What a segmentation reads, and how much of it each block needs.

    | context  | halo |      block      | halo |  context |     read
               |            labelled           |

The context makes the choices of the labelled voxels those of the whole volume. The halo holds the far ends of
the edges that start in the block, and lies in other blocks, whose labels it is compared with.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from volnet.affinities.checks import sample_boxes
from volnet.affinities.edges import Affinities, interpret, is_binary
from volnet.affinities.ids import renumber
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout
from volnet.geometry import Box, Triple
from volnet.kernels import graph as kernels
from volnet.segmentation.background import USUAL_BACKGROUND, shows_background
from volnet.segmentation.methods.base import Method
from volnet.volumes import Volume, crop
from volnet.volumes.cutting import read_until_shown


@dataclass(frozen=True)
class Block:
    """The voxels in `Source.needed` of one block."""

    affinities: Affinities | None
    mask: np.ndarray | None
    fragments: np.ndarray | None


@dataclass(frozen=True)
class Source:
    """Volumes of one shape. `first` holds affinities in `layout` or, with None, is `fragments` itself."""

    first: Volume
    layout: Layout | None
    method: Method
    mask: Volume | None = None
    fragments: Volume | None = None
    in_memory: Affinities | None = None  # those of `first`, which need no second check and no copy

    @property
    def box(self) -> Box:
        return self.first.info.box

    @property
    def volumes(self) -> dict[str, Volume]:
        named = {"input": self.first, "mask": self.mask, "fragments": self.fragments}
        return {name: volume for name, volume in named.items() if volume}

    @functools.cached_property
    def halo(self) -> tuple[Triple, Triple]:
        return self.method.halo(self.layout.offsets) if self.layout else ((0, 0, 0), (0, 0, 0))

    @functools.cached_property
    def context(self) -> Triple:
        if self.layout is None or self.fragments:
            return 0, 0, 0
        return self.method.context(self.layout.offsets, self.box.shape)

    @property
    def margin(self) -> np.ndarray:
        """How much more than a block is read, along each axis."""
        return np.add(*self.halo) + 2 * np.array(self.context)

    def cropped(self, box: Box) -> "Source":
        mask, fragments = (each and crop(each, box) for each in (self.mask, self.fragments))
        return Source(crop(self.first, box), self.layout, self.method, mask, fragments)

    def with_survey(self, binary: bool | None, background: float | None) -> "Source":
        """With what no block can tell: `Layout.binary`, and the level of the background."""
        layout = self.layout and replace(self.layout, binary=binary)
        return replace(self, layout=layout, method=replace(self.method, background=background))

    def surveyed(self, *, thorough: bool = True) -> "Source":
        """With what samples of the volume say, so that every block is read alike.

        Where they hold no byte above 1, a `thorough` survey reads on until it finds one, or has seen enough.
        """
        if self.layout is None:
            return self
        first, info, level = self.first, self.first.info, self.method.background
        parts = read_until_shown(first, thorough=thorough or info.dtype.itemsize > 1)
        is_predicted = "method" in info.attrs and info.dtype == np.uint8  # a trained net's bytes run to 255
        is_unknown = self.layout.binary is not False and not (self.in_memory or is_predicted)
        binary = is_unknown and info.dtype.kind == "u" and is_binary(parts, first.name)
        if level is None and not self.fragments:
            if shows_background(self.with_survey(binary, level).affinities, self.mask, info.shape):
                level = USUAL_BACKGROUND
            elif "method" in info.attrs and info.dtype == np.float32:
                level = 0.0  # a trained net's float is 0 only where a mask was
        return self.with_survey(binary, level)

    @functools.cached_property
    def fragment_density(self) -> tuple[float, float]:
        """For each voxel, the given fragments that fit into a sample, and their contacts."""
        if not self.fragments:
            return 0.0, 0.0
        found = np.zeros(3)
        for box in sample_boxes(self.box.shape):
            labels = renumber(self.fragments.read(box), self.mask.read(box) if self.mask else None)[0]
            inner = Box.of(box.shape).grow(-np.less(box.shape, self.box.shape).astype(int))
            sizes = np.bincount(labels.ravel())
            small = sizes == np.bincount(labels[inner.slices].ravel(), minlength=len(sizes))
            levels = np.zeros((3, *box.shape), np.uint8)
            rows = kernels.pairs.contacts(labels, levels, np.array(DEFAULT_OFFSETS))
            found += small[1:].sum(), small[rows[:, 0]].sum(), inner.size
        return found[0] / found[2], found[1] / found[2]

    def labelled(self, block: Box) -> Box:
        return block.grow(*self.halo).intersect(self.box)

    def needed(self, block: Box) -> Box:
        return self.method.aligned(self.labelled(block).grow(self.context).intersect(self.box))

    def read(self, block: Box) -> Block | None:
        """What a block needs, or None if it is one of several and the mask leaves nothing of it."""
        box = self.needed(block)
        mask = self.mask.read(box) if self.mask else None
        if mask is not None and block != self.box and not mask[block.relative_to(box).slices].any():
            return None
        fragments = self.fragments.read(box) if self.fragments else None
        if self.layout is None:
            return Block(None, mask, fragments)
        affinities = self.affinities(box)
        mask = mask if self.fragments else self.method.foreground(affinities, mask)
        return Block(self.method.prepare(affinities), mask, fragments)

    def affinities(self, box: Box) -> Affinities:
        if self.in_memory:
            return self.in_memory.crop(box)
        assert self.layout
        return interpret(self.first.read(box), self.layout, self.first.name, box.start)
