"""The columns that skeletons add to a table."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.objects.tables.columns import Columns, Grid
from volnet.objects.tables.stacks import Stack

_CHECKED = 16  # skeletons


@dataclass(frozen=True)
class Cables:
    """The cable length and the branch points of each id's skeleton."""

    by_id: dict[int, tuple[float, int]]

    def columns(self, ids: np.ndarray, grid: Grid) -> Columns:
        """NaN stands where an object has no skeleton."""
        found = np.array([self.by_id.get(id, (np.nan, np.nan)) for id in ids.tolist()]).reshape(-1, 2)
        unit, scale = grid.unit
        return {f"cable_length_{unit}": found[:, 0] / scale, "branch_points": found[:, 1]}


def read_cables(folder: str, stack: Stack) -> Cables:
    """Skeletons of other labels, or in another unit, are refused: a sample must lie in its objects."""
    from volnet.objects.skeletons.files import read_skeletons  # and with it much of SciPy

    by_id: dict[int, tuple[float, int]] = {}
    inside: list[bool] = []
    for name, skeleton in read_skeletons(Path(folder)):
        if not name.removeprefix("-").isdecimal():
            raise InputError(
                f'{folder} has a skeleton "{name}". Name each after its object\'s id, as 12.swc.'
            )
        by_id[int(name)] = skeleton.cable_length, skeleton.branch_points
        if len(inside) < _CHECKED and len(skeleton.vertices) and not stack.options.labels.trust_labels:
            inside.append(_id_at(skeleton.vertices[skeleton.radii.argmax()], stack) == int(name))
    if 2 * sum(inside) < len(inside):
        raise InputError(
            f"The skeletons in {folder} do not lie in the objects of {stack.stored.name} that they are named "
            "after. Make them with volnet skeletonize from these labels, with the same --voxel-size. To join "
            "them as they are, add --trust-labels."
        )
    return Cables(by_id)


def _id_at(position: np.ndarray, stack: Stack) -> int:
    voxel = np.floor((position - stack.grid.offset) / (stack.grid.voxel_size or 1))
    if ((voxel < 0) | (voxel >= stack.stored.info.shape)).any():
        return 0
    return stack.objects.read(Box.of((1, 1, 1), triple(voxel.astype(int)))).item()
