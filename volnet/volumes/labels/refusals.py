"""Labels that cannot be read as they were meant: the cause, and the option that says what is meant."""

import logging
from collections.abc import Sequence

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.volumes.labels import signs
from volnet.volumes.volume import Volume

log = logging.getLogger(__name__)

_BLENDED, _BLENDED_ALONG_Z = 0.2, 0.45
_BLENDING = (
    "{} looks resized with blending (interpolation), or saved lossily, as JPEG: along its outlines lie "
    "values of no object. Export it again, with nearest-neighbour resizing and in a lossless format. If "
    "every value is an object, add --trust-labels."
)


def check_ids(
    name: str, blocks: signs.Blocks, values: Sequence[int], top: float | None, image: Volume | None, part: Box
) -> None:
    """Refuse a blurred mask with the upper value `top`, an image, and blended ids."""
    if top:
        raise InputError(
            f"{name} looks like a mask that was resized with blending or saved lossily, as JPEG, or like "
            f"probabilities. With --foreground {top:.0f}, the objects are the pieces above half of that."
        )
    is_flat = signs.change(blocks) < 0.5
    if not is_flat and signs.is_image(blocks, values):
        swapped = image and signs.change([image.read(part).reshape(-1, *part.shape)[0]]) < 0.4
        advice = "Swap it with the image, which looks like labels" if swapped else "Check the names' order"
        raise InputError(
            f"{name} looks like an image, or like labels saved lossily or resized with blending: most voxels "
            f"differ a little from the next. {advice}. If every value is an object, add --trust-labels."
        )
    if is_flat and signs.blending(blocks, values) > _BLENDED:
        raise InputError(_BLENDING.format(name))


def are_per_section(name: str, blocks: signs.Blocks, values: Sequence[int]) -> bool:
    """Whether ids hold within one section only. A class map is refused, and so is blending along z."""
    if signs.change(blocks, (0,)) < 0.8 and signs.blending(blocks, values, (0,)) > _BLENDED_ALONG_Z:
        raise InputError(_BLENDING.format(name))
    restarts = signs.restarts(blocks)
    if not restarts and (objects := signs.object_classes(blocks, values)):
        raise InputError(
            f"{name} looks like a class map: its few values ({listed(values)}) each mark many separate "
            f"things. Name those whose pieces are the objects, as in --foreground {listed(objects, ',')}. "
            "If each value is one object, add --trust-labels."
        )
    return restarts


def is_inverted(name: str, blocks: signs.Blocks, value: int) -> bool:
    """Whether a mask marks the membranes between the objects. One that may mark a background is refused."""
    if not signs.encloses([block != 0 for block in blocks]):
        return False
    if np.mean([np.mean(block != 0) for block in blocks if block.any()]) > 0.5:
        raise InputError(
            f"{name} is a mask whose {value}s lie all around many islands of 0. Say which are the objects: "
            f"--foreground 0 for the islands, or --foreground {value}."
        )
    log.info("%s is a map of membranes. The objects are the pieces of 0 between them.", name)
    return True


def check_classes(name: str, values: Sequence[int], classes: Sequence[int]) -> None:
    if any(classes) and any(values) and not any(set(classes) & set(values)):
        raise InputError(
            f"{name} holds {listed(values)}, but the target's classes are {listed(classes)}. List its values "
            'under "classes:". If none of those classes occurs in it, add --trust-labels.'
        )


def listed(values: Sequence[int], between: str = ", ") -> str:
    return between.join(map(str, values[:20]))
