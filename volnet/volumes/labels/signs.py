"""What blocks of values show: an image, blending, a mask's polarity, classes, and ids that are 2D."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import scipy  # which loads its parts on first use, so that --help stays quick

Blocks = Sequence[np.ndarray]

_FEWEST_CHANGES = 200  # less says nothing
_LOW_MIDDLE_HIGH = (0, 32, 224, 256)  # the bins of values near 0, between, and near 255


def changes(block: np.ndarray, axis: int) -> tuple[np.ndarray, int]:
    """Flat flags for the voxels whose next along an axis has another value, and how far on that lies.

    NumPy is several times as fast on one long row as on many short ones.
    """
    flat, stride = block.reshape(-1), math.prod(block.shape[axis + 1 :])
    differ = np.empty(block.shape, bool)
    np.not_equal(flat[:-stride], flat[stride:], out=differ.reshape(-1)[:-stride])
    differ.swapaxes(0, axis)[-1] = False
    return differ.reshape(-1), stride


def _rows(blocks: Blocks, axes: Sequence[int] = (1, 2)) -> list[np.ndarray]:
    return [np.moveaxis(block, axis, 0) for block in blocks for axis in axes]


def _sections(blocks: Blocks) -> list[np.ndarray]:
    """Up to four sections of each block, of those that hold more than one value."""
    varied = [[section for section in block if section.min() != section.max()] for block in blocks]
    return [section for each in varied for section in each[len(each) // 8 :: max(-(-len(each) // 4), 1)]]


def _sizes(inside: np.ndarray, corners: bool = False) -> np.ndarray:
    """The sizes of the connected pieces that have at least 2 x 2 (x 2) voxels."""
    structure = scipy.ndimage.generate_binary_structure(inside.ndim, inside.ndim if corners else 1)
    sizes = np.bincount(scipy.ndimage.label(inside, structure)[0].ravel())[1:]
    return sizes[sizes >= 2**inside.ndim]


def _largest_share(sizes: np.ndarray) -> float:
    return float(sizes.max(initial=0) / max(sizes.sum(), 1))


def distinct(blocks: Blocks) -> list[int]:
    """The values that occur, in order."""
    found = []
    for block in blocks:  # a value's last voxel differs from the next, and from the one a row on
        flat, row = block.reshape(-1), block.shape[-1]
        last = (flat[:-row] != flat[row:]) & (flat[:-row] != flat[1:][: flat.size - row])
        found += [flat[np.flatnonzero(last)], flat[-row:]]
    return np.unique(np.concatenate(found)).tolist()


def change(blocks: Blocks, axes: Sequence[int] = (1, 2)) -> float:
    """The share of labelled voxels whose next voxel has another value."""
    changed = followed = 0
    for block in blocks:
        labelled = block != 0
        for axis in axes:
            changed += int(np.count_nonzero(changes(block, axis)[0] & labelled.reshape(-1)))
            followed += int(np.count_nonzero(labelled) - np.count_nonzero(labelled.swapaxes(0, axis)[-1]))
    return changed / max(followed, 1)


def markers(values: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    """The values that stand for "unknown", whether or not they are among those seen."""
    limits = np.iinfo(dtype)
    negative = [value for value in values if value < 0]
    wrapped = len(negative) > 3 or any(limits.min < value < -9999 for value in negative)  # large ids
    found = set() if dtype.kind == "u" or wrapped else {-1, *negative}
    if dtype.itemsize >= 4:  # CREMI and Paintera reserve the three highest
        found |= {2**32 - 1, *range(limits.max - 2, limits.max + 1)}
    ids = [value for value in values if value > 0 and value not in found]
    top = ids[-1] if ids and ids[-1] in (255, 65535) else limits.max  # also after a conversion
    ids = [value for value in ids if value < top]
    if ids and top - ids[-1] > 8 * np.median(np.diff([0, *ids])):
        found.add(top)
    return tuple(sorted(found)) if ids or dtype.itemsize >= 4 else ()  # else the one value is a mask's


def stand_apart(blocks: Blocks) -> bool:
    """Whether there are several objects, which hardly touch each other."""
    outline = touching = 0
    for row in _rows(blocks):
        differ = row[1:] != row[:-1]
        outline += int(np.count_nonzero(differ))
        touching += int(np.count_nonzero(differ & (row[1:] != 0) & (row[:-1] != 0)))
    return touching < 0.15 * outline and sum(len(_sizes(block != 0)) for block in blocks) >= 3


def is_image(blocks: Blocks, values: Sequence[int]) -> bool:
    """Whether most voxels differ from the next, by little, as grey values do and random ids do not."""
    if not 16 <= len(values) < sum(block.size for block in blocks) / 8 or change(blocks) < 0.5:
        return False
    rows = [row[..., ::2].astype(np.float32) for row in _rows(blocks, (2,))]
    near = sum(np.abs(row[1:] - row[:-1]).sum(dtype=float) for row in rows)
    far = sum(np.abs(row[1:] - np.roll(row, row.size // 3 + 7)[:-1]).sum(dtype=float) for row in rows)
    return bool(near < 0.96 * far)


def blending(blocks: Blocks, values: Sequence[int], axes: Sequence[int] = (1, 2)) -> float:
    """Of the changes between neighbours, the share made by a voxel of a ramp or, within sections, a ripple.

    labels  5 5 5 9 9 9      blended  5 5 6 8 9 9      lossy  5 4 5 9 10 9
    """
    ripple = max((values[-1] - values[0]) / 16, 1) if 0 not in axes else 0
    soft = total = 0
    for block, axis in itertools.product(blocks, axes):
        differ, stride = changes(block, axis)
        lone, flat = np.flatnonzero(differ[:-stride] & differ[stride:]), block.reshape(-1)
        a, b, c = (flat[lone + step * stride].astype(float) for step in range(3))
        small = np.minimum(abs(b - a), abs(b - c)) <= ripple
        soft += int(np.count_nonzero((b != 0) & (((a < b) == (b < c)) | small)))
        total += int(np.count_nonzero(differ))
    return soft / total if total >= _FEWEST_CHANGES and len(values) >= 5 else 0.0


def blurred_mask_top(blocks: Blocks) -> float | None:
    """The upper value of a mask that blending or lossy saving has given more than two."""
    top = float(max(block.max() for block in blocks))
    levels = [np.rint(block.clip(0) * np.float32(255 / top)) for block in blocks] if top > 0 else []
    if not levels or blending(levels, distinct(levels)) < 0.2:
        return None
    flat = [row[1:-1][(row[1:-1] == row[2:]) & (row[1:-1] == row[:-2])] for row in _rows(levels, (2,))]
    low, middle, high = np.histogram(np.concatenate(levels, axis=None), _LOW_MIDDLE_HIGH)[0]
    _, flat_middle, flat_high = np.histogram(np.concatenate(flat), _LOW_MIDDLE_HIGH)[0]
    return top if middle < min(low + high, 3 * high) and flat_middle < 0.3 * flat_high else None


def encloses(inside: Blocks) -> bool:
    """Whether true voxels form one network around many false pieces, as membranes or a background do."""
    if change([~each for each in inside]) > 0.3:  # lines and specks are no objects
        return False
    if np.mean([each.mean() for each in inside]) > 0.8:
        islands = sum(len(_sizes(~each)) for each in inside)
        if islands >= 3 and min(_largest_share(_sizes(each)) for each in inside) > 0.95:
            return True
    # One cell may fill most of each section. Sheets still cut off the others in 3D, as no branches would.
    for block in (block for block in inside if len(block) > 2):
        own, holes = _sizes(block), _sizes(~block)
        if len(holes) > max(len(own), 3) and holes.sum() - holes.max() > own.sum() / 2:
            return True
    rows = []
    for section in _sections(inside):
        thin = section.mean() < 0.5  # lines hold together at their corners
        own, holes = _sizes(section, corners=thin), _sizes(~section, corners=not thin)
        rows.append((_largest_share(own), _largest_share(holes), len(holes) / max(len(own), 1), len(holes)))
    if not rows:
        return False
    own_share, hole_share, ratio, count = np.median(rows, axis=0)
    return bool(own_share > 0.6 and hole_share < 0.7 and ratio >= 2 and count >= 3.5)


def leaks_across_sections(inside: Blocks) -> bool:
    """Whether the cells of a membrane map, which are apart in each section, are one piece in 3D."""
    sections = _sections(inside)
    if not sections or np.mean([section.mean() for section in sections]) < 0.5:
        return False
    apart = np.mean([_largest_share(_sizes(section)) for section in sections])
    return bool(np.mean([_largest_share(_sizes(block)) for block in inside]) > apart + 0.3)


def object_classes(blocks: Blocks, values: Sequence[int]) -> list[int]:
    """If a few values each mark many separate things, those of them that are no mere lines."""
    ids = [value for value in values if value]
    empty = np.mean([np.mean(block == 0) for block in blocks])
    if not 2 <= len(ids) <= (12 if empty > 0.5 else 3):
        return []
    counts = {value: max(len(_sizes(block == value)) for block in blocks) for value in ids}
    if len(ids) == 2 and not empty:  # a mask of 1 and 2, as ilastik saves it
        for ground, objects in (ids, ids[::-1]):
            if encloses([block == ground for block in blocks]):
                return [objects]
    if len(ids) <= 3 and empty < 0.3:  # cells between a class of membranes may touch across sections
        for ground in ids:
            is_thin = np.mean([np.mean(block == ground) for block in blocks]) < 0.4
            if is_thin and encloses([(block == ground) | (block == 0) for block in blocks]):
                return [value for value in ids if value != ground]
    if max(counts.values()) < 4 or sum(counts.values()) < 2.5 * len(ids):
        return []
    solid = {value: 1 - change([block == value for block in blocks]) for value in ids if counts[value] >= 3}
    return [value for value, share in solid.items() if share > 0.8 * max(solid.values())]


def painted_sections(block: np.ndarray) -> np.ndarray:
    return np.flatnonzero(block.any(axis=(1, 2)))


def split_if_sparse(blocks: Blocks) -> Blocks:
    """Their painted sections as blocks, if no two lie in a row, since each may then use the same ids."""
    painted = list(map(painted_sections, blocks))
    if any((np.diff(sections) == 1).any() for sections in painted):
        return blocks
    return [block[z : z + 1] for block, some in zip(blocks, painted, strict=True) for z in some] or blocks


def restarts(blocks: Blocks) -> bool:
    """Whether ids say nothing across sections: few voxels keep theirs, or outlines go on under other ids."""
    pairs = []
    for block in blocks:
        painted = painted_sections(block)
        neighbours = list(itertools.pairwise(painted))[:: max(len(painted) // 16, 1)]
        pairs += [block[[*pair], ::2, ::2] for pair in neighbours]
    shared = sum(np.count_nonzero(pair.all(axis=0)) for pair in pairs)
    kept = sum(np.count_nonzero((lower == upper) & (lower != 0)) for lower, upper in pairs)
    if shared < 125 or not 0.25 * shared <= kept < 0.95 * shared:
        return bool(shared >= 125 and kept < 0.25 * shared)
    renamed, areas = np.concatenate([_matches(*pair.reshape(2, -1)) for pair in pairs], axis=1)
    return bool(renamed.sum() >= 5 and np.average(renamed, weights=areas) > 0.06)


def _matches(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """For each object with nearly, and not exactly, another's outline: if its id differs, and its area."""
    a, at_a, size_a = np.unique(lower, return_inverse=True, return_counts=True)
    b, at_b, size_b = np.unique(upper, return_inverse=True, return_counts=True)
    pairs, common = np.unique(at_a * len(b) + at_b, return_counts=True)
    i, j = np.divmod(pairs, len(b))
    overlap = common / (size_a[i] + size_b[j] - common)
    found = (overlap > 0.7) & (overlap < 1) & (common >= 6) & (a[i] != 0) & (b[j] != 0)
    return np.array([a[i] != b[j], common])[:, found]
