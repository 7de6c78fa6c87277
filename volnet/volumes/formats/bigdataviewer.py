"""The XML file beside BigDataViewer's HDF5 file or N5 store, which alone states the voxel size's unit."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from volnet.volumes.metadata import lengths


def voxel_size(container: Path, setup: int, factors: Any) -> list[float | None] | None:
    """In nm and z first, for the level of a view setup that is coarser by `factors`, x first."""
    if not factors or not (path := container.with_suffix(".xml")).is_file():
        return None
    for view in ElementTree.parse(path).iter("ViewSetup"):
        if view.findtext("id", "").strip() == str(setup) and (size := view.findtext("voxelSize/size")):
            sizes = np.array(size.split(), float) * factors
            return lengths(sizes[::-1].tolist(), view.findtext("voxelSize/unit") or "pixel")
    return None
