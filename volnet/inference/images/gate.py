"""Repair an input as in training, and refuse what a model would get wrong."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from volnet.errors import InputError, VolnetError
from volnet.geometry import Box, Spacing
from volnet.inference.images.contrast import Polarity, is_inverted, polarity, reversal
from volnet.inference.images.repairable import can_repair, is_repaired
from volnet.inference.images.scaling import Scaling, measure_scaling, repaired_scaling
from volnet.inference.images.statistics import read_grid, read_mask
from volnet.inference.images.survey import Survey, survey
from volnet.inference.sources import Sources
from volnet.inference.turns import context_sizes
from volnet.network.model import Model
from volnet.progress import Progress
from volnet.spec.normalization import Normalization
from volnet.volumes import ArrayVolume, ReadOptions, Volume, as_image, open_volume

_SAMPLE_SIDE, _SAMPLE_VOXELS = 384, 1 << 23


def scale_input(sources: Sources, node: str, needed: Box, progress: Progress) -> Scaling:
    """How a job reads one input. `needed` bounds the boxes that it will read."""
    model, options = sources.model, sources.options
    volume, mask = sources.volumes[node], sources.mask_of(node)
    if options.normalize == "none":
        return measure_scaling(volume, Normalization(method="none"))
    normalization, first = model.normalization[node], node == model.spec.graph.inputs[0]
    _refuse_unscaled(model, node, volume)
    trained = _trained_polarities(model, node) if first and options.contrast == "auto" else []
    if is_repaired(model, node, volume, options):
        steps = [offset[0] for each in model.offsets.values() for offset in each]
        in_3d = context_sizes(model.spec.graph)[0] > 1 or any(steps)
        level = not _trained_on_fading(model, node)
        scaling = repaired_scaling(
            volume, normalization, mask=mask, bridges=in_3d, level_objects=level, progress=progress
        )
        found = polarity(volume, scaling, mask) if trained else None
    else:
        asked = normalization.model_copy(update={"repair": model.spec.data.normalization(node).repair})
        checked = options.defects == "auto" and can_repair(volume, asked, first=first)
        sample, within = (_sample(volume), mask and _sample(mask)) if checked or trained else (volume, mask)
        # A NaN is refused later, with its place in the volume.
        finite = (checked or bool(trained)) and np.isfinite(sample.read()).all()
        if checked and finite:
            _refuse_defects(model, node, sample, within)
        scaling = measure_scaling(volume, normalization, mask=mask, needed=needed, progress=progress)
        found = _plain_polarity(sample, within) if trained and finite else None
    if first and options.contrast != "same" and (z := reversal(volume)):
        raise InputError(
            f"{volume.name} changes its contrast at z = {z}: that section is like the negative of the one "
            "before. Invert the sections that differ, or add --contrast same to use them as they are."
        )
    if is_inverted(found, trained):
        raise InputError(
            f"{volume.name} seems to have inverted contrast: what was dark in the model's training images is "
            "bright in it. Add --contrast inverted to have it turned back, or --contrast same to use it "
            "as it is."
        )
    if first and options.contrast == "inverted":
        return dataclasses.replace(scaling, gain=-scaling.gain)
    return scaling


def _sample(volume: Volume) -> Volume:
    """A small volume itself, or else a mosaic of its corners, faces and middle."""

    def spans(size: int, most: int, count: int) -> np.ndarray:
        starts = np.linspace(0, size - most // count, count).astype(int)
        return np.arange(size) if size <= most else np.add.outer(starts, range(most // count)).ravel()

    depth, *plane = volume.info.shape
    ys, xs = (spans(size, _SAMPLE_SIDE, 3) for size in plane)
    zs = spans(depth, _SAMPLE_VOXELS // int(np.minimum(plane, _SAMPLE_SIDE).prod()), 4)
    return ArrayVolume(read_grid(volume, zs, ys, xs), name=volume.name)


def _refuse_unscaled(model: Model, node: str, volume: Volume) -> None:
    """A net that was imported without its scaling. Scaled images have a mean magnitude near 1."""
    as_imported = model.normalization[node] == Normalization(method="none")  # training adds a dtype
    from_znn = as_imported and not model.outputs and model.spec.train.optimizer.type == "znn"
    if not from_znn and model.normalization[node].method != "unknown":
        return
    if 10 < (typical := np.abs(_sample(volume).read(), dtype=float).mean()) < np.inf:
        trained, lacking, flag = ("ZNN gave its nets", "a config", "--config")
        if not from_znn:
            trained, lacking, flag = ("most nets are trained on", "a scaling", "--normalize")
        raise InputError(
            f"{volume.name} has values of about {typical:.0f}, where {trained} values near 0. This model was "
            f"imported without {lacking}, so it does not scale them. Import it again with {flag}, "
            "or add --normalize none to use the values as they are."
        )


def _refuse_defects(model: Model, node: str, sample: Volume, mask: Volume | None) -> None:
    """For a model that takes images as they are."""
    values, method = sample.read().reshape(-1, *sample.info.shape), model.normalization[node]
    found = survey(sample, mask)
    inside = read_mask(mask, sample.info.box)
    inside &= ~found.repairs.lost[:, None, None]
    # A net that was trained on blank sections takes them, if they become 0 as they did in training.
    trained_on_blanks = method.method == "section" and model.spec.train.augment.missing
    if found.repairs.lost.any() and not (trained_on_blanks and found.statistics.count.any()):
        cause = "blank or saturated sections"
    elif found.blank > 0.002:
        cause = "blank margins or dead lines"
    elif (
        method.method != "section"
        and _drifts(found, model.voxel_size)
        and not (found.fades and _trained_on_fading(model, node))
    ):
        cause = "a brightness that changes from section to section"
    elif found.spikes > 0.01 or (method.measured and _widened(values, inside, found.repairs.limits, method)):
        cause = "hot or dead pixels"
    else:
        return
    raise InputError(
        f"{sample.name} has {cause}, and this model was trained without repairs, so its prediction would be "
        "wrong. Add --defects repair to repair the image first, or --defects keep to use it as it is."
    )


def _drifts(found: Survey, voxel_size: Spacing | None) -> bool:
    """Levels are in deviations. Serial sections always flicker a little, so a net for them has seen that."""
    whole = found.statistics.pooled()
    deviation = np.where(whole.deviation > 0, whole.deviation, np.inf)
    level = ((found.gain - 1) * whole.mean + found.shift) / deviation
    sustained, gain = (ndimage.median_filter(each, (1, 9), mode="nearest") for each in (level, found.gain))
    serial = voxel_size is None or voxel_size[0] > 1.5 * voxel_size[1]
    jumps = np.abs(level - sustained).max() > (2 if serial else 0.8)
    return bool(jumps or np.ptp(sustained, 1).max() > 1.8 or np.ptp(np.log(gain), 1).max() > 0.45)


def _widened(values: np.ndarray, inside: np.ndarray, limits: np.ndarray, method: Normalization) -> bool:
    """Whether values beyond their section's limits widen the spread that the image is divided by."""
    spread = np.ptp if method.method == "range" else np.std
    for channel, own in zip(values, limits, strict=True):
        low, high = own.T[1:, :, None, None]
        wild = inside & ((channel < low) | (channel > high))
        tame = channel[inside & ~wild].astype(float) if wild.any() else np.empty(0)
        if tame.size and spread(channel[inside].astype(float)) > 1.5 * spread(tame) > 0:
            return True
    return False


def _plain_polarity(sample: Volume, mask: Volume | None) -> Polarity | None:
    return polarity(sample, Scaling(np.zeros((1, 1)), np.ones((1, 1))), mask)


def _trained_polarities(model: Model, node: str) -> list[Polarity]:
    if node in model.images:
        return model.images[node].polarities
    return [found for sample in _training_samples(model, node) if (found := _plain_polarity(sample, None))]


def _trained_on_fading(model: Model, node: str) -> bool:
    if node in model.images:
        return model.images[node].fades
    return any(survey(sample).fades for sample in _training_samples(model, node))


def _training_samples(model: Model, node: str) -> Iterator[Volume]:
    """A model without a summary names its training images, which may still be on this machine."""
    for source in model.spec.data.train[:3]:
        name = source.raw if isinstance(source.raw, str) else source.raw.get(node, "")
        options = ReadOptions.of({"axes": source.axes, "input_dtype": source.input_dtype})
        if "://" not in name:
            with contextlib.suppress(VolnetError, OSError), open_volume(name, options) as volume:
                if np.isfinite((sample := _sample(as_image(volume))).read()).all():
                    yield sample
