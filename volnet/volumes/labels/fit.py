"""Whether labels lie where their image shows the objects."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy

from volnet.geometry import Box, triple
from volnet.volumes.labels.signs import changes, painted_sections

_DEEPEST, _DECODED = 24, 1 << 25  # a file may decode whole sections
_FLIPS: tuple[tuple[int, ...], ...] = ((0,), (1,), (2,), (1, 2), (0, 1, 2))
_CLEARLY_WORSE = 0.75  # labels are refused only if they fit less than this share as well as another way
# A fit counts in units of the fit by chance, which is the root mean square over all shifts.
_CHANCE, _CERTAIN = 2.5, 6
_FEWEST_PIECES = 12
# Brightness and its gradient are compared with the outlines, and brightness also with the objects.
_COMPARED = (0, 0), (1, 0), (0, 1)

Read = Callable[[Box], np.ndarray]


def find_misfit(image: Read, labels: Read, box: Box, near: Box, *, must_follow: bool) -> str | None:
    """What is wrong, if the labels of `box` would follow the image far better in another place.

    They are compared around `near`. Outlines may show as lines (membranes) or as steps in brightness, and
    the objects may be brighter or darker than the rest.
    """
    shape = np.minimum(box.shape, (2 * near.shape[0], *[160 if near.shape[0] > 2 else 512] * 2))
    shape[0] = min(shape[0], _DEEPEST, max(_DECODED // (box.shape[1] * box.shape[2]), near.shape[0]))
    part = box.part_around(near, shape)
    values, ids = image(part).reshape(-1, *part.shape).mean(axis=0, dtype=np.float32), labels(part)
    outlined = min(part.shape[1:]) >= 24 and 0 < np.mean(ids[..., 1:] != ids[..., :-1]) < 0.25
    if not outlined or not np.isfinite(values).all():
        return None
    marks = _marks(ids)
    values = values.clip(*np.percentile(values[:, ::3, ::3], (0.5, 99.5)))
    smooth = _standard(scipy.ndimage.gaussian_filter(values, 1, axes=(1, 2)))
    features = smooth, _standard(scipy.ndimage.gaussian_gradient_magnitude(values, 1, axes=(1, 2)))
    fits = _by_shift(features, marks)
    chance = np.sqrt(np.mean(fits**2, axis=(1, 2, 3))).clip(1e-9)
    here, peaks = fits[:, 0, 0, 0], fits.max(axis=(1, 2, 3))

    if (here / chance)[here.argmax()] > 2 * _CERTAIN and here.max() == peaks.max() > 0.35:
        return None  # no other way can fit far better, so the reads are spared
    peak = np.unravel_index(fits[peaks.argmax()].argmax(), part.shape)
    shift = list(triple((peak + shape // 2) % shape - shape // 2))
    others = {f"shifted: it fits best when moved by {shift} voxels (z, y, x)": peaks}
    for how, other in turned(labels, box, part):
        moved = _marks(other)
        others[how] = np.array([abs(np.mean(features[i] * moved[j])) for i, j in _COMPARED])
    how, best = max(others.items(), key=lambda other: other[1].max())
    # The best of many shifts fits well by chance, and a large object still fits well a few voxels off.
    needed, worse = _CHANCE + 1, _CLEARLY_WORSE
    if best is peaks and best.max() > 0.6 and max(map(abs, shift)) >= 3:
        worse = 0.85
    elif best is peaks:
        needed = _CERTAIN
    enough = min(part.shape[1:]) >= 96 or best.max() > 0.4  # a few objects can fit anywhere
    enough &= not _are_few_on_sections(ids)
    if enough and here.max() < worse * best.max() and (best / chance)[best.argmax()] > needed:
        return f"looks {how}. Check how it was cropped and saved"
    detail = _standard(values)
    structured = np.mean(detail[..., 1:] * detail[..., :-1]) > 0.3  # noise shows no objects to follow
    if must_follow and enough and structured and (here / chance).max() < _CHANCE and here.max() < 0.1:
        return "has outlines that do not follow the image. Check that the two belong together, and line up"
    return None


def _are_few_on_sections(ids: np.ndarray) -> bool:
    """Whether a few sections show a few objects, which fit the sections beside theirs as well."""
    painted = ids[painted_sections(ids)]
    if 2 * len(painted) > len(ids):
        return False
    inside = (painted != 0) & ~(changes(painted, 1)[0] | changes(painted, 2)[0]).reshape(painted.shape)
    return sum(scipy.ndimage.label(section)[1] for section in inside) < _FEWEST_PIECES


def turned(labels: Read, box: Box, part: Box) -> Iterator[tuple[str, np.ndarray]]:
    """What `part` would hold if all of `box` were flipped or transposed."""
    own = part.relative_to(box)
    ways = [(f"flipped along {' and '.join('zyx'[a] for a in axes)}", (0, 1, 2), axes) for axes in _FLIPS]
    ways += [("transposed in y and x", (0, 2, 1), ()), ("transposed in z and x", (2, 1, 0), ())]
    ways += [("turned by 90 degrees", (0, 2, 1), (axis,)) for axis in (1, 2)]
    for how, order, axes in ways:
        if np.array_equal(np.take(box.shape, order), box.shape):
            start = np.where(np.isin(range(3), axes), np.subtract(box.shape, own.stop), own.start)
            source = Box.of(np.take(own.shape, order), triple(start[list(order)])).shift(box.start)
            yield how, np.flip(labels(source).transpose(order), axes)


def _marks(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outlines within sections, and the objects."""
    ids, outlines = np.ascontiguousarray(ids), np.zeros(ids.size, np.uint8)
    for axis in (1, 2):
        differ, stride = changes(ids, axis)
        outlines += differ
        outlines[stride:] += differ[:-stride]
    blurred = scipy.ndimage.uniform_filter(outlines.reshape(ids.shape), 3, np.float32, axes=(1, 2))
    return _standard(blurred), _standard((ids != 0).astype(np.float32))


def _standard(values: np.ndarray) -> np.ndarray:
    """Without what varies slowly within a section, and with a standard deviation of 1."""
    if values.min() == values.max():  # as the objects are that fill a volume
        return np.zeros_like(values)
    detail = scipy.ndimage.uniform_filter(values, 25, axes=(1, 2))
    np.subtract(values, detail, out=detail)
    return np.divide(detail, max(float(detail.std()), 1e-3), out=detail)


def _by_shift(features: Sequence[np.ndarray], marks: Sequence[np.ndarray]) -> np.ndarray:
    """For each two that are `_COMPARED`, the strength of their correlation at each shift of the marks."""
    fits = np.zeros((len(_COMPARED), *marks[0].shape), np.float32)
    spectra = [scipy.fft.rfftn(feature) for feature in features]
    moved = {j: scipy.fft.rfftn(each).conj() for j, each in enumerate(marks) if each.any()}
    for fit, (i, j) in zip(fits, _COMPARED, strict=True):
        if j in moved:
            np.abs(scipy.fft.irfftn(spectra[i] * moved[j], fit.shape, overwrite_x=True), out=fit)
    return np.divide(fits, marks[0].size, out=fits)
