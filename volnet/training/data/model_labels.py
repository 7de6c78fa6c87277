"""The ids that a 2D net gave to parts of sparsely painted stacks, as a file among a model's own.

It is HDF5, with a dataset for each such stack, named by the stack's place in the spec. `start` is where it
begins in the image, in voxels.
"""

import dataclasses
import io
from collections.abc import Collection, Mapping, Sequence

import h5py
import numpy as np

from volnet.geometry import Box
from volnet.training.data.stacks import Stack
from volnet.volumes import View, VolumeInfo

MODEL_LABELS = "model_labels.h5"


def pack_labels(found: Mapping[int, tuple[Box, np.ndarray, VolumeInfo]]) -> bytes:
    """By stack: the box, its ids, and the image's description there, by which a viewer places them."""
    with h5py.File(content := io.BytesIO(), "w") as file:
        for index, (box, ids, info) in found.items():
            stored = ids.astype(np.promote_types(np.min_scalar_type(ids.max()), np.uint16))
            dataset = file.create_dataset(str(index), data=stored, compression="gzip")
            places = {"start": box.start, "voxel_size": info.voxel_size, "offset": info.offset}
            dataset.attrs.update({key: value for key, value in places.items() if value})
    return content.getvalue()


def with_model_labels(stacks: Sequence[Stack], content: bytes, outputs: Collection[str]) -> list[Stack]:
    """The stacks that have model labels shrink to those, which the `outputs` learn from."""
    with h5py.File(io.BytesIO(content), "r") as file:
        found = {int(name): (each[()], each.attrs["start"]) for name, each in file.items()}
    return [_relabelled(each, *found[at], outputs) if at in found else each for at, each in enumerate(stacks)]


def _relabelled(stack: Stack, ids: np.ndarray, start: np.ndarray, outputs: Collection[str]) -> Stack:
    box, painted = Box.of(ids.shape, start), next(iter(stack.codes.values()))
    view = View(painted, painted.info, lambda part: ids[part.relative_to(box).slices].astype(np.int32))
    codes = {node: view if node in outputs else own for node, own in stack.codes.items()}
    source = stack.source.model_copy(update={"zero": "background", "trust_labels": True})
    return dataclasses.replace(stack, source=source, codes=codes, box=box)
