"""What each output of `segment` is made from, and how those of volnet 1 are known.

That version knew no background, and always favoured segments of `FAVOUR_SMALL` voxels.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.affinities.checks import sample_boxes
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import Box, Triple, triple
from volnet.segmentation.background import NO_BACKGROUND
from volnet.segmentation.methods.agglomerate import FAVOUR_SMALL, Agglomerate
from volnet.segmentation.methods.base import TIDYING
from volnet.segmentation.regions import FRAGMENTS
from volnet.segmentation.source import Source

_UNTIDIED_1 = {"min_size": 0, "singletons": "keep"}
_UNSET_1 = ("fragments_per_section", "quantile", "favour_small", "long_range", "bias", "strides")
_SAMPLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Recipes:
    """`given` has the method's options that the user gave, and `digest` is that of a saved graph to cut."""

    source: Source
    given: Mapping[str, Any]
    digest: str | None
    block: Triple | None
    dtype: np.dtype

    def labels(self, threshold: float) -> Recipe:
        version_1 = fingerprint("segment", self._common, self.dtype, (self._settings_1, threshold))
        return self._recipe({"threshold": threshold, "dtype": self.dtype}, (), version_1, [threshold])

    def fragments(self) -> Recipe:
        key = "fragments", self.given.get("fragments_per_section")
        version_1 = fingerprint("segment", self._common, self.dtype, key)
        later = *TIDYING, *self.source.method.merge_options
        return self._recipe({"output": "fragments", "dtype": self.dtype}, later, version_1, [FRAGMENTS])

    def graph(self) -> Recipe:
        identities = [volume.identity() for volume in self.source.volumes.values()]
        version_1 = fingerprint(self._common, self._settings_1 | _UNTIDIED_1, identities)
        return self._recipe({"output": "graph"}, TIDYING, version_1, self.source.method.sweep)

    def _recipe(
        self, values: dict[str, Any], later: Sequence[str], version_1: str, tried: Sequence[float]
    ) -> Recipe:
        """`later` are the options that apply after this output is made."""
        method, (layout, digest, _, block) = self.source.method, self._common
        shaping = {key: value for key, value in method.shaping().items() if key not in later}
        values |= {"method": method.name, "layout": layout, "graph": digest, "block": block} | shaping
        is_current = functools.cache(lambda: self._same_as_version_1(tried))
        old = version_1 if self.given.keys() <= {*_UNSET_1, *_UNTIDIED_1} else None
        return Recipe("segment", method.revision, self.source.volumes, values, old, is_current)

    @property
    def _common(self) -> tuple[Any, ...]:
        source, layout = self.source, self.source.layout
        block = None if source.method.exact else Box.of(self.block or source.box.shape).intersect(source.box)
        edges = layout and (layout.offsets, layout.inverted, layout.is_map)
        return edges, self.digest, bool(source.mask), block

    @property
    def _settings_1(self) -> dict[str, Any]:
        method = {"method": self.source.method.name, "voxel_size": self.source.method.voxel_size}
        return method | dict.fromkeys(_UNSET_1) | _UNTIDIED_1 | dict(self.given)

    def _same_as_version_1(self, thresholds: Sequence[float]) -> bool:
        """Whether both rules give the same labels: in all of a small volume, or in samples of a large one."""
        from volnet.segmentation.cuts import cuts_of_one_block  # which loads numba

        source = self.source.surveyed(thorough=False)
        if source.layout is None:
            return True
        both = source, by_version_1(source, self.given, source.layout.binary)
        side = round((_SAMPLE_BYTES / source.method.voxel_bytes(len(source.layout.offsets))) ** (1 / 3))
        for box in sample_boxes(source.box.shape, triple(side)):
            now, then = (cuts_of_one_block(each.cropped(box), thresholds) for each in both)
            if not all(np.array_equal(a.labels(), b.labels()) for a, b in zip(now, then, strict=True)):
                return False
        return True


def by_version_1(source: Source, given: Mapping[str, Any], binary: bool | None) -> Source:
    if isinstance(source.method, Agglomerate) and "favour_small" not in given:
        source = replace(source, method=replace(source.method, favour_small=FAVOUR_SMALL, model=None))
    return source.with_survey(binary or source.first.info.dtype == np.uint16, NO_BACKGROUND)
