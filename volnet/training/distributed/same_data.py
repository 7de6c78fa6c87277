"""Refuse workers whose volumes differ under the same names."""

import hashlib
import os
from collections.abc import Sequence

from volnet.errors import InputError
from volnet.jobs.tiling import Tiling
from volnet.training.distributed.group import ProcessGroup
from volnet.volumes import Volume

_DIGESTED_BLOCK = (64, 512, 512)


def check_same_data(group: ProcessGroup, volumes: Sequence[Volume]) -> None:
    """All workers call this. Copies of a large file have other identities, so then the voxels decide."""
    if group.size == 1 or any(group.all_gather(os.environ.get("VOLNET_DIFFERENT_DATA") == "1")):
        return
    if len(set(group.all_gather("".join(each.identity() for each in volumes)))) == 1:
        return
    for volume in volumes:
        for rank, digest in enumerate(group.gather(own := _digest(volume)), 1):
            if digest != own:
                raise InputError(
                    f"{volume.name} is not the same for {group.channel.name(rank)} as for the first worker. "
                    "Copy it again, or set VOLNET_DIFFERENT_DATA=1 if each is meant to have data of its own."
                )


def _digest(volume: Volume) -> bytes:
    digest = hashlib.sha256(repr((volume.info.shape, volume.info.voxel_size)).encode())
    for box in Tiling(volume.info.box, _DIGESTED_BLOCK):
        digest.update(volume.read(box).tobytes())
    return digest.digest()
