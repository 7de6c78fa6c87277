"""One pass over an image, which samples each section and tells blank margins from a flat background."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from volnet.inference.images import defects
from volnet.inference.images.margins import in_margins
from volnet.inference.images.statistics import read_finite, read_mask, tiles
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.jobs.tiling import Tiling
from volnet.progress import Progress, Update
from volnet.volumes import Volume, VolumeInfo

_SAMPLES = 1 << 19
_PER_SECTION, _LEAST_SAMPLES, _FLAT_SAMPLES = (1 << 10, 1 << 13), 512, 64
_LEAST_CONSTANT, _LEAST_FIELD = 64, 48 * 48
_VOTING, _SURE = 3, 100_000
# A large section is read only until this many imaged voxels of it are seen.
_ENOUGH, _LEAST_TILES = 1 << 22, 12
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
    margin: int = 0
    """The voxels that a margin's line cuts off, which count as neither."""
    varies: bool = False
    """Whether any tile of it has two values, within the mask or not."""


def sample_sections(
    volume: Volume, mask: Volume | None, margins: np.ndarray, progress: Progress
) -> tuple[list[Section], set[Value]]:
    """Each section, and the flat values that mean blank. `mask` is on the volume's own grid."""
    tiling = tiles(volume, volume.info.box)
    sections, votes = list[Section](), dict[Value, float]()
    sample = functools.partial(_sample_layers, volume, mask, margins, tiling, progress)
    for found in shared(parts_of(tiling.counts[0], tiling.box.size), sample):
        sections += _unpacked(found)
        for *value, vote in found["votes"].tolist():
            votes[tuple(value)] = votes.get(tuple(value), 0) + vote
    progress(Update("Measuring", len(tiling), len(tiling), "blocks"))
    return sections, {value for value, vote in votes.items() if vote >= 0}


def _sample_layers(
    volume: Volume,
    mask: Volume | None,
    margins: np.ndarray,
    tiling: Tiling,
    progress: Progress,
    layers: range,
) -> Arrays:
    depth, *plane = volume.info.shape
    sections, votes = list[Section](), dict[Value, float]()
    rate = np.clip(_SAMPLES // depth, *_PER_SECTION) / min(math.prod(plane), _ENOUGH)
    _, rows, columns = tiling.counts
    # The corners come first, since margins are there.
    corners = [0, columns - 1, (rows - 1) * columns, rows * columns - 1]
    order = dict.fromkeys(corners + np.random.default_rng(0).permutation(rows * columns).tolist())
    for first in (index * len(order) for index in layers):
        sections += (layer := [Section() for _ in range(tiling[first].shape[0])])
        for done, index in enumerate(order):
            progress(Update("Measuring", first + done, len(tiling), "blocks"))
            wanting = [z for z, each in enumerate(layer) if each.imaged < _ENOUGH or done < _LEAST_TILES]
            if not wanting:
                break
            if (inside := read_mask(mask, box := tiling[first + index])).any():
                values = read_finite(volume, box)
                if margins[box.slices[0]].any():
                    inside &= ~(cut := inside & in_margins(margins, volume.info.shape, box))
                    for z in wanting:
                        layer[z].margin += int(np.count_nonzero(cut[z]))
                if len(wanting) < len(layer):
                    values, inside = values[:, wanting], inside[wanting]
                _add([layer[z] for z in wanting], values, inside, rate, votes)
    return _packed(sections, votes, volume.info)


def _packed(sections: list[Section], votes: dict[Value, float], info: VolumeInfo) -> Arrays:
    samples = [np.empty((info.channels or 1, 4, 0), info.dtype)]
    return {
        "counts": np.array(
            [(s.imaged, s.margin, s.varies, sum(a.shape[2] for a in s.samples)) for s in sections]
        ),
        "samples": np.concatenate(samples + [array for each in sections for array in each.samples], 2),
        "flat": np.array(
            [(z, *value, n) for z, s in enumerate(sections) for value, n in s.flat.items()], float
        ),
        "votes": np.array([(*value, vote) for value, vote in votes.items()], float),
    }


def _unpacked(arrays: Arrays) -> list[Section]:
    samples = np.split(arrays["samples"], np.cumsum(arrays["counts"][:-1, 3]), 2)
    sections = [
        Section(imaged, [own] if count else [], margin=margin, varies=bool(varies))
        for (imaged, margin, varies, count), own in zip(arrays["counts"].tolist(), samples, strict=True)
    ]
    for z, *value, count in arrays["flat"].tolist():
        sections[int(z)].flat[tuple(value)] = int(count)
    return sections


def _add(
    sections: list[Section], values: np.ndarray, inside: np.ndarray, rate: float, votes: dict[Value, float]
) -> None:
    """Take in a tile. A value that is only ever seen filling whole tiles has no vote against it."""
    varies = (values.min((2, 3)) < values.max((2, 3))).any(0)
    flat = defects.flat_voxels(values, edges=False)
    flat[~varies] = inside[0].size >= _LEAST_CONSTANT
    counts = np.array([np.count_nonzero(each) for each in flat])
    mixed = np.argsort(counts * (counts - inside[0].size), kind="stable")[:_VOTING]
    for z, section in enumerate(sections):
        own, short = values[:, z], flat[z]
        section.varies |= bool(varies[z])
        if counts[z]:
            # The tips of a margin are short runs at the edge, which must not pass for image.
            short = defects.flat_voxels(own[:, None])[0] if varies[z] else short
            section.flat.update(found := _flat_values(own, inside[z] & short))
            for value, _ in found.most_common(_VOTING):
                voting = varies[z] and (not votes.get(value) or (z in mixed and abs(votes[value]) < _SURE))
                votes[value] = votes.get(value, 0) + (_vote(own, flat[z], ~short, value) if voting else 0)
        _sample(section, own, inside[z] & ~short, rate)


@functools.lru_cache(maxsize=16)
def _golden_shares(count: int) -> np.ndarray:
    return np.arange(count) * _GOLDEN % 1


def _spread_over(marked: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The places of `count` of the marks, in a pattern that no row length falls in step with."""
    total = np.count_nonzero(marked)
    picks = np.arange(total) if count >= total else (_golden_shares(count) * total).astype(int)
    return np.divmod(picks if total == marked.size else np.flatnonzero(marked)[picks], marked.shape[1])


def _sample(section: Section, values: np.ndarray, imaged: np.ndarray, rate: float) -> None:
    if count := int(np.count_nonzero(imaged)):
        sparse = count < imaged.size  # within a small mask or a wide margin
        least = _LEAST_SAMPLES if sparse and not section.samples else 0
        y, x = _spread_over(imaged, max(math.ceil(count * rate), least))
        around = defects.neighbours(values, y, x)
        beside = values[:, np.abs(y - 1) % len(imaged), np.abs(x - 1) % imaged.shape[1]]
        section.samples.append(np.stack([values[:, y, x], beside, around[3], around[4]], 1))
        section.imaged += count


def _flat_values(values: np.ndarray, flat: np.ndarray) -> Counter[Value]:
    y, x = _spread_over(flat, _FLAT_SAMPLES)
    picked, total = values[:, y, x].T.tolist(), np.count_nonzero(flat)
    return Counter({value: n * total // len(picked) for value, n in Counter(map(tuple, picked)).items()})


def _vote(values: np.ndarray, flat: np.ndarray, imaged: np.ndarray, value: Value) -> float:
    """The length of the rim of a section's flat parts of this value. It is negative unless they look blank.

    At a blank part, an image breaks off. Towards a clipped background or a saturated object, it fades.
    """
    distance = np.abs(values - np.array(value, np.result_type(values, np.float32))[:, None, None]).sum(0)
    part, rim = flat & (distance == 0), []
    for turns in range(4):
        own, shown, away = (np.rot90(each, turns) for each in (part, imaged, distance))
        # The first voxel may have been blended by a rotation.
        at = own[:-3] & shown[1:-2] & shown[2:-1] & shown[3:]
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
    if fitting < 0.8 * sizes.sum():
        return False
    return part.mean() < 0.5 or _is_field_of_view(~defects.without_lines(part))


def _is_field_of_view(shown: np.ndarray) -> bool:
    """Whether a mostly flat section shows one convex piece that is large or a rectangle: not an object."""
    spanned = np.zeros_like(shown)
    for axis in (0, 1):
        after = np.flip(np.logical_or.accumulate(np.flip(shown, axis), axis), axis)
        spanned |= np.logical_or.accumulate(shown, axis) & after
    area, frame = np.bincount(ndimage.label(shown)[0][shown]).max(), shown.any(0).sum() * shown.any(1).sum()
    return bool(area > 0.95 * spanned.sum() and (area > _LEAST_FIELD or area > 0.95 * frame))
