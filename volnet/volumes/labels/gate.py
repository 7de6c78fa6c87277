"""Decide from samples what a volume of labels means, and refuse one that is no labels."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.volumes.alignment import align
from volnet.volumes.labels.sample import sample_blocks
from volnet.volumes.labels.values import among, as_labels
from volnet.volumes.volume import View, Volume

_NAN = -(2**63)
_FEWEST_VOXELS = 4096  # a smaller sample is refused nothing
_BLENDED, _BLENDED_ALONG_Z = 0.2, 0.45

log = logging.getLogger(__name__)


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
    values: Volume
    """The same without a mask's pieces, which take a pass over the whole volume."""
    stored: Volume
    """The values as they are stored, on the same grid."""
    unknown: tuple[int, ...]
    per_section: bool
    foreground: tuple[int, ...]
    """For a mask or a class map, the stored values that mark objects."""
    sample: Sequence[tuple[Box, np.ndarray]]
    """Blocks with 0 where there is no object or nothing is known. Masks are not yet cut into pieces."""
    insist: str
    """The options that keep this reading and turn the refusals off."""

    @property
    def ids(self) -> Volume:
        """With 0 where nothing is known."""
        volume, unknown = self.volume, self.unknown
        return View(volume, volume.info, lambda box: _without(volume.read(box), unknown), unknown)


def read_labels(
    stored: Volume,
    options: LabelOptions,
    *,
    grid: Volume | None = None,
    box: Box | None = None,
    image: Volume | None = None,
    classes: Sequence[int] = (),
    as_pieces: bool = True,
) -> Labels:
    """True labels on the voxels of `grid`, judged by samples from `box`, and against an `image` on it.

    Labels that are meant to hold `classes` keep their values. Without `as_pieces`, so do a mask's objects.
    """
    from volnet.volumes.labels import signs  # SciPy would slow --help down
    from volnet.volumes.labels.fit import find_misfit
    from volnet.volumes.labels.pieces import UNKNOWN, connected_pieces

    whole = as_labels(stored, _NAN)
    placed, covered = align(grid or stored, whole)
    box = box or covered
    parts, blocks = zip(*sample_blocks(placed, box), strict=True)
    seen = [value for value in signs.distinct(blocks) if value not in (_NAN, *options.ignore_ids)]
    marked = () if options.trust_labels else signs.markers(seen, whole.info.dtype)
    marked = tuple(value for value in marked if value not in (*classes, *options.foreground))
    judged = not options.trust_labels and sum(block.size for block in blocks) >= _FEWEST_VOXELS
    top = signs.blurred_mask_top(blocks) if len(seen) > 4 and stored.info.dtype.itemsize <= 2 else None
    if top:
        marked = ()
    unknown = (_NAN, *options.ignore_ids, *marked)
    values = [value for value in seen if value not in marked]
    cleaned = [_without(block.copy(), unknown) for block in blocks]

    foreground = () if classes else options.foreground
    guessed = not (foreground or classes or options.trust_labels) and len(values) == 2 and 0 in values
    if guessed:
        foreground = (sum(values),)
    elif judged and not foreground:
        _check_ids(whole.name, cleaned, values, top, image, parts[0])
    if guessed and judged and signs.encloses([block != 0 for block in cleaned]):
        if np.mean([np.mean(block != 0) for block in cleaned if block.any()]) > 0.5:
            raise InputError(
                f"{whole.name} is a mask whose {foreground[0]}s lie all around many islands of 0. Say which "
                f"are the objects: --foreground 0 for the islands, or --foreground {foreground[0]}."
            )
        log.info("%s is a map of membranes. The objects are the pieces of 0 between them.", whole.name)
        foreground, guessed = (0,), False

    per_section, volume, reading = options.per_section, whole, placed
    if foreground:
        volume = _numbered(whole, foreground, unknown, top, others=guessed)
        reading = align(grid or stored, volume)[0]
        cleaned = [_numbers(block, foreground, unknown, top, others=False).clip(0) for block in blocks]
        if options.foreground and parts[0] == box and not cleaned[0].any():
            raise InputError(f"{whole.name} has no voxel of --foreground. It holds {_listed(values)}.")
        per_section |= judged and any(
            signs.leaks_across_sections([block == number for block in cleaned])
            for number in range(1, len(foreground) + 1)
        )
        if as_pieces:
            instead = _with_marker(whole, unknown) if guessed else None
            volume = connected_pieces(volume, per_section, instead)
    elif judged and not classes and signs.change(cleaned) < 0.5:
        per_section |= _are_per_section(whole.name, cleaned, values)
    if per_section and not options.per_section:
        log.info("%s looks 2D, so its objects count within one section only.", whole.name)

    if shown := [value for value in seen if value in marked]:
        log.info("In %s, %s marks where nothing is known.", whole.name, _listed(shown))
    said = {"--foreground": foreground, "--ignore-ids": (*options.ignore_ids, *shown) if shown else ()}
    insist = " ".join(["--trust-labels", *(f"{key}={_listed(ids, ',')}" for key, ids in said.items() if ids)])
    unknown = (UNKNOWN,) if foreground else unknown
    if judged and image:

        def objects(part: Box) -> np.ndarray:
            return _without(reading.read(part), unknown)

        if misfit := find_misfit(image.read, objects, box, parts[0], must_follow=not classes):
            raise InputError(f"Against {image.name}, {whole.name} {misfit}. If it is right, add {insist}.")
    sample = list(zip(parts, cleaned, strict=True))
    return Labels(
        align(grid or stored, volume)[0], reading, placed, unknown, per_section, foreground, sample, insist
    )


def read_segments(stored: Volume, options: LabelOptions, truth: Labels | None = None) -> Volume:
    """The ids of a segmentation that is to be scored. A mask becomes its pieces, and an image is refused.

    One id among integers of 32 bits or more is one segment, unless the `truth` is a mask too.
    """
    from volnet.volumes.labels import signs

    ids = as_labels(stored)
    if options.trust_labels and not options.foreground:
        return ids
    blocks = [block for _, block in sample_blocks(ids, ids.info.box)]
    values = signs.distinct(blocks)
    wide = stored.info.dtype.kind != "f" and stored.info.dtype.itemsize >= 4
    if len(values) == 2 and 0 in values and (not wide or (truth and truth.foreground)):
        like = truth.foreground if truth and truth.foreground == (0,) == options.foreground else ()
        try:
            return read_labels(stored, LabelOptions(like, per_section=options.per_section)).ids
        except InputError:  # the options describe the truth, so none could settle this
            return ids
    if not wide and not options.trust_labels and signs.is_image(blocks, values):
        raise InputError(
            f"{stored.name} looks like an image, and not like segments. For a probability map, give --layout "
            "boundary or --layout interior. To score its values as ids, add --trust-labels."
        )
    return ids


_BLENDING = (
    "{} looks resized with blending (interpolation), or saved lossily, as JPEG: along its outlines lie "
    "values of no object. Export it again, with nearest-neighbour resizing and in a lossless format. If "
    "every value is an object, add --trust-labels."
)


def _check_ids(
    name: str,
    blocks: Sequence[np.ndarray],
    values: Sequence[int],
    top: float | None,
    image: Volume | None,
    part: Box,
) -> None:
    from volnet.volumes.labels import signs

    if top:
        raise InputError(
            f"{name} looks like a mask that was resized with blending or saved lossily, as JPEG, or like "
            f"probabilities. With --foreground {top:.0f}, the objects are the pieces above half of that."
        )
    if signs.is_image(blocks, values):
        swapped = image and signs.change([image.read(part).reshape(-1, *part.shape)[0]]) < 0.4
        advice = "Swap it with the image, which looks like labels" if swapped else "Check the names' order"
        raise InputError(
            f"{name} looks like an image, or like labels saved lossily or resized with blending: most voxels "
            f"differ a little from the next. {advice}. If every value is an object, add --trust-labels."
        )
    if signs.change(blocks) < 0.5 and signs.blending(blocks, values) > _BLENDED:
        raise InputError(_BLENDING.format(name))


def _are_per_section(name: str, blocks: Sequence[np.ndarray], values: Sequence[int]) -> bool:
    """Whether ids hold within one section only. A class map is refused, and so is blending along z."""
    from volnet.volumes.labels import signs

    if signs.change(blocks, (0,)) < 0.8 and signs.blending(blocks, values, (0,)) > _BLENDED_ALONG_Z:
        raise InputError(_BLENDING.format(name))
    restarts = signs.restarts(blocks)
    if not restarts and (objects := signs.object_classes(blocks, values)):
        raise InputError(
            f"{name} looks like a class map: its few values ({_listed(values)}) each mark many separate "
            f"things. Name those whose pieces are the objects, as in --foreground {_listed(objects, ',')}. "
            "If each value is one object, add --trust-labels."
        )
    return restarts


def _listed(values: Sequence[int], between: str = ", ") -> str:
    return between.join(map(str, values[:20]))


def _without(ids: np.ndarray, values: Iterable[int]) -> np.ndarray:
    ids[among(ids, values)] = 0
    return ids


def _numbers(
    ids: np.ndarray, foreground: Sequence[int], unknown: Sequence[int], top: float | None, others: bool
) -> np.ndarray:
    """1, 2, ... for the values of `foreground`, -1 where unknown, and 0, or 2 for `others`, elsewhere."""
    if top:
        return np.int16((ids > top / 2) == (foreground[0] > top / 2))
    numbers = np.int16(2) * (ids != 0) if others else np.zeros(ids.shape, np.int16)
    for number, value in enumerate(foreground, 1):
        numbers[among(ids, [value])] = number
    numbers[among(ids, unknown)] = -1
    return numbers


def _numbered(
    volume: Volume, foreground: Sequence[int], unknown: Sequence[int], top: float | None, others: bool
) -> Volume:
    def read(box: Box) -> np.ndarray:
        return _numbers(volume.read(box), foreground, unknown, top, others)

    return View(volume, volume.info.replace(dtype=np.int16), read, foreground, unknown)


def _with_marker(volume: Volume, unknown: Sequence[int]) -> Volume:
    def read(box: Box) -> np.ndarray:
        ids = volume.read(box)
        return np.where(among(ids, unknown), -1, ids.astype(np.int64))

    return View(volume, volume.info.replace(dtype=np.int64), read)
