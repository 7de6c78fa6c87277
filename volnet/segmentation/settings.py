"""Old names, until their importers have switched."""

from volnet.segmentation.methods import METHODS
from volnet.segmentation.methods.agglomerate import favoured_size  # noqa: F401


def Settings(name, voxel_size, **stamp):
    return METHODS[name](voxel_size, **stamp)
