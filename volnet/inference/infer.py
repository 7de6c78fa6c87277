"""The public function for inference."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from volnet.geometry import checked_size
from volnet.inference.job import Names, infer_files
from volnet.inference.settings import Settings
from volnet.jobs.cluster import Cluster
from volnet.machine import parse_bytes
from volnet.network.runtime import Runtime
from volnet.progress import Progress, silent
from volnet.volumes import Name, ReadOptions, WriteOptions


def infer(
    model: str | os.PathLike[str],
    input: Names,
    output: Names,
    *,
    block: int | Iterable[int] | None = None,
    memory: int | str | None = None,
    edge: str | None = None,
    normalize: str = "model",
    defects: str = "auto",
    contrast: str = "auto",
    region: str | None = None,
    region_of: Name | None = None,
    mask: Name | None = None,
    tta: bool = False,
    tta_as_images: bool = False,
    dtype: Any = "float32",
    voxel_size: Any = None,
    ignore_voxel_size: bool = False,
    axes: str | None = None,
    input_dtype: Any = None,
    engine: str = "auto",
    device: str = "auto",
    precision: str = "float32",
    threads: int | None = None,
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
) -> dict[str, Any]:
    """Run the model in the folder `model` over the volume named `input`, and write the volume `output`.

    Where a net has several inputs or outputs, give dicts of names by node. The options are those of
    `volnet infer`; `memory` is in bytes, or text such as "4G", and `threads` defaults to PyTorch's present
    setting. The result is the same for any `block`, to rounding. A repeated call finishes an unfinished
    output, and returns at once for a finished one. What comes back is the object that `--json` prints.

    `workers` are spawned, so a script that asks for them must do so under `if __name__ == "__main__":`.
    """
    settings = Settings(
        block=checked_size(block),
        memory=parse_bytes(memory) if isinstance(memory, str) else memory,
        edge=edge,
        normalize=normalize,
        region=region,
        region_of=region_of,
        mask=mask,
        tta=tta,
        tta_as_images=tta_as_images,
        defects=defects,
        contrast=contrast,
        dtype=dtype if isinstance(dtype, str) else np.dtype(dtype).name,
        ignore_voxel_size=ignore_voxel_size,
    )
    cluster = Cluster(workers, scheduler, shard, stage, dry_run)
    callers_threads = torch.get_num_threads()
    if threads is None and not cluster.on_dask:
        threads = callers_threads
    runtime = Runtime(engine, str(device), precision, threads)
    reading = ReadOptions(axes, voxel_size, input_dtype)
    writing = WriteOptions(
        overwrite=overwrite,
        scratch=None if scratch is None else os.fspath(scratch),
        chunks=checked_size(chunks),
        zarr_shards=checked_size(zarr_shards),
    )
    try:
        return infer_files(model, input, output, settings, runtime, reading, writing, progress, cluster)
    finally:
        torch.set_num_threads(callers_threads)  # or all that follows would run on one worker's share
