"""Planes of 0 that nobody painted, as opposed to those in which there is no object."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from volnet.geometry import Box, triple
from volnet.targets.codes import UNKNOWN
from volnet.training.data.stacks import Stack
from volnet.volumes import View, Volume

_THINNEST = (1, 4, 4)  # fewer empty planes along y or x are a gap between objects
_WIDEST = 1024

log = logging.getLogger(__name__)


def without_unpainted(
    stack: Stack, objects: Sequence[np.ndarray], known: Sequence[np.ndarray]
) -> Stack | None:
    """The stack with its unpainted planes unknown, if it has any. The counts are by axis and plane.

    Real objects taper off. Empty planes are unpainted if they follow one that objects fill, or a section
    whose objects the image still shows in the next.
    """
    box, unpainted = stack.box, []
    for axis, counts in enumerate(objects):
        found = np.zeros(len(counts), bool)
        empty = (counts == 0) & (known[axis] > 0)
        runs = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2)
        usual = np.median(counts[counts > 0]) if counts.any() else np.inf
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= _THINNEST[axis]]:
            found[start:stop] = any(
                0 <= last < len(counts)
                and counts[last] >= usual / 2
                and _ends_abruptly(stack, axis, last, step, counts[last] >= known[axis][last] / 2)
                for last, step in ((start - 1, 1), (stop, -1))
            )
        unpainted.append(found)
        if found.any():
            planes = f"{found.sum()} of the {len(found)} planes along {'zyx'[axis]}"
            log.info("In %s, %s were not painted. They are left out.", stack.name, planes)
    if not any(found.any() for found in unpainted):
        return None

    def known_only(codes: Volume) -> Volume:
        def read(part: Box) -> np.ndarray:
            values = codes.read(part)
            for axis, span in enumerate(part.relative_to(box).slices):
                np.moveaxis(values, axis, 0)[unpainted[axis][span]] = UNKNOWN
            return values

        return View(codes, codes.info, read)

    ends = np.array([np.flatnonzero(~found)[[0, -1]] for found in unpainted]).T
    painted = Box(triple(ends[0]), triple(ends[1] + 1)).shift(box.start)
    codes = {node: known_only(volume) for node, volume in stack.codes.items()}
    return dataclasses.replace(stack, codes=codes, box=painted)


def _ends_abruptly(stack: Stack, axis: int, last: int, step: int, filled: bool) -> bool:
    shape = np.minimum(stack.box.shape, _WIDEST)
    start = (stack.box.shape - shape) // 2
    start[axis], shape[axis] = last, 1
    plane = Box.of(shape, triple(start)).shift(stack.box.start)
    node = next(iter(stack.codes))
    codes = stack.read_codes(node, plane)
    if filled or axis:
        return filled and len(np.unique(codes[codes >= 0])) > 1
    inside, outside = (codes > 0) & (codes != stack.zeros[node]), codes == stack.zeros[node]
    if not (inside.any() and outside.any()):
        return False
    image = next(iter(stack.images.values()))
    here, beyond = (
        image.read(box).reshape(-1, *box.shape).mean(axis=0) for box in (plane, plane.shift((step, 0, 0)))
    )
    contrast = [each[inside].mean() - each[outside].mean() for each in (here, beyond)]
    return bool(abs(contrast[0]) > 0.3 * here.std() and contrast[1] / contrast[0] > 0.7)
