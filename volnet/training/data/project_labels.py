"""A proofreading project as labels. Only its checked segments are known, inside and across their outlines.

    segments   0  0  0  5  5  7  7  7  2  2  9  9        7 is checked
    codes      ?  ?  ?  o  o  7  7  7  o  o  o  o        ? is UNKNOWN, and o is OTHER

So nothing is learnt between 2 and 9, nor within them. Label 0 is where nothing was predicted. Where objects
lie on a background it may also hide one that was missed, so it is background only beside a checked object.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.proofreading.folder import Record, is_project
from volnet.proofreading.project import Project
from volnet.targets import Target
from volnet.targets.codes import OTHER, UNKNOWN
from volnet.training.options import SpecOptions
from volnet.volumes import Name, View, Volume, open_volume

AS_CODED = {"trust_labels": True, "zero": "background", "sparse": False}
"""The keys of a project's source, by which no later step guesses what its labels mean."""
_BESIDE = 8  # of the finest voxels


def names_project(name: Name) -> bool:
    return is_project(Path(name).expanduser())


def with_images(options: SpecOptions, *, planned: bool) -> SpecOptions:
    """Projects know their images, so --raw may be left out where all the labels are projects."""
    labels = options.labels if isinstance(options.labels, tuple) else ()
    if not (projects := list(filter(names_project, labels))):
        return options
    if planned:
        raise InputError(
            f"{projects[0]} is a proofreading project, which improves a model. Name the one that made its "
            f"affinities: volnet train MODEL --labels {projects[0]} --out NEW"
        )
    if options.raw or len(projects) < len(labels):
        return options
    records = [Record.read(Path(name).expanduser()) for name in projects]
    if unnamed := [name for name, record in zip(projects, records, strict=True) if not record.raw]:
        raise InputError(f"{unnamed[0]} was started without its image. Give that with --raw.")
    images, source = tuple(str(each.raw) for each in records), options.source
    with open_volume(images[0], source.reading) as image:
        if image.info.voxel_size is None:  # as in a TIFF, while the affinities have the model's
            source = replace(source, reading=replace(source.reading, voxel_size=records[0].voxel_size))
    return replace(options, raw=images, source=source)


def checked_codes(name: str, target: Target, opened: Callable[[str], Volume]) -> Volume:
    """The codes of `targets.codes`, on the fragments' grid, as the project is now."""
    if target.classes:
        raise InputError(f"{name} is a proofreading project, which has objects and no classes to train on.")
    project = Project(Path(name).expanduser())
    if not len(checked := project.checked()):
        raise InputError(
            f"{name} has no checked segment, and only those are trained on. Open it with volnet proofread "
            f"{name}, double-click a segment that is whole and has no merger, and press C. If all are right, "
            "write them with volnet proofread --out, and train on that."
        )
    codes = np.where(np.isin(project.segments, checked), project.segments, OTHER).astype(np.int32)
    codes[project.segments == 0] = UNKNOWN
    fragments = opened(project.fragments)
    size = np.array(fragments.info.voxel_size or (1, 1, 1))
    reach = triple(np.ceil(_BESIDE * size.min() / size).astype(int))

    def read(box: Box) -> np.ndarray:
        if project.record.background <= 0:
            return codes[fragments.read(box)]
        around = box.grow(reach).intersect(fragments.info.box)
        found = codes[ids := fragments.read(around)]
        found[ndimage.maximum_filter(found > 0, np.multiply(reach, 2) + 1) & (ids == 0)] = 0
        return found[box.relative_to(around).slices]

    digest = hashlib.sha256(codes.data).hexdigest()
    view = View(fragments, fragments.info.replace(dtype=np.int32), read, digest)
    view.name = name
    return view


def masked(codes: Volume, mask: Volume | None) -> Volume:
    if mask is None:
        return codes
    return View([codes, mask], codes.info, lambda box: np.where(mask.read(box), codes.read(box), UNKNOWN))
