"""Traced skeletons as one graph on a prediction's voxels."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.metrics.options import SkeletonOptions
from volnet.metrics.truth import Reader
from volnet.objects.skeletons import nml
from volnet.objects.skeletons.files import read_skeletons, swc_files
from volnet.objects.skeletons.skeleton import Skeleton
from volnet.progress import Progress, Update, silent
from volnet.volumes import Volume
from volnet.volumes.cutting import piece_shape

_NANOMETRES = {"nm": 1, "um": 1000}
_ROUNDING = 1e-3  # of a voxel: a node that was put on a voxel's corner belongs to that voxel
_LOOKED_UP_VOXELS = 1 << 21

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tracings:
    """The nodes that lie in `box` of the prediction, and the edges between them.

    Node `i` is of the skeleton `names[owners[i]]`, and lies in `voxels[i]`. The `graph` is in `unit`, which
    is nm unless no voxel size is known. `outside` counts the nodes that were left out.
    """

    names: list[str]
    owners: np.ndarray
    graph: Skeleton
    voxels: np.ndarray
    voxel_size: Spacing | None
    box: Box
    block: Triple
    outside: int
    stray_nodes: int

    @property
    def unit(self) -> str:
        return "nm" if self.voxel_size else "voxels"

    def look_up(self, read: Reader, progress: Progress = silent) -> np.ndarray:
        """The value at each node, from a reader of the box."""
        return _values_at(self.voxels - self.box.start, read, self.block, progress)


def _values_at(voxels: np.ndarray, read: Reader, block: Triple, progress: Progress) -> np.ndarray:
    """Only blocks that hold any of the voxels are read, and of those only the part around them."""
    cells = voxels // block
    order = np.lexsort(cells.T[::-1])
    groups = np.split(order, np.flatnonzero(np.diff(cells[order], axis=0).any(axis=1)) + 1)

    def look(part: range) -> Arrays:
        found = []
        for index in part:
            own = voxels[groups[index]]
            box = Box(triple(own.min(axis=0)), triple(own.max(axis=0) + 1))
            found.append(read(box)[*(own - box.start).T])
            progress(Update("Following skeletons", index + 1, len(groups), "blocks"))
        return {"values": np.concatenate(found)}

    return np.concatenate([found["values"] for found in shared(parts_of(len(groups)), look)])[order.argsort()]


def read_tracings(
    options: SkeletonOptions,
    prediction: Volume,
    voxel_size: Spacing | None,
    box: Box,
    mask: Volume | None,
    *,
    is_part: bool,
) -> Tracings:
    """`mask` is on the prediction's voxels. Unless a part was asked for, most nodes must lie in `box`."""
    path, info = Path(str(options.skeletons)), prediction.info
    trees, others = _read(path)
    voxel_size = voxel_size or next((scale for _, _, scale in trees if scale), None)
    size = np.array(voxel_size or (1, 1, 1))
    origin = np.multiply(info.offset or (0, 0, 0), 1 if info.voxel_size else size)
    if options.skeleton_unit in _NANOMETRES and not voxel_size:
        raise InputError(
            f"{prediction.name} states no voxel size to place the skeletons by. Give --voxel-size."
        )

    def voxels_of(positions: np.ndarray) -> np.ndarray:
        return np.floor((positions - origin) / size + _ROUNDING).clip(-1, 2**62).astype(np.int64)

    def placed(stored: np.ndarray, unit: str) -> np.ndarray:
        return _centred(stored) * size if unit == "voxels" else stored * _NANOMETRES[unit]

    positions = [_centred(tree.vertices) * (scale or size) for _, tree, scale in trees]
    if others:
        stored = np.concatenate([skeleton.vertices for _, skeleton in others])
        if voxel_size and not options.skeleton_unit:
            readings = {unit: voxels_of(placed(stored, unit)) for unit in ("nm", "um", "voxels")}
            _require_nanometres(path, readings, info.box)
        positions.append(placed(stored, options.skeleton_unit or ("nm" if voxel_size else "voxels")))

    names, skeletons = zip(*(each[:2] for each in (*trees, *others)), strict=True)
    counts = [len(each.vertices) for each in skeletons]
    firsts = np.cumsum([0, *counts[:-1]])
    edges = np.concatenate([each.edges + first for each, first in zip(skeletons, firsts, strict=True)])
    vertices = np.concatenate(positions)
    voxels = voxels_of(vertices)
    block = _block_of(prediction)
    kept = _within(voxels, box)
    _require_inside(path, prediction, kept, box, is_part or bool(mask))
    if mask:
        kept[kept] = _values_at(voxels[kept], mask.read, block, silent)
    edges = (np.cumsum(kept) - 1)[edges[kept[edges].all(axis=1)]]
    graph = Skeleton(vertices[kept], edges, np.zeros(kept.sum()))
    if not graph.cable_length:
        raise InputError(f"The skeletons in {path} have no edge among the scored voxels, and so no length.")
    owners = np.repeat(np.arange(len(names)), counts)[kept]
    return Tracings(
        list(names),
        owners,
        graph,
        voxels[kept],
        voxel_size,
        box,
        block,
        int((~kept).sum()),
        options.stray_nodes,
    )


def _read(path: Path) -> tuple[list[nml.Tree], list[tuple[str, Skeleton]]]:
    """The trees of NML, and the skeletons of the other formats, which state no unit."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a folder of skeletons, or one file.")
    files = sorted(each for each in path.iterdir() if each.name[0] != ".") if path.is_dir() else [path]
    traced = [each for each in files if each.suffix.lower() in nml.SUFFIXES]
    trees = [
        (f"{file.stem}: {name}" if len(traced) > 1 else name, tree, scale)
        for file in traced
        for name, tree, scale in nml.read_nml(file)
    ]
    has_others = swc_files(path) or (path / "info").is_file() if path.is_dir() else not traced
    others = list(read_skeletons(path)) if has_others else []
    if len(others) == 1 and not trees and not others[0][0].isdecimal():
        others = list(_separated(*others[0]))
    if not (trees or any(len(skeleton.vertices) for _, skeleton in others)):
        raise InputError(f"{path} holds no skeletons. Name SWC, NML or precomputed ones, or their folder.")
    return trees, others


def _separated(name: str, whole: Skeleton) -> Iterator[tuple[str, Skeleton]]:
    """A lone file that is not named after an object has a tree for each neuron."""
    pieces = whole.pieces
    for piece in range(count := pieces.max() + 1):
        own = pieces == piece
        edges = (np.cumsum(own) - 1)[whole.edges[own[whole.edges[:, 0]]]]
        yield (
            f"{name}: tree {piece + 1}" if count > 1 else name,
            Skeleton(whole.vertices[own], edges, whole.radii[own]),
        )


def _centred(voxels: np.ndarray) -> np.ndarray:
    """Whole numbers name voxels, and stand for their centres. Others are places already."""
    return voxels if (voxels % 1).any() else voxels + 0.5


def _within(voxels: np.ndarray, box: Box) -> np.ndarray:
    return np.all((voxels >= box.start) & (voxels < box.stop), axis=1)


def _block_of(volume: Volume) -> Triple:
    """Whole chunks, and not many, since tracings are sparse."""
    info = volume.info
    return piece_shape(info.shape, 1, info.chunks or (16, 128, 128), _LOOKED_UP_VOXELS)


def _require_nanometres(path: Path, readings: dict[str, np.ndarray], whole: Box) -> None:
    """Refuse nodes that fit the volume in another unit, and as nm miss it or crowd into a corner."""
    as_nm = readings.pop("nm")
    is_odd = _within(as_nm, whole).mean() < 0.5 or (as_nm.max(axis=0) < np.divide(whole.shape, 4) + 1).all()
    for unit, voxels in readings.items():
        if (
            is_odd
            and _within(voxels, whole).mean() > 0.9
            and np.ptp(voxels, axis=0).max() > 2 * np.ptp(as_nm, axis=0).max()
        ):
            raise InputError(
                f"The skeletons in {path} fit the volume far better in {unit} than in nm. Say which they are "
                f"in: --skeleton-unit {unit}, or --skeleton-unit nm."
            )


def _require_inside(path: Path, prediction: Volume, kept: np.ndarray, box: Box, is_part: bool) -> None:
    if not kept.any() or (kept.mean() < 0.5 and not is_part):
        raise InputError(
            f"{(~kept).sum()} of the {len(kept)} nodes in {path} lie outside the voxels {box} of "
            f"{prediction.name}. Check its voxel size and offset, and --skeleton-unit."
            + f" To score what is inside, give --region {box}"
            * bool(kept.any())
        )
    if not kept.all():
        log.info(
            "%d of the %d nodes lie outside the voxels %s, and are left out.", (~kept).sum(), len(kept), box
        )
