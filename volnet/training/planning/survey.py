"""What labelled stacks are: their voxels, their kind of microscopy, and their objects."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, format_shape, spacing, triple
from volnet.metrics.background import lie_on_background
from volnet.progress import silent
from volnet.spec.normalization import Normalization
from volnet.spec.training import Source
from volnet.targets.codes import UNKNOWN
from volnet.training.data.loading import measure_images, resolve_normalizations
from volnet.training.data.stacks import Stack, coded
from volnet.training.data.voxel_index import MOST_ZEROS, ask_for_zero, index_painted, part_around
from volnet.training.options import SourceOptions
from volnet.training.sparse.detection import has_paint, painted_runs, section_step
from volnet.volumes import Volume, align, as_image, as_mask, crop, open_volume, resolve_region
from volnet.volumes.labels import Labels, read_labels, signs

_LIGHT = 150  # nm: no section for electron microscopy is this thick
_CHECKED_VOXELS = 1 << 24
_MOST_SURVEYED = 8  # stacks
_SPARSE = "%s is painted on a few sections. The net will find 3D objects, or with --per-section 2D ones."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    shape: Triple
    channels: int
    voxel_size: Spacing
    """As stated, or else assumed from the labels."""
    per_section: bool
    light: bool
    """Whether this is light microscopy."""
    dark_ground: bool
    """Whether the objects, or their walls, are bright on a dark ground."""
    zero: str | None
    thickness: Spacing | None
    """Of objects on a background, in voxels along each axis. None where they fill the volume."""
    sparse: frozenset[int] = frozenset()
    """The places of the stacks that are painted on a few sections."""

    @property
    def serial(self) -> bool:
        """Whether the sections were cut and imaged one by one."""
        return not self.light and self.voxel_size[0] >= 2 * min(self.voxel_size[1:])


def survey_stacks(stacks: Sequence[Mapping[str, str]], options: SourceOptions) -> Survey:
    """Each stack has the names of its "raw", "labels" and any "mask". The first decides most."""
    found = [_survey(each, options) for each in stacks[:: len(stacks) // _MOST_SURVEYED + 1]]
    if len(found) < len(stacks) and any(each.sparse for each in found):  # which only its own labels can tell
        found = [_survey(each, options) for each in stacks]
    first, *others = found
    thicknesses = [each.thickness for each in found if each.thickness]
    return dataclasses.replace(
        first,
        shape=triple(np.max([each.shape for each in found], axis=0)),
        per_section=any(each.per_section for each in found),
        zero=first.zero or next((each.zero for each in others if each.zero), None),
        thickness=spacing(np.median(thicknesses, axis=0)) if thicknesses else None,
        sparse=frozenset(at for at, each in enumerate(found) if each.sparse),
    )


def _survey(names: Mapping[str, str], options: SourceOptions) -> Survey:
    reading = options.reading
    with contextlib.ExitStack() as closer:
        image = as_image(closer.enter_context(open_volume(names["raw"], reading)))
        beside = {
            key: closer.enter_context(open_volume(names[key], reading.secondary()))
            for key in ("labels", "mask")
            if key in names
        }
        ids, covered = align(image, beside["labels"])
        box = covered.intersect(resolve_region(image, options.region))
        if not box.size:
            raise InputError(
                f"{names['labels']} covers {covered}, which is outside --region. Choose another region."
            )
        mask = align(image, as_mask(beside["mask"]), resample=True)[0] if "mask" in beside else None
        labels = read_labels(beside["labels"], options.meaning, grid=image, box=box, image=image)
        _check_image(image, labels.sample[0][0])
        per_section, stated = _is_per_section(labels), image.info.voxel_size or ids.info.voxel_size
        runs = painted_runs(labels, mask, box)
        # Light microscopy is known by its voxel size, or else by bright things on a dark ground.
        alone, dark, bright = _brightness(image, labels, painted_only=bool(runs) or options.sparse)
        light = stated[0] >= _LIGHT if stated else alone or dark
        trust, zero, thickness = options.meaning.trust_labels, options.zero, None
        source = Source(raw=image.name, labels=labels.volume.name, trust_labels=trust)
        step = section_step(image, labels.sample[0][0], box) if runs or options.sparse else None
        sparse = options.sparse or step is not None
        if (light or alone) and len(runs) == 1 and sparse and not options.sparse:
            # That may be all there is, as in one layer of cells, unless the image shows that they go on.
            sparse = len(_painted_codes(image, labels, mask, box, source)) <= len(runs[0])
        if sparse:
            per_section = options.meaning.per_section or box.shape[0] == 1
            if not (per_section or options.sparse):
                log.info(_SPARSE, names["labels"])
        if zero in (None, "background"):
            stated_zero = "background" if light or alone else zero
            source = source.model_copy(update={"sparse": sparse, "zero": stated_zero})
            codes = _painted_codes(image, labels, mask, box, source)
            zero = zero or _meaning_of_zero(labels, codes, light or alone)
            thickness = _thickness(codes) if lie_on_background([codes]) else None
        elif light and bright and not trust:
            raise InputError(
                f"{names['labels']} marks bright objects on a dark ground, and with --zero {zero} none of "
                "that ground is labelled, so the net could not learn it. Paint every object in one part of "
                "the stack, and give that as --region, with --zero background. If the objects fill the "
                "stack, add --trust-labels."
            )
    size = stated or _assumed_size(names["raw"], labels, box.shape[0], per_section or sparse, step)
    if sparse and thickness:  # no section shows it along z
        thickness = thickness[1] * size[1] / size[0], *thickness[1:]
    shape = (1, *box.shape[1:]) if sparse and per_section else box.shape
    channels, dark_ground = image.info.channels or 1, light and (alone or dark)
    return Survey(
        shape, channels, size, per_section, light, dark_ground, zero, thickness, frozenset([0] * sparse)
    )


def _assumed_size(name: str, labels: Labels, depth: int, flat: bool, step: int | None) -> Spacing:
    """A section is worth as many voxels along y or x as the labels change faster across it.

    Where they are `flat`, the image's `step` tells, if that was measured.
    """
    thickness = step or (10 if depth > 1 else 1)
    if not flat:
        blocks = [block for _, block in labels.sample]
        thickness = max(round(signs.change(blocks, (0,)) / max(signs.change(blocks), 1e-6)), 1)
    log.info(
        "%s states no voxel size. From the data, the plan assumes voxels in the ratio %s. "
        "Give --voxel-size for a better one.",
        name,
        format_shape((thickness, 1, 1)),
    )
    return 10.0 * thickness, 10.0, 10.0


def _check_image(image: Volume, part: Box) -> None:
    """Refuse what training would: in all of a small image, and in a part of a large one."""
    images = {"": image if image.info.box.size <= _CHECKED_VOXELS else crop(image, part)}
    measure_images(images, resolve_normalizations({"": Normalization()}, images, repair=True), silent)


def _is_per_section(labels: Labels) -> bool:
    """Whether the labels say nothing about which voxels of two sections belong together."""
    name, painted = labels.volume.name, [signs.painted_sections(block) for _, block in labels.sample]
    if not any(map(len, painted)):
        raise InputError(
            f"{name} has no object where it was sampled. Give --region around the labelled part."
        )
    return labels.per_section or not any((np.diff(sections) == 1).any() for sections in painted)


def _brightness(image: Volume, labels: Labels, *, painted_only: bool) -> tuple[bool, bool, bool]:
    """Whether only the objects are bright, unlike neurites; whether little is; and whether they are."""
    greys, insides = [], []
    for part, block in labels.sample:
        used = has_paint(block) if painted_only and has_paint(block).any() else slice(None)
        greys.append(image.read(part).reshape(-1, *part.shape).mean(axis=0)[used].ravel()[::7])
        insides.append(block[used].ravel()[::7] != 0)
    grey, inside = np.concatenate(greys), np.concatenate(insides)
    low, middle, high = np.nanpercentile(grey, (2, 50, 98))
    alone = 0 < inside.mean() < 0.6 and np.sum(grey[~inside] > np.median(grey[inside])) < 0.2 * inside.sum()
    bright = not inside.all() and np.mean(grey[~inside] > np.median(grey[inside])) < 0.25
    return bool(alone), bool(high - middle > 2.5 * (middle - low)), bool(bright)


def _painted_codes(
    image: Volume, labels: Labels, mask: Volume | None, box: Box, source: Source
) -> np.ndarray:
    """As training would see them, in as much around the first sample as is examined whole."""
    sampled = labels.sample[0][0]
    part = part_around(np.add(sampled.start, sampled.stop) // 2, box)
    codes = coded(dataclasses.replace(labels, volume=labels.values), mask, source, part)
    painted = index_painted(Stack(source, {"": image}, {"": codes}, part, {"": 0})).stack
    return painted.read_codes("", painted.box)


def _meaning_of_zero(labels: Labels, codes: np.ndarray, apart: bool) -> str | None:
    """It is background if it is common and the objects stand `apart`. Otherwise, ask where training would."""
    share = int(np.count_nonzero(codes == 0)) / max(int(np.count_nonzero(codes >= 0)), 1)
    if share <= 0.25:
        return None
    several = labels.foreground and sum(ndimage.label(block)[1] for _, block in labels.sample) >= 3
    if share > MOST_ZEROS and not (apart or several):
        raise ask_for_zero(labels.volume.name, share)
    log.info("Label 0 is taken for background. If it marks what was not painted, give --zero.")
    return "background"


def _thickness(codes: np.ndarray) -> Spacing | None:
    """The diameter of the ball whose chords are as long, on average. The volume's faces end no chord."""
    if not (voxels := np.count_nonzero(codes > 0)):
        return None
    ends = []
    for axis in range(3):
        a, b = codes.swapaxes(0, axis)[1:], codes.swapaxes(0, axis)[:-1]
        differ = (a != b) & (a != UNKNOWN) & (b != UNKNOWN)
        ends.append(np.count_nonzero(differ & (a > 0)) + np.count_nonzero(differ & (b > 0)))
    return spacing(1.5 * 2 * voxels / np.maximum(ends, 1))
