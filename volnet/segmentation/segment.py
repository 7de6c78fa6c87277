"""The public function for segmentation."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import from_array
from volnet.affinities.ids import check_labels, check_mask, renumber
from volnet.errors import InputError
from volnet.geometry import checked_size, triple
from volnet.jobs.cluster import ALONE, Cluster
from volnet.kernels.graph.running import using_threads
from volnet.machine import parse_bytes
from volnet.progress import Progress, silent
from volnet.segmentation.cuts import Fragments, cuts
from volnet.segmentation.job import segment_files
from volnet.segmentation.settings import DEFAULT_THRESHOLDS, Settings, check_thresholds, check_voxel_size
from volnet.volumes import AS_USUAL, Name, ReadOptions, WriteOptions
from volnet.volumes.options import parse_dtype


def _segment_array(
    affinities: Any,
    threshold: float | None,
    settings: Settings,
    layout: Any,
    offsets: Any,
    mask: Any,
    fragments: Any,
) -> np.ndarray:
    thresholds = check_thresholds([DEFAULT_THRESHOLDS[settings.method] if threshold is None else threshold])
    edges = from_array(affinities, layout, offsets)
    inside, given = check_mask(mask, edges.shape), None
    if fragments is not None:
        if settings.method != "agglomerate":
            raise InputError(f'Only "agglomerate" takes fragments, and the method is "{settings.method}".')
        given = Fragments(renumber(check_labels(fragments, "the fragments", edges.shape), inside)[0])
    return next(cuts(edges, thresholds, settings, inside, given)).labels()


def segment(
    affinities: np.ndarray | Name,
    output: Name | None = None,
    *,
    method: str | None = None,
    threshold: float | None = None,
    offsets: Any = None,
    voxel_size: Any = None,
    layout: str | None = None,
    mask: np.ndarray | Name | None = None,
    fragments: np.ndarray | Name | None = None,
    fragments_per_section: bool | None = None,
    quantile: float | None = None,
    favour_small: int | None = None,
    long_range: bool | None = None,
    bias: float | Sequence[float] | None = None,
    strides: int | Sequence[int] | None = None,
    min_size: int = 0,
    singletons: str = "keep",
    background: float | None = None,
    threads: int | None = None,
    block: int | Iterable[int] | None = None,
    memory: int | str | None = None,
    region: str | None = None,
    region_of: Name | None = None,
    dtype: Any = None,
    axes: str | None = None,
    input_dtype: Any = None,
    overwrite: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    chunks: int | Iterable[int] | None = None,
    zarr_shards: int | Iterable[int] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    shard: str | tuple[int, int] | None = None,
    stage: str | None = None,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Any:
    """Segment `(channel, z, y, x)` affinities, which are floats from 0 to 1, `uint8` or `uint16`.

    For an array, returns `(z, y, x)` labels, numbered from 1 in scan order, as `uint32`, or as `uint64` from
    2**31 voxels on. Label 0 is no object: outside `mask`, and where no edge is above `background`. The labels
    do not depend on `threads`. A higher `threshold` merges less.

    `method` is "agglomerate" (the default: watershed fragments, or the given `fragments`, merged by the mean
    or a `quantile` of the affinities between them), "components", "watershed" or "mutex". `offsets` has a
    z, y, x row for each channel. `layout` names another tool's order of channels, or says that the array
    is a "boundary" or "interior" map. The other options are those of `volnet segment`.

    With an `output`, every volume is a name and may be of any size, and the options from `block` on apply as
    in `infer`. The same labels are written, and what comes back is the object that `--json` prints.
    """
    choices: dict[str, Any] = {
        "fragments_per_section": fragments_per_section,
        "quantile": quantile,
        "favour_small": favour_small,
        "long_range": long_range,
        "bias": None if bias is None else tuple(np.ravel(bias).tolist()),
        "strides": None if strides is None else triple(strides),
        "min_size": min_size,
        "singletons": singletons,
        "background": background,
    }
    cluster = Cluster(workers, scheduler, shard, stage, dry_run)
    writing = WriteOptions(
        overwrite=overwrite,
        scratch=None if scratch is None else os.fspath(scratch),
        chunks=checked_size(chunks),
        zarr_shards=checked_size(zarr_shards),
    )
    named = {
        isinstance(each, str | os.PathLike) for each in (affinities, mask, fragments) if each is not None
    }
    if named != {output is not None}:
        raise InputError(
            "Give either arrays, to get the labels back, or the names of volumes and of an output."
        )
    if isinstance(affinities, str | os.PathLike) and output is not None:
        return segment_files(
            affinities,
            output,
            method=method,
            thresholds=() if threshold is None else [threshold],
            layout=layout,
            offsets=offsets,
            mask=mask,
            fragments=fragments,
            region=region,
            region_of=region_of,
            dtype=None
            if dtype is None
            else parse_dtype(dtype if isinstance(dtype, str) else np.dtype(dtype).name),
            block=checked_size(block),
            memory=parse_bytes(memory) if isinstance(memory, str) else memory,
            threads=threads,
            read_options=ReadOptions(axes, voxel_size, input_dtype),
            write_options=writing,
            cluster=cluster,
            progress=progress,
            **choices,
        )
    for_files = block, memory, region, region_of, dtype, axes, input_dtype
    if any(option is not None for option in for_files) or (cluster, writing) != (ALONE, AS_USUAL):
        raise InputError(
            "The options from block on are for volumes in files. Give their names and an output."
        )
    settings = Settings("agglomerate" if method is None else method, check_voxel_size(voxel_size), **choices)
    with using_threads(threads):
        return _segment_array(affinities, threshold, settings, layout, offsets, mask, fragments)
