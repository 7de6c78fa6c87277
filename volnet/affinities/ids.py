"""Labels and masks that callers pass beside affinities."""

from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import format_shape
from volnet.kernels import graph as kernels
from volnet.volumes import ArrayVolume, as_mask


def check_shape(array: np.ndarray, shape: tuple[int, ...] | None, name: str) -> np.ndarray:
    if array.ndim > 3 and set(array.shape[:-3]) == {1}:
        array = array.reshape(array.shape[-3:])
    if not 1 <= array.ndim <= 3 or array.size == 0:
        raise InputError(f"The shape of {name} is {array.shape}. Give a (z, y, x) array that is not empty.")
    array = array.reshape((1,) * (3 - array.ndim) + array.shape)
    if shape is not None and array.shape != shape:
        hint = "It looks transposed." if sorted(array.shape) == sorted(shape) else "Crop them alike."
        raise InputError(
            f"The shape of {name} is {format_shape(array.shape)}, and has to be {format_shape(shape)}. {hint}"
        )
    return array


def check_labels(labels: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Labels as a C-ordered `(z, y, x)` array of native integers."""
    labels = check_shape(np.asarray(labels), shape, name)
    if labels.dtype.kind in "iu":
        return np.ascontiguousarray(labels, labels.dtype.newbyteorder("="))
    if labels.dtype.kind == "b":
        return labels.astype(np.uint8, order="C")
    if (
        labels.dtype.kind != "f"
        or not ((abs(labels) < np.float64(2**63)) & (labels == np.rint(labels))).all()
    ):
        raise InputError(
            f"The values of {name} are not all whole numbers. Labels have one id for each voxel."
        )
    return labels.astype(np.int64, order="C")


def check_mask(mask: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Where a mask is not 0, or None for no mask."""
    if mask is None:
        return None
    return as_mask(ArrayVolume(check_shape(np.asarray(mask), shape, "the mask"), name="the mask")).read()


def renumber(labels: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Labels numbered from 1 in scan order, with 0 kept and outside the mask, and each one's old id."""
    flat = (labels if mask is None else labels * mask).reshape(-1)
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))  # runs are few, and voxels many
    ids, first, which = np.unique(
        np.concatenate([np.zeros(1, flat.dtype), flat[starts]]), return_index=True, return_inverse=True
    )
    order = np.argsort(first)
    numbers = np.argsort(order).astype(kernels.running.index_type(flat.size))
    return np.repeat(numbers[which[1:]], np.diff(starts, append=flat.size)).reshape(labels.shape), ids[order]
