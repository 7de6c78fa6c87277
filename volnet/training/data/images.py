"""Training images, scaled and repaired as they will be in inference, and what a model keeps of them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from volnet.errors import InputError
from volnet.inference.images.contrast import polarity
from volnet.inference.images.scaling import Scaling, can_repair, measure_scaling, repaired_scaling
from volnet.inference.images.statistics import section_statistics
from volnet.network.manifest import Images
from volnet.progress import Progress
from volnet.spec.normalization import Normalization
from volnet.targets.codes import UNKNOWN
from volnet.volumes import View, Volume

Measured = tuple[Mapping[str, Volume], Mapping[str, Scaling]]


def resolve_normalizations(
    given: Mapping[str, Normalization], images: Mapping[str, Volume], *, repair: bool
) -> dict[str, Normalization]:
    """With the type of the first `images`, which is the unit of fixed grey values, and what is repaired."""
    return {
        node: each.model_copy(
            update={
                "dtype": each.dtype or images[node].info.dtype.name,
                "repair": repair and can_repair(images[node], each, first=index == 0),
            }
        )
        for index, (node, each) in enumerate(given.items())
    }


def measure_images(
    images: Mapping[str, Volume], normalizations: Mapping[str, Normalization], progress: Progress
) -> dict[str, Scaling]:
    scalings = {}
    for node, image in images.items():
        normalization = normalizations[node]
        if normalization.repair and normalization.method != "none":
            scalings[node] = scaling = repaired_scaling(image, normalization, progress=progress)
            if scaling.repairs and scaling.repairs.lost.all() and node == next(iter(images)):
                raise InputError(
                    f"{image.name} is blank in every section. Check that it is the right volume, or add "
                    "--set data.normalize.repair=false to train on it as it is."
                )
            continue
        if not normalization.measured and image.info.dtype.kind == "f":
            section_statistics(image, range(image.info.shape[0]), None, progress)  # refuses NaN now
        scalings[node] = measure_scaling(image, normalization, progress=progress)
    return scalings


def without_blank(codes: Volume, images: Mapping[str, Volume], scalings: Mapping[str, Scaling]) -> Volume:
    """Coded labels that are unknown wherever the first image shows nothing."""
    node, image = next(iter(images.items()))
    repairs = scalings[node].repairs
    if repairs is None or not (len(repairs.fills) or repairs.lost.any()):
        return codes

    blank = dataclasses.replace(repairs, bridges=False).outside
    return View(codes, codes.info, lambda box: np.where(blank(image, box), UNKNOWN, codes.read(box)))


def summarise_images(stacks: Sequence[Measured]) -> dict[str, Images]:
    """For each input that is repaired."""
    return {
        node: Images(
            polarities=[p for images, scalings in stacks if (p := polarity(images[node], scalings[node]))]
        )
        for node, scaling in stacks[0][1].items()
        if scaling.repairs
    }
