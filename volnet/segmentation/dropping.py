"""Drop whole objects: by size, for touching the edge, or for not being listed. The others keep their ids.

A first pass over the labels decides on each object, and a second gives 0 to those that go.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, Triple
from volnet.jobs.sharing import parts_of, shared
from volnet.jobs.tiling import Tiling
from volnet.options import Options, number, option
from volnet.progress import Progress, Update, silent
from volnet.segmentation.id_lists import parse_id_list
from volnet.volumes import Volume
from volnet.volumes.cutting import piece_shape

_PIECE_VOXELS = 1 << 22


def edge_axes(shape: Triple) -> list[int]:
    """Those whose faces are the volume's edge. In a single section, every object would touch the others."""
    return [axis for axis, size in enumerate(shape) if size > 1]


@dataclass(frozen=True)
class DropOptions(Options):
    drop_smaller: int | None = option(
        None, "Give label 0 to objects of fewer voxels.", number(int), "VOXELS", shapes=True
    )
    drop_larger: int | None = option(
        None, "Give label 0 to objects of more voxels.", number(int, 1), "VOXELS", shapes=True
    )
    drop_edge: bool = option(False, "Give label 0 to objects that touch any face of the output.", shapes=True)
    drop_side: bool = option(
        False, "As --drop-edge, but the first and last sections do not count.", shapes=True
    )
    ids: tuple[int, ...] | None = option(
        None,
        'Keep only these objects: a list, or a file of one, or a table with a column "id".',
        parse_id_list,
        "a,b,...|FILE",
        shapes=True,
    )

    def __bool__(self) -> bool:
        return bool(self.given())

    def check(self) -> None:
        if self.drop_larger is not None and (self.drop_smaller or 0) > self.drop_larger:
            raise InputError(
                "--drop-smaller is above --drop-larger, which would drop every object. Swap them."
            )

    def recipe(self, labels: Recipe) -> Recipe:
        """That of the labels once objects are dropped."""
        return replace(labels, values={**labels.values, **self.shaping()}, version_1=None) if self else labels

    def kept(self, labels: Volume, block: Triple | None = None, progress: Progress = silent) -> np.ndarray:
        """The ids that stay, in rising order. The labels are read in blocks, which change nothing."""
        info = labels.info
        if self.given().keys() == {"ids"}:
            return self._listed(info.dtype)
        tiling = Tiling(
            info.box, block or piece_shape(info.shape, 1, info.chunks or (1, 1, 1), _PIECE_VOXELS)
        )
        counted, touching = list[tuple[np.ndarray, np.ndarray]](), []
        tally = functools.partial(self.tally, labels, tiling, progress=progress)
        for found in shared(parts_of(len(tiling), info.box.size), tally):
            counted = _with(counted, (found["ids"], found["sizes"]))
            touching.append(found["touching"])
        ids, sizes = _summed(counted)
        return ids[self.stays(ids, sizes, np.isin(ids, np.concatenate(touching)))]

    def tally(
        self, labels: Volume, tiling: Tiling, blocks: range, progress: Progress = silent
    ) -> dict[str, np.ndarray]:
        """The "ids" in these blocks, their "sizes" there, and those "touching" the faces that count."""
        info, none = labels.info, np.zeros(0, labels.info.dtype)
        axes = [axis for axis in edge_axes(info.shape) if self.drop_edge or (self.drop_side and axis)]
        counted, touching = [(none, np.zeros(0, np.int64))], [none]
        for index in blocks:
            values = labels.read(box := tiling[index])
            counted = _with(counted, _summed([_runs(values)]))
            touching += (np.unique(_runs(face)[0]) for face in _faces(values, box, info.box, axes))
            progress(Update("Counting objects", index + 1, len(tiling), "blocks"))
        ids, sizes = _summed(counted)
        return {"ids": ids, "sizes": sizes, "touching": np.unique(np.concatenate(touching))}

    def stays(self, ids: np.ndarray, sizes: np.ndarray, touches: np.ndarray) -> np.ndarray:
        """Whether each of these whole objects does."""
        stays = (ids != 0) & (sizes >= (self.drop_smaller or 0)) & (sizes <= (self.drop_larger or np.inf))
        return stays & ~touches & (np.isin(ids, self._listed(ids.dtype)) if self.ids else True)

    def _listed(self, dtype: np.dtype) -> np.ndarray:
        limits = np.iinfo(dtype) if dtype.kind != "f" else None
        return np.array([id for id in self.ids or () if not limits or limits.min <= id <= limits.max], dtype)


KEEP_ALL = DropOptions()


def only(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The labels with 0 for all but the `kept` ids, which are sorted and of the same type."""
    ids, lengths = _runs(labels)
    stays = np.searchsorted(kept, ids, "right") > np.searchsorted(kept, ids)
    return np.repeat(ids * stays, lengths).reshape(labels.shape)


def _runs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The id and the length of each run of equal voxels. They are far fewer than the voxels."""
    flat = labels.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    return flat[starts], np.diff(starts, append=len(flat))


def _summed(counted: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    ids, sizes = map(np.concatenate, zip(*counted, strict=True))
    ids, places = np.unique(ids, return_inverse=True)
    return ids, np.bincount(places, sizes).astype(np.int64)


def _with(
    counted: list[tuple[np.ndarray, np.ndarray]], more: tuple[np.ndarray, np.ndarray]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """They are summed whenever they have doubled."""
    counted.append(more)
    return [_summed(counted)] if sum(len(ids) for ids, _ in counted) > 2 * len(counted[0][0]) else counted


def _faces(values: np.ndarray, box: Box, whole: Box, axes: Sequence[int]) -> Iterable[np.ndarray]:
    """The parts of a block's faces that lie on those of the whole."""
    for axis in axes:
        if box.start[axis] == whole.start[axis]:
            yield values.take(0, axis)
        if box.stop[axis] == whole.stop[axis]:
            yield values.take(-1, axis)
