"""Labels and masks that callers pass beside affinities."""

from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Triple, format_shape
from volnet.kernels import graph as kernels
from volnet.volumes import ArrayVolume, Volume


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


def as_volume(array: Any, shape: Triple, name: str) -> Volume:
    """An array beside affinities of this shape, for the gates `as_labels` and `as_mask`."""
    return ArrayVolume(check_shape(np.asarray(array), shape, name), name=name)


def renumber(labels: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Labels numbered from 1 in scan order, with 0 kept and outside the mask, and each one's old id."""
    flat = (labels if mask is None else labels * mask).reshape(-1)
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))  # runs are few, and voxels many
    ids, first, which = np.unique(
        np.concatenate([np.zeros(1, flat.dtype), flat[starts]]), return_index=True, return_inverse=True
    )
    order = np.argsort(first)
    numbers = np.argsort(order).astype(kernels.indices.index_type(flat.size))
    return np.repeat(numbers[which[1:]], np.diff(starts, append=flat.size)).reshape(labels.shape), ids[order]
