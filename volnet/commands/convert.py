"""`volnet convert`: copy, crop, join, average, resample or translate volumes."""

import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.affinities.layouts import DEFAULT_OFFSETS, EDGE_LAYOUTS, LAYOUT, OFFSETS, ZNN_OFFSETS, Offsets
from volnet.affinities.stored import translated
from volnet.errors import InputError
from volnet.files.recipe import plain
from volnet.geometry import Box, Spacing, format_shape, parse_voxel_size
from volnet.jobs.cluster import Cluster
from volnet.jobs.copying import USUAL_MEMORY, open_copy
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.sharing import once, sharing
from volnet.jobs.stages import Stage
from volnet.objects.source import read_objects
from volnet.options import MEMORY, REGION, REGION_OF, Options, option, takes
from volnet.progress import Progress, silent
from volnet.segmentation.budget import spare
from volnet.segmentation.dropping import DropOptions, only
from volnet.volumes import Name, ReadOptions, View, Volume, WriteOptions, crop, open_volume, output_format
from volnet.volumes.alignment import resolve_region
from volnet.volumes.combine import UnfitValueError, averaged, cast, concatenated
from volnet.volumes.cutting import read_samples, sample_blocks
from volnet.volumes.kinds import are_labels, likely_kind
from volnet.volumes.labels import LabelOptions
from volnet.volumes.options import parse_dtype
from volnet.volumes.resampling import resampled

log = logging.getLogger(__name__)

GREATEST_GROWTH = 10**6  # more voxels for each come from a size in µm
_AFFINITIES = (
    "affinities, which join neighbours on one grid and cannot be resampled. "
    "Resample the image before predicting, or the labels afterwards"
)


@dataclass(frozen=True)
class ConvertOptions(Options):
    dtype: np.dtype | None = option(
        None,
        "The output's type. Affinities are scaled, with 1 as 255 in uint8. "
        "Any other value that the type cannot hold is refused.",
        parse_dtype,
        "TYPE",
    )
    concat: str | None = option(None, "Join the inputs along this axis.", choices=tuple("czyx"))
    mean: bool = option(False, "Average the inputs, such as the predictions of several models.")
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    resample: Spacing | None = option(
        None, "The output's voxel size in nm. Labels are never blended.", parse_voxel_size, "Z,Y,X"
    )
    kind: str | None = option(
        None,
        "What is resampled. A mask counts as labels.  [default: by its values]",
        choices=("image", "labels"),
    )
    dropping: DropOptions = DropOptions()
    labels: LabelOptions = LabelOptions()
    reading: ReadOptions = ReadOptions()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    to_layout: str | None = option(None, "Write affinities in this layout.", choices=EDGE_LAYOUTS)
    writing: WriteOptions = WriteOptions()
    memory: int | None = MEMORY.field(
        help="Memory to plan for in each process, such as 8G.  [default: up to 2G]"
    )
    cluster: Cluster = Cluster()

    def check(self) -> None:
        if self.kind and not self.resample:
            raise InputError("--kind says how to resample. Give --resample z,y,x in nm, or leave it out.")
        if (given := self.labels.given()) and not self.dropping:
            flag = next(iter(given)).replace("_", "-")
            raise InputError(
                f"--{flag} says what the objects are for --ids and the --drop options. Leave it out."
            )


@takes(ConvertOptions)
def convert(
    input: Name | Sequence[Name], output: Name, *, options: ConvertOptions, progress: Progress = silent
) -> dict[str, Any]:
    """Copy volumes of any size into the format that the name `output` says.

    Each input is translated and cast, then they are combined, and the region is taken from the result.
    That is resampled, and objects are dropped last. What comes back is the object that `--json` prints.

    `workers` are spawned, so a script that asks for them must do so under `if __name__ == "__main__":`.
    """
    inputs = [input] if isinstance(input, str | os.PathLike) else list(input)
    concat, mean = options.concat, options.mean
    if not inputs or (concat and mean) or (len(inputs) > 1 and not concat and not mean):
        raise InputError(
            f"Give either --concat AXIS to join the {len(inputs)} inputs, or --mean to average them. "
            "For a glob of slices, put it in quotes."
        )
    return run_job(functools.partial(_open_job, inputs, output, options), options.cluster, progress)


def _open_job(inputs: Sequence[Name], output: Name, options: ConvertOptions, job: Job) -> list[Stage]:
    dtype, concat, mean, raw = options.dtype, options.concat, options.mean, output_format(output).znn_layout
    volumes = [job.enter(open_volume(name, options.reading, output=output)) for name in inputs]
    volumes = [
        _in_layout(volume, options.layout, options.offsets, options.to_layout, raw) for volume in volumes
    ]
    # A mean is rounded once, after it is taken. Inputs of several types need one first.
    if dtype is not None and (
        not mean or dtype.kind == "f" or len({each.info.dtype for each in volumes}) > 1
    ):
        volumes = [cast(volume, dtype) for volume in volumes]
    volume = averaged(volumes) if mean else concatenated(volumes, concat) if concat else volumes[0]
    if concat == "c" and options.to_layout is None and "offsets" in volume.info.attrs:
        volume = _in_layout(volume, None, None, None, raw)
    volume = crop(volume, resolve_region(volume, options.region, options.region_of, options.reading))
    if dtype is not None:
        volume = cast(volume, dtype)
    if options.resample:
        volume = _resampled(volume, options.resample, options.kind)
    sampled = None
    if options.dropping:
        sampled = View(volume, volume.info, volume.read, options.dropping.shaping(), options.labels.shaping())
        volume = View(sampled, volume.info, _without_dropped(volume, options, job))
    memory = spare(job.memory(options.memory, USUAL_MEMORY))
    return open_copy(job, volume, output, options.writing, memory, [options.region_of], sampled=sampled)


def _without_dropped(volume: Volume, options: ConvertOptions, job: Job) -> Callable[[Box], np.ndarray]:
    """The stored values stay, so a mask stays a mask. Objects are counted when the first block is read."""
    objects = read_objects(volume, options.labels)
    rule = options.dropping
    if (
        options.labels.per_section and rule.drop_edge
    ):  # as `measure` has it: a flat object is whole in any section
        rule = replace(rule, drop_edge=False, drop_side=True)

    @once
    def kept() -> np.ndarray:
        with sharing(job if job.parallel else None, "objects"):
            return rule.kept(objects, progress=job.progress)

    def read(box: Box) -> np.ndarray:
        ids = objects.read(box)
        if objects is volume:
            return only(ids, kept())
        values, dropped = volume.read(box), only(ids, kept()) != ids
        if not volume.info.colour and not values[..., dropped].all():
            raise UnfitValueError(
                f"The objects of {volume.name} are its pieces of 0, so 0 cannot mark those dropped."
            )
        values[..., dropped] = 0
        return values

    return read


def _resampled(volume: Volume, voxel_size: Spacing, kind: str | None) -> Volume:
    info = volume.info
    if "offsets" in info.attrs:
        raise InputError(f"{volume.name} holds {_AFFINITIES}.")
    if (result := resampled(volume, voxel_size)) is volume:
        return volume
    if (growth := math.prod(np.divide(info.voxel_size or 1, voxel_size))) > GREATEST_GROWTH:
        raise InputError(
            f"{volume.name} has voxels of {format_shape(info.voxel_size or ())} nm, so --resample would make "
            f"{growth:.2g} of each, and the limit is {GREATEST_GROWTH:,}. Give it in nm: 1 µm is 1000."
        )
    if kind == "labels" or (kind is None and _holds_labels(volume)):
        log.info(f"{volume.name} is resampled as labels.")
        return resampled(volume, voxel_size, labels=True)
    log.info(f"{volume.name} is resampled as an image.")
    if info.attrs.get("min_size"):  # which `segment` takes from a prediction, in voxels
        attrs = {**info.attrs, "min_size": round(info.attrs["min_size"] * growth)}
        return View(result, result.info.replace(attrs=attrs), result.read)
    return result


def _holds_labels(volume: Volume) -> bool:
    info = volume.info
    if "layout" in info.attrs:  # a map of probabilities
        return False
    blocks = [block for _, block in sample_blocks(volume, info.box, search=not info.channels)]
    if info.channels and likely_kind(info, blocks) == "affinities":
        raise InputError(f"{volume.name} seems to hold {_AFFINITIES}. If it is an image, give --kind image.")
    channels = zip(*(block.reshape(-1, *block.shape[-3:]) for block in blocks), strict=True)
    found = {are_labels(each) for each in channels if any(block.min() != block.max() for block in each)}
    if None in found or len(found) > 1:
        raise InputError(
            f"{volume.name} could be an image or labels, going by its values. Give --kind labels to keep "
            "them as they are, or --kind image to interpolate between them."
            + " To resample its channels one by one, add @c=0 to its name."
            * (len(found) > 1)
        )
    return False not in found


def _in_layout(volume: Volume, layout: str | None, offsets: Any, to_layout: str | None, raw: bool) -> Volume:
    info = volume.info
    if layout in ("boundary", "interior") and to_layout is None:
        return View(volume, info.replace(attrs={**info.attrs, "layout": layout}), volume.read, "map")
    if layout or to_layout or offsets is not None or (raw and "offsets" in info.attrs):
        return translated(volume, layout=layout, offsets=offsets, to_layout=to_layout, raw=raw)
    if volume.format.znn_layout and info.attrs.get("offsets") == plain(ZNN_OFFSETS):
        # Undo the order that the raw tensor imposed, so that the way there and back changes nothing.
        ordered = info.replace(attrs={**info.attrs, "offsets": DEFAULT_OFFSETS})
        return View(volume, ordered, lambda box: volume.read(box)[::-1], "reversed")
    crosses = info.channels == 3 and "offsets" not in info.attrs and raw != volume.format.znn_layout
    if crosses and likely_kind(info, read_samples(volume)) == "affinities":
        log.warning(
            f"{volume.name} seems to hold affinities, but states no offsets, so its channels are copied as "
            "they are. A raw tensor's are taken as x, y, z and others' as z, y, x: "
            f"give --layout {'volnet' if raw else 'znn'} to translate them."
        )
    return volume
