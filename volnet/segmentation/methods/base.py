"""What a segmentation method says of itself. A new one needs only a `name`, and `label` or `label_part`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.layouts import Offsets
from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple
from volnet.kernels import graph as kernels
from volnet.options import Options, number, option
from volnet.segmentation.background import NO_BACKGROUND, in_objects
from volnet.segmentation.regions import Fragments, RegionGraph, Scoring
from volnet.volumes import Volume

DEFAULT_METHOD = "agglomerate"
TIDYING = ("min_size", "singletons")  # the options that apply last, to the segments


def stated(volume: Volume, key: str, most: float = 1) -> Any:
    """A number that training chose and put among the attributes of its affinities, or None."""
    value = volume.info.attrs.get(key)
    if value is not None and not (isinstance(value, int | float) and 0 <= value <= most):
        flag = key.replace("_", "-")
        raise InputError(f"{volume.name} states the {flag} {value!r}, which cannot be one. Give --{flag}.")
    return value


@dataclass(frozen=True)
class Method(Options):
    """A method with the values of its options: everything that shapes the labels but the threshold."""

    name: ClassVar[str]
    revision: ClassVar[int] = 1  # to be raised whenever the same options come to give other labels
    threshold: ClassVar[float] = 0.5  # the default
    sweep: ClassVar[Sequence[float]] = (0.3, 0.4, 0.5, 0.6, 0.7)  # the thresholds that `evaluate` tries
    exact: ClassVar[bool] = True  # whether blocks with their `context` give the labels of the whole volume
    merges: ClassVar[bool] = False  # whether `label` makes fragments, at the threshold 1, for `merge`
    merge_options: ClassVar[Sequence[str]] = ()  # those that leave the fragments as they are
    split_faces: ClassVar[float] = 0.0  # the share of a block's face voxels that become pieces of their own

    voxel_size: Spacing | None = None
    min_size: int | None = option(
        None,
        "Smaller segments join their best neighbour, or with none get label 0.  "
        "[default: as the file states, else 0]",
        number(int),
        "VOXELS",
        shapes=True,
    )
    singletons: str = option(
        "keep",
        "Whether a segment of one voxel keeps an id, or becomes 0 as in ZNN.",
        choices=("keep", "background"),
        shapes=True,
    )
    background: float | None = option(
        None,
        "Voxels with no foreground, or else no edge, above this get label 0. With -1, none do.  "
        "[default: as the file states, else 0.5 for objects on a background and 0 for dense ones]",
        number(float, -1, 1),
        "LEVEL",
        shapes=True,
    )

    def check(self) -> None:
        if self.background == 1:
            raise InputError("--background is 1. Give an affinity below 1, or -1 for none.")

    @property
    def absorbs(self) -> bool:
        """Whether small segments join their neighbours."""
        return (self.min_size or 0) > 1

    @property
    def absorbed_size(self) -> int:
        """The size below which they do."""
        return min(self.min_size or 0, 2**62)

    @property
    def usual_regions(self) -> float:
        """The regions that `label` makes for each voxel, on predictions like those for FIB-25."""
        return 0.003 if self.merges or self.singletons == "background" else 0.1

    @property
    def least_size(self) -> int:
        """The size below which a segment gets label 0, once it has no neighbour to join."""
        return 0 if self.background == NO_BACKGROUND else self.min_size or 0

    def values(self) -> dict[str, Any]:
        """Its name and the options that are set, for a report."""
        return {"method": self.name} | {key: value for key, value in vars(self).items() if value is not None}

    # What training chose.

    def as_trained(self, volume: Volume, thresholds: Sequence[float]) -> Self:
        """With the values that the volume states, where the user gave none."""
        background = stated(volume, "background") if self.background is None else self.background
        least = stated(volume, "min_size", 2**62) if self.min_size is None else self.min_size
        return replace(self, background=background, min_size=int(least or 0))

    def is_trained(self, attrs: Mapping[str, Any]) -> bool:
        """Whether this is the score that the stated threshold was chosen for."""
        return self.name == attrs.get("method", DEFAULT_METHOD)

    def knows_threshold(self, volume: Volume) -> bool:
        """Where training needed a threshold for another score, no default is known to fit."""
        return volume.info.attrs.get("threshold") is None or self.is_trained(volume.info.attrs)

    def usual_threshold(self, volume: Volume) -> float | None:
        """The one to use where none is given: training's, else the default, or None if neither fits."""
        if self.is_trained(volume.info.attrs) and (chosen := stated(volume, "threshold")) is not None:
            return float(chosen)
        return self.threshold if self.knows_threshold(volume) else None

    # What a block needs. `Source` has a drawing.

    def context(self, offsets: Offsets, shape: Triple) -> Triple:
        """How far away the voxels that decide one's label can be, in a volume of this shape."""
        return 1, 1, 1  # for the edges that decide the `foreground`

    def halo(self, offsets: Offsets) -> tuple[Triple, Triple]:
        """Its thickness before a block, and after it."""
        return (1, 1, 1), (0, 0, 0)

    def aligned(self, box: Box) -> Box:
        """The box to read, where the method has a grid that all blocks should share."""
        return box

    def voxel_bytes(self, channels: int) -> int:
        """The memory for each voxel at the peak of `label`, on predictions like those for FIB-25."""
        return 24

    # Labelling and joining.

    def foreground(self, affinities: Affinities, mask: np.ndarray | None) -> np.ndarray | None:
        """The mask, less the voxels at or below the background's level."""
        level = self.background or 0.0
        found = None if level < 0 else in_objects(affinities, level)
        return mask if found is None else found if mask is None else found & mask

    def prepare(self, affinities: Affinities) -> Affinities:
        """Only the channels, and the precision, that the method uses."""
        return affinities

    def label(self, affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
        """`int32` or `int64` labels, numbered from 1 in scan order, with 0 outside the mask."""
        raise NotImplementedError

    def label_part(
        self, affinities: Affinities, threshold: float, mask: np.ndarray | None, part: Box
    ) -> np.ndarray:
        """The labels of a box alone. The rest is its context."""
        labels = self.label(affinities, threshold, mask)
        return (
            labels if part.shape == labels.shape else kernels.relabelling.compacted(labels[part.slices], None)
        )

    def joined(self, overlaps: np.ndarray) -> np.ndarray:
        """Of the `overlaps` of two blocks' labels in a halo, the rows whose labels are one."""
        return overlaps

    @property
    def scoring(self) -> Scoring:
        return Scoring()

    def merge(self, fragments: Fragments, floor: float | None) -> RegionGraph:
        """The merges of every threshold from `floor` up. With None, the whole graph, to be saved."""
        raise NotImplementedError
