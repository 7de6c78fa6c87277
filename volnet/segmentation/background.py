"""The voxels that are in no object, and get label 0."""

from collections.abc import Callable, Sequence

import numpy as np

from volnet.affinities.checks import sample_boxes
from volnet.affinities.edges import Affinities, edge_ends, nearest_channels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.errors import InputError
from volnet.geometry import Box, Triple
from volnet.kernels import graph as kernels
from volnet.volumes import Volume

NO_BACKGROUND = -1.0
USUAL_BACKGROUND = 0.5  # where objects lie on a background, and nothing says its level
# The half sides of two boxes that fit into no membrane. The last is thin, to fit into one blank section.
_WIDE = ((2, 2, 2), (0, 6, 6))
EMPTY_CONTEXT = (6, 14, 14)  # a box's side, an edge, and the voxel that another points to


def _least(values: np.ndarray) -> float:
    spans = kernels.running.parts(len(values), values[0].size)
    return min(kernels.running.run(np.min, [(values[start:stop],) for start, stop in spans]))


def has_edge(affinities: Affinities, level: float) -> np.ndarray | None:
    """Which voxels have an edge above `level` to a neighbour. None if all do, or if there are no edges."""
    channels = list(nearest_channels(affinities.offsets).values())
    cut, shape, found = affinities.cut(level), affinities.shape, None
    for channel in channels or range(len(affinities.offsets)):
        values, offset = affinities.values[channel], affinities.offsets[channel]
        near, _ = edge_ends(shape, offset)
        if not values[near].size:
            continue
        if channels and found is None and _least(values[near]) > cut:
            return None
        # On flat arrays, since NumPy is slow on short rows.
        above = values > cut
        for axis, span in enumerate(near):
            along = above.swapaxes(0, axis)
            along[: span.start] = along[span.stop :] = False
        found = above.copy() if found is None else np.logical_or(found, above, out=found)
        jump = (offset[0] * shape[1] + offset[1]) * shape[2] + offset[2]
        here, there = edge_ends([above.size], [jump])
        found.reshape(-1)[there] |= above.reshape(-1)[here]
        if found.all():
            return None
    return found


def in_objects(affinities: Affinities, level: float) -> np.ndarray | None:
    """The voxels whose foreground is above `level` or, where none was predicted, those of `has_edge`."""
    if affinities.foreground is None:
        return has_edge(affinities, level)
    return affinities.foreground > affinities.cut(level)


def _grown(flags: np.ndarray, reach: Sequence[int]) -> np.ndarray:
    for axis, steps in enumerate(reach):
        before, flags = flags.swapaxes(0, axis), flags.copy()
        after = flags.swapaxes(0, axis)
        for step in range(1, steps + 1):
            after[step:] |= before[:-step]
            after[:-step] |= before[step:]
    return flags


def _wide(flags: np.ndarray, *, solid: bool) -> np.ndarray:
    """The flags that lie in a box of flags. Without `solid`, each section stands alone."""
    wide = np.zeros_like(flags)
    for reach in _WIDE[not solid :]:
        if (middles := ~_grown(~flags, reach)).any():
            wide |= _grown(middles, reach)
    return wide


def not_empty(nearest: np.ndarray, axes: np.ndarray, mask: np.ndarray | None) -> np.ndarray | None:
    """The mask, less the voxels whose levels are all 0, but for thin membranes that fade into cells."""
    used = np.flatnonzero(axes)
    edges = Affinities(
        nearest if axes.all() else nearest[used], tuple(DEFAULT_OFFSETS[axis] for axis in used)
    )
    if (linked := has_edge(edges, 0)) is None or (mask is not None and not (mask & ~linked).any()):
        return mask
    sure = has_edge(edges, 254.5 / 255)
    graded, fading = linked & (False if sure is None else ~sure), np.zeros_like(linked)
    for reach in np.diag(axes * kernels.ascent.LOOKOUT):
        fading |= _grown(graded, reach)
    kept = linked | (fading & ~_wide(~linked, solid=axes[0]))
    return kept if mask is None else kept & mask


def shows_background(read: Callable[[Box], Affinities], mask: Volume | None, shape: Triple) -> bool:
    """Whether samples show objects on a background.

    Voxels whose edges are all 0 do not count, since a mask around dense tissue leaves those too.
    """
    predicted, objects, faint = 0, False, []
    for box in sample_boxes(shape):
        try:
            sample = read(box)
        except InputError:  # which is for the block that holds it to raise, if the mask leaves that
            continue
        if sample.foreground is not None:
            return True
        more = has_edge(sample, 0.25)
        some = None if more is None else has_edge(sample, 0)
        counted = (mask.read(box) if mask else np.ones(box.shape, bool)) & (True if some is None else some)
        predicted += int(np.count_nonzero(counted))
        faint += [] if more is None else [(~more, counted, sample)]
        objects = objects or sample.values.max() > sample.cut(0.75)
    needed = max(0.4 * predicted, 1000)
    if not objects or sum(np.count_nonzero(flags) for flags, _, _ in faint) <= needed:
        return False
    wide = (_wide(flags, solid=sample.axes()[0]) & counted for flags, counted, sample in faint)
    return bool(sum(map(np.count_nonzero, wide)) > needed)
