"""Decide from samples what a volume of labels means, and refuse one that is no labels."""

import functools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.options import Options, option
from volnet.volumes.alignment import align
from volnet.volumes.cutting import sample_blocks
from volnet.volumes.labels import signs
from volnet.volumes.labels.fit import find_misfit
from volnet.volumes.labels.pieces import UNKNOWN, connected_pieces, numbers, with_marker
from volnet.volumes.labels.values import as_labels, without, zeroed
from volnet.volumes.volume import Volume

_NAN = -(2**63)
_FEWEST_VOXELS = 4096  # a smaller sample is refused nothing
_BLENDED, _BLENDED_ALONG_Z = 0.2, 0.45
_BLENDING = (
    "{} looks resized with blending (interpolation), or saved lossily, as JPEG: along its outlines lie "
    "values of no object. Export it again, with nearest-neighbour resizing and in a lossless format. If "
    "every value is an object, add --trust-labels."
)

log = logging.getLogger(__name__)


def parse_ids(given: object) -> tuple[int, ...]:
    """Labels from `1,2`, from a list, or from one number."""
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    try:
        return tuple(int(str(part)) for part in parts)
    except ValueError:
        raise InputError(f'"{given}" is not a list of labels. Give whole numbers, as in 1,2.') from None


@dataclass(frozen=True)
class LabelOptions(Options):
    """What the user says about true labels."""

    foreground: tuple[int, ...] = option(
        (),
        "The labels are a mask or a class map: each connected piece of these values is an object.",
        parse_ids,
        "a,b,...",
        shapes=True,
    )
    ignore_ids: tuple[int, ...] = option(
        (), "Labels that mark where nothing is known.", parse_ids, "a,b,...", shapes=True
    )
    per_section: bool = option(False, "The labels' ids hold within one section only.", shapes=True)
    trust_labels: bool = option(False, "Take the labels as they are, and refuse none.", shapes=True)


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
        return zeroed(self.volume, self.unknown)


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
    """True labels on the voxels of `grid`, checked by samples from `box`, and against an `image` on it.

    Labels that are meant to hold `classes` keep their values. Without `as_pieces`, so do a mask's objects.
    """
    whole = as_labels(stored, _NAN)
    placed, covered = align(grid or stored, whole)
    box = box or covered
    parts, blocks = zip(*sample_blocks(placed, box), strict=True)
    seen = [value for value in signs.distinct(blocks) if value not in (_NAN, *options.ignore_ids)]
    checked = not options.trust_labels and sum(block.size for block in blocks) >= _FEWEST_VOXELS
    top = signs.blurred_mask_top(blocks) if len(seen) > 4 and stored.info.dtype.itemsize <= 2 else None
    marked = () if options.trust_labels or top else signs.markers(seen, whole.info.dtype)
    marked = tuple(value for value in marked if value not in (*classes, *options.foreground))
    unknown = (_NAN, *options.ignore_ids, *marked)
    values, shown = [v for v in seen if v not in marked], [v for v in seen if v in marked]
    cleaned = [without(block.copy(), unknown) for block in blocks]
    reading = placed
    if shown and checked and 0 not in values and signs.stand_apart(cleaned):
        log.info(f"In {whole.name}, {_listed(shown)} lies all around the objects, so it counts as label 0.")
        whole, reading, values, shown = zeroed(whole, shown), zeroed(placed, shown), [0, *values], []
    elif shown:
        log.info(f"In {whole.name}, {_listed(shown)} marks where nothing is known.")

    foreground = () if classes else options.foreground
    guessed = not (foreground or classes or options.trust_labels) and len(values) == 2 and 0 in values
    is_flat = False
    if guessed:
        foreground = (sum(values),)
    elif checked and not foreground:
        is_flat = signs.change(cleaned) < 0.5
        _check_ids(whole.name, cleaned, values, top, image, parts[0], is_flat=is_flat)
        if parts[0] == box or values == [0, 255]:  # else a sample may just have missed the classes
            _check_classes(whole.name, values, classes)
    if guessed and checked and _is_inverted(whole.name, cleaned, foreground[0]):
        foreground, guessed = (0,), False

    per_section, volume = options.per_section, whole
    if foreground:
        number = functools.partial(numbers, foreground=foreground, unknown=unknown, top=top)
        volume = whole.map(functools.partial(number, others=guessed), foreground, unknown, dtype=np.int16)
        reading = align(grid or stored, volume)[0]
        cleaned = [number(block, others=False).clip(0) for block in blocks]
        if options.foreground and parts[0] == box and not cleaned[0].any():
            raise InputError(f"{whole.name} has no voxel of --foreground. It holds {_listed(values)}.")
        masks = ([block == each for block in cleaned] for each in range(1, len(foreground) + 1))
        per_section |= checked and any(map(signs.leaks_across_sections, masks))
        if as_pieces:
            instead = whole.map(functools.partial(with_marker, unknown), dtype=np.int64) if guessed else None
            volume = connected_pieces(volume, per_section, instead)
    elif is_flat and not classes:
        per_section |= _are_per_section(whole.name, cleaned, values)
    if per_section and not options.per_section:
        log.info(f"{whole.name} looks 2D, so its ids count within one section only.")

    said = {"--foreground": foreground, "--ignore-ids": (*options.ignore_ids, *shown) if shown else ()}
    insist = " ".join(["--trust-labels", *(f"{key}={_listed(ids, ',')}" for key, ids in said.items() if ids)])
    unknown = (UNKNOWN,) if foreground else unknown
    if checked and image:
        if image.name == stored.name and np.array_equal(image.read(parts[0]), blocks[0]):
            raise InputError(
                f"{image.name} is both the image and its labels. Name the image, or add {insist}."
            )
        objects = zeroed(reading, unknown).read
        if misfit := find_misfit(image.read, objects, box, parts[0], must_follow=not classes):
            raise InputError(f"Against {image.name}, {whole.name} {misfit}. If it is right, add {insist}.")
    volume, sample = align(grid or stored, volume)[0], list(zip(parts, cleaned, strict=True))
    return Labels(volume, reading, placed, unknown, per_section, foreground, sample, insist)


def read_segments(stored: Volume, options: LabelOptions, truth: Labels | None = None) -> Volume:
    """The ids of a segmentation that is to be scored. A mask becomes its pieces, and an image is refused.

    One id among integers of 32 bits or more is one segment, unless the `truth` is a mask too.
    """
    ids = as_labels(stored)
    wide = stored.info.dtype.kind != "f" and stored.info.dtype.itemsize >= 4
    if (options.trust_labels and not options.foreground) or (wide and not (truth and truth.foreground)):
        return ids
    blocks = [block for _, block in sample_blocks(ids, ids.info.box)]
    values = signs.distinct(blocks)
    if len(values) == 2 and 0 in values:
        like = truth.foreground if truth and truth.foreground == (0,) == options.foreground else ()
        try:
            return read_labels(stored, LabelOptions(like, per_section=options.per_section)).ids
        except InputError:  # the options describe the truth, so none could decide this
            return ids
    if not wide and not options.trust_labels and signs.is_image(blocks, values):
        raise InputError(
            f"{stored.name} looks like an image, and not like segments. For a probability map, give --layout "
            "boundary or --layout interior. To score its values as ids, add --trust-labels."
        )
    return ids


def _check_ids(
    name: str,
    blocks: signs.Blocks,
    values: Sequence[int],
    top: float | None,
    image: Volume | None,
    part: Box,
    *,
    is_flat: bool,
) -> None:
    """Refuse a blurred mask with the upper value `top`, an image, and blended ids."""
    if top:
        raise InputError(
            f"{name} looks like a mask that was resized with blending or saved lossily, as JPEG, or like "
            f"probabilities. With --foreground {top:.0f}, the objects are the pieces above half of that."
        )
    if not is_flat and signs.is_image(blocks, values):
        swapped = image and signs.change([image.read(part).reshape(-1, *part.shape)[0]]) < 0.4
        advice = "Swap it with the image, which looks like labels" if swapped else "Check the names' order"
        raise InputError(
            f"{name} looks like an image, or like labels saved lossily or resized with blending: most voxels "
            f"differ a little from the next. {advice}. If every value is an object, add --trust-labels."
        )
    if is_flat and signs.blending(blocks, values) > _BLENDED:
        raise InputError(_BLENDING.format(name))


def _are_per_section(name: str, blocks: signs.Blocks, values: Sequence[int]) -> bool:
    """Whether ids hold within one section only. A class map is refused, and so is blending along z."""
    if signs.change(blocks, (0,)) < 0.8 and signs.blending(blocks, values, (0,)) > _BLENDED_ALONG_Z:
        raise InputError(_BLENDING.format(name))
    restarts = signs.restarts(blocks)
    if not restarts and (objects := signs.object_classes(signs.split_if_sparse(blocks), values)):
        raise InputError(
            f"{name} looks like a class map: its few values ({_listed(values)}) each mark many separate "
            f"things. Name those whose pieces are the objects, as in --foreground {_listed(objects, ',')}. "
            "If each value is one object, add --trust-labels."
        )
    return restarts


def _is_inverted(name: str, blocks: signs.Blocks, value: int) -> bool:
    """Whether a mask marks the membranes between the objects. One that may mark a background is refused."""
    if not signs.encloses([block != 0 for block in blocks]):
        return False
    if np.mean([np.mean(block != 0) for block in blocks if block.any()]) > 0.5:
        raise InputError(
            f"{name} is a mask whose {value}s lie all around many islands of 0. Say which are the objects: "
            f"--foreground 0 for the islands, or --foreground {value}."
        )
    log.info(f"{name} is a map of membranes. The objects are the pieces of 0 between them.")
    return True


def _check_classes(name: str, values: Sequence[int], classes: Sequence[int]) -> None:
    if any(classes) and any(values) and not any(set(classes) & set(values)):
        raise InputError(
            f"{name} holds {_listed(values)}, but the target's classes are {_listed(classes)}. List its "
            'values under "classes:". If none of those classes occurs in it, add --trust-labels.'
        )


def _listed(values: Sequence[int], between: str = ", ") -> str:
    return between.join(map(str, values[:20]))
