"""Read any box of an image with its defects repaired, as a survey of the whole volume found them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.inference.images import defects
from volnet.inference.images.margins import in_margins
from volnet.inference.images.statistics import read_finite
from volnet.volumes import Volume

_LONGEST_GAP = 8
_LONGEST_GAP_AT_END = 2


@dataclass(frozen=True)
class Repairs:
    """What is wrong with an image, in its own grey values."""

    fills: np.ndarray
    """`(n, channel)`: the values of flat margins and dead lines."""
    margins: np.ndarray
    """The lines that cut off other margins, for `in_margins`."""
    lost: np.ndarray
    """Whether each section shows nothing."""
    torn: np.ndarray
    """Whether each section lacks much that its neighbours show."""
    limits: np.ndarray
    """`(channel, section, 3)`, for `defects.despike`."""
    bridges: bool = True
    """Whether a section may stand in for its neighbour. To a 2D net, they are separate pictures."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Repairs":
        arrays = {key: np.array(value) for key, value in stored.items() if key != "bridges"}
        return cls(**arrays, bridges=stored["bridges"])

    @functools.cached_property
    def bridged(self) -> np.ndarray:
        """Whether each section is in a gap short enough to predict across. Other lost ones are margins."""
        bridged = (self.lost | self.torn) & self.bridges
        for start, stop in defects.runs(bridged):
            ends = int(start == 0) + int(stop == len(bridged))
            bridged[start:stop] = stop - start <= (_LONGEST_GAP, _LONGEST_GAP_AT_END, 0)[ends]
        return bridged

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """The section that stands in for each, or -1: the nearest in a gap, a mirrored one in a margin."""
        missing = self.lost | self.bridged
        sources, whole = defects.mirror_sources(missing), np.flatnonzero(~missing)
        for z in np.flatnonzero(self.bridged):
            sources[z] = whole[np.abs(whole - z).argmin()]
        return sources

    @functools.cached_property
    def _within_sections(self) -> bool:
        return bool(len(self.fills) or self.margins.any())

    @property
    def any_blank(self) -> bool:
        return bool(self._within_sections or (self.lost & ~self.bridged).any())

    def outside(self, volume: Volume, box: Box) -> np.ndarray:
        """The voxels of a box that are blank and not bridged, so that no object lies there."""
        own, outside = np.arange(box.start[0], box.stop[0]), np.zeros(box.shape, bool)
        if self._within_sections:
            wide = self._around(volume, box, defects.FLAT_HALO)
            blank = defects.without_lines(self._blank(volume, read_finite(volume, wide), wide))
            blank = blank[:, *box.relative_to(wide).slices[1:]]
            sources = np.where(self.bridged[own], self.sources[own], own)
            outside = blank[own - wide.start[0]] & blank[sources - wide.start[0]]
        outside[self.lost[own] & ~self.bridged[own]] = True
        return outside

    def read(self, volume: Volume, box: Box, centre: np.ndarray, gain: np.ndarray) -> np.ndarray:
        """The repaired float32 `(value - centre) * gain` in a box. Both are `(channel, section)`."""
        near = self._around(volume, box, 1)
        for halo in (defects.FLAT_HALO, defects.HALO) if self._within_sections else (1,):
            wide = self._around(volume, box, halo)
            blank = self._blank(volume, values := read_finite(volume, wide), wide)
            kept, sections = near.relative_to(wide).slices, near.slices[0]
            if not (gaps := blank[kept][~self.lost[sections]].any()):
                break
        exact = np.result_type(values.dtype, np.float32)  # float32 cannot hold 32-bit grey values
        image = values[:, *kept].astype(exact)
        if gaps:
            mirrored, far = defects.filled(values, blank, kept[1:])
            image[:] = np.where(far, centre[:, sections, None, None], mirrored)
        for channel, limits in zip(image, self.limits[:, sections], strict=True):
            defects.despike(channel, limits)
        image -= centre[:, sections, None, None].astype(exact)
        image *= gain[:, sections, None, None].astype(exact)
        if gaps and self.bridges:
            defects.fill_across(image, blank[kept])
        for z in np.flatnonzero((self.lost | self.bridged)[box.slices[0]]) + box.start[0] - near.start[0]:
            source = self.sources[sections][z]
            other = image[:, source - near.start[0]] if source >= 0 else 0
            np.copyto(image[:, z], other, where=blank[kept][z])
        return np.ascontiguousarray(image[:, *box.relative_to(near).slices], np.float32)

    def _around(self, volume: Volume, box: Box, halo: int) -> Box:
        """A box with a halo in y and x, and with the sections that stand in for its own."""
        first, last = box.start[0], box.stop[0] - 1
        used = [first, last, *(z for z in self.sources[box.slices[0]].tolist() if z >= 0)]
        grown = box.grow((first - min(used), halo, halo), (max(used) - last, halo, halo))
        grown = grown.grow((defects.ACROSS * self._within_sections, 0, 0))
        return grown.intersect(volume.info.box)

    def _blank(self, volume: Volume, values: np.ndarray, box: Box) -> np.ndarray:
        blank = in_margins(self.margins, volume.info.shape, box)
        if len(self.fills) and (flat := defects.flat_voxels(values)).any():
            blank |= flat & np.all([np.isin(*each) for each in zip(values, self.fills.T, strict=True)], 0)
        blank[self.lost[box.slices[0]]] = True
        return blank
