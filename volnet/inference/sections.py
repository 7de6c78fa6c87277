"""One pass over an image, which samples each section and tells blank margins from a flat background."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from volnet.blocks.run import BlockJob, run_blocks
from volnet.geometry import Box
from volnet.inference import defects
from volnet.inference.statistics import require_finite, tiles
from volnet.progress import Progress
from volnet.volumes import Volume

_SAMPLES = 1 << 19
_PER_SECTION, _LEAST_PER_TILE, _FLAT_SAMPLES = (1 << 10, 1 << 13), 128, 64
_LEAST_CONSTANT = 64
_JUDGED_PER_TILE = 3
_GOLDEN = (math.sqrt(5) - 1) / 2

Value = tuple[float, ...]
"""A voxel's channels."""


@dataclass
class Section:
    """What was seen of a section. Voxels are counted within the mask."""

    imaged: int = 0
    """The voxels that are not flat."""
    samples: list[np.ndarray] = field(default_factory=list)
    """Some of them, as `(channel, 4, n)`: the value, a neighbour's, and its neighbours' middle two."""
    flat: Counter[Value] = field(default_factory=Counter)
    """About how many flat voxels have each value."""
    varies: bool = False
    """Whether any tile of it has two values, within the mask or not."""


def sample_sections(
    volume: Volume, mask: Volume | None, progress: Progress
) -> tuple[list[Section], set[Value]]:
    """Each section, and the flat values that mean blank. `mask` is on the volume's own grid."""
    depth, *plane = volume.info.shape
    sections, votes = [Section() for _ in range(depth)], dict[Value, float]()
    rate = np.clip(_SAMPLES // depth, *_PER_SECTION) / math.prod(plane)

    def read(box: Box) -> tuple[np.ndarray, np.ndarray] | None:
        inside = np.ones(box.shape, bool) if mask is None else mask.read(box).reshape(box.shape) != 0
        return (volume.read(box).reshape(-1, *box.shape), inside) if inside.any() else None

    def add(box: Box, tile: tuple[np.ndarray, np.ndarray] | None) -> None:
        if tile is None:
            return
        values, inside = tile
        require_finite(values, box, volume.name)
        varies = (values.min((2, 3)) < values.max((2, 3))).any(0) | (math.prod(plane) < _LEAST_CONSTANT)
        flat = np.ones(box.shape, bool)
        flat[varies] = defects.flat_voxels(values[:, varies], edges=False)
        counts = np.array([np.count_nonzero(each) for each in flat & inside])
        flattest = np.argsort(-counts * varies, kind="stable")[:_JUDGED_PER_TILE]
        for z, section in enumerate(sections[box.slices[0]]):
            section.varies |= bool(varies[z])
            _sample(section, values[:, z], inside[z] & ~flat[z], rate)
            found = _flat_values(values[:, z], inside[z] & flat[z]) if counts[z] else Counter()
            section.flat.update(found)
            for value, _ in found.most_common(_JUDGED_PER_TILE * int(varies[z])):
                if value not in votes or z in flattest:
                    votes[value] = votes.get(value, 0) + _vote(values[:, z], flat[z], value)

    run_blocks(BlockJob("Measuring", tiles(volume, volume.info.box), read, lambda *_: None, add), progress)
    return sections, {value for each in sections for value in each.flat if votes.get(value, 1) > 0}


def _spread_over(marked: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The places of `count` of the marks, in a pattern that no row length falls in step with."""
    total = np.count_nonzero(marked)
    picks = np.arange(total) if count >= total else (np.arange(count) * _GOLDEN % 1 * total).astype(int)
    return np.divmod(picks if total == marked.size else np.flatnonzero(marked)[picks], marked.shape[1])


def _sample(section: Section, values: np.ndarray, imaged: np.ndarray, rate: float) -> None:
    if count := np.count_nonzero(imaged):
        least = _LEAST_PER_TILE * (section.imaged < _PER_SECTION[0] / rate)
        y, x = _spread_over(imaged, max(math.ceil(count * rate), least))
        around = defects.neighbours(values, y, x)
        beside = values[:, np.abs(y - 1) % len(imaged), np.abs(x - 1) % imaged.shape[1]]
        section.samples.append(np.stack([values[:, y, x], beside, around[:, 3], around[:, 4]], 1))
        section.imaged += count


def _flat_values(values: np.ndarray, flat: np.ndarray) -> Counter[Value]:
    picked, total = values[:, *_spread_over(flat, _FLAT_SAMPLES)].T.tolist(), np.count_nonzero(flat)
    return Counter({value: n * total // len(picked) for value, n in Counter(map(tuple, picked)).items()})


def _vote(values: np.ndarray, flat: np.ndarray, value: Value) -> float:
    """The length of the rim of a section's flat parts of this value. It is negative unless they look blank.

    At a blank part, an image breaks off. Towards a clipped background or a saturated object, it fades.
    """
    distance = np.abs(values - np.array(value, np.result_type(values, np.float32))[:, None, None]).sum(0)
    part, rim = flat & (distance == 0), []
    for turns in range(4):
        own, imaged, away = (np.rot90(each, turns) for each in (part, ~flat, distance))
        # The first voxel may have been blended by a rotation.
        at = own[:-3] & imaged[1:-2] & imaged[2:-1] & imaged[3:]
        rim.append([away[2:-1][at], away[3:][at]])
    near, far = np.concatenate(rim, 1)
    if not near.size:
        return -1
    abrupt = (near == 0).mean() < 0.15 and far.mean() < 1.2 * near.mean() and (near == far).mean() < 0.7
    return near.size if abrupt and _shaped_like_margins(part) else -near.size


def _shaped_like_margins(part: np.ndarray) -> bool:
    """Whether flat parts reach the edge or are missing tiles, and are no background that was cut away."""
    pieces, _ = ndimage.label(part)
    sizes, fitting = np.bincount(pieces.ravel())[1:], 0
    for size, spans in zip(sizes, ndimage.find_objects(pieces), strict=True):
        at_edge = any(
            span.start == 0 or span.stop == end for span, end in zip(spans, part.shape, strict=True)
        )
        fitting += size * (at_edge or size > 0.9 * part[spans].size)
    return bool(
        fitting >= 0.8 * sizes.sum() and (part.mean() < 0.5 or _is_convex(~defects.without_lines(part)))
    )


def _is_convex(marked: np.ndarray) -> bool:
    """Whether the marks are one piece, with hardly a gap along a row or column."""
    spanned = np.zeros_like(marked)
    for axis in (0, 1):
        after = np.flip(np.logical_or.accumulate(np.flip(marked, axis), axis), axis)
        spanned |= np.logical_or.accumulate(marked, axis) & after
    return bool(np.bincount(ndimage.label(marked)[0][marked]).max() > 0.95 * spanned.sum())
