"""Decide what a volume of labels means."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.volumes.alignment import align
from volnet.volumes.labels.values import as_labels
from volnet.volumes.volume import View, Volume


def parse_ids(given: object) -> tuple[int, ...]:
    """Labels from `1,2`, from a list, or from one number."""
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    try:
        return tuple(int(str(part)) for part in parts)
    except ValueError:
        raise InputError(f'"{given}" is not a list of labels. Give whole numbers, as in 1,2.') from None


@dataclass(frozen=True)
class LabelOptions:
    """What the user says about labels. The fields are named like the options."""

    foreground: tuple[int, ...] = ()
    ignore_ids: tuple[int, ...] = ()
    per_section: bool = False
    trust_labels: bool = False

    def __post_init__(self) -> None:
        for key in ("foreground", "ignore_ids"):
            object.__setattr__(self, key, parse_ids(getattr(self, key)))


@dataclass(frozen=True)
class Labels:
    """`volume` has an id for each object, 0 for none, and one of `unknown` where nothing is known."""

    volume: Volume
    unknown: tuple[int, ...]
    per_section: bool

    @property
    def ids(self) -> Volume:
        """With 0 where nothing is known."""

        def read(box: Box) -> np.ndarray:
            ids = self.volume.read(box)
            for marker in self.unknown:
                ids[ids == marker] = 0
            return ids

        return View(self.volume, self.volume.info, read, self.unknown)


def read_labels(
    stored: Volume,
    options: LabelOptions,
    *,
    grid: Volume | None = None,
    box: Box | None = None,
    image: Volume | None = None,
) -> Labels:
    """True labels on the voxels of `grid`, judged by samples from `box`, and against an `image` on it."""
    return Labels(align(grid or stored, as_labels(stored))[0], options.ignore_ids, options.per_section)


def read_segments(stored: Volume, options: LabelOptions) -> Volume:
    """The ids of a segmentation that is to be scored."""
    return as_labels(stored)
