"""The weights, biases and momenta in a ZNN checkpoint, in PyTorch's layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np

from volnet.errors import InputError
from volnet.geometry import format_shape
from volnet.spec.edges import Conv
from volnet.spec.graph import Graph
from volnet.spec.znn.net import ZnnNet

STDIO_GROUP = "processing/znn/train/network"
# A checkpoint repeats each group's options. These change what the same weights compute.
_STRUCTURE = ("type", "input", "output", "function", "function_args", "size", "stride", "offset", "dense")

Arrays = dict[tuple[str, str], np.ndarray]
"""By layer, and `weight` or `bias`."""


@dataclass
class Checkpoint:
    parameters: Arrays = field(default_factory=dict)
    momenta: Arrays = field(default_factory=dict)
    declined: list[str] = field(default_factory=list)
    """Layers that take nothing from it because the net's file says so."""
    mismatches: list[str] = field(default_factory=list)
    """How else it differs from the net."""


def decode_filters(filters: np.ndarray) -> np.ndarray:
    """From ZNN's `(in, out, z, y, x)` to a correlation's `(out, in, z, y, x)`.

    Whatever the shape says, the values within one of ZNN's kernels run with z fastest. And ZNN convolves,
    so each axis is reversed.
    """
    n_in, n_out, kz, ky, kx = filters.shape
    return filters.reshape(n_in, n_out, kx, ky, kz).transpose(1, 0, 4, 3, 2)[:, :, ::-1, ::-1, ::-1]


def read_checkpoint(path: Path, graph: Graph, net: ZnnNet) -> Checkpoint:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a ZNN checkpoint, such as net_current.h5.")
    try:
        with h5py.File(path, "r") as file:
            groups = file.get(STDIO_GROUP)
            return _read(groups if isinstance(groups, h5py.Group) else file, graph, net, path)
    except (OSError, KeyError, RuntimeError, UnicodeError) as error:
        if isinstance(error, PermissionError | BlockingIOError):
            raise InputError(f"{path} is locked or not readable. Import a copy of it.") from None
        problem = "is cut short or damaged" if h5py.is_hdf5(path) else "is not an HDF5 file"
        raise InputError(f"{path} {problem}. Copy it again, or use an earlier checkpoint.") from None


def _read(groups: h5py.Group, graph: Graph, net: ZnnNet, path: Path) -> Checkpoint:
    shapes: dict[tuple[str, str], tuple[int, ...]] = {}
    for name, edge in graph.edges.items():
        if isinstance(edge, Conv):
            n_out, n_in, *size = graph.weight_shape(name)
            shapes[name, "weight"] = (n_in, n_out, *size)
    shapes |= {(name, "bias"): (node.channels,) for name, node in graph.nodes.items() if node.bias}
    checkpoint, missing = Checkpoint(), []
    for (name, part), shape in shapes.items():
        stored = groups.get(f"{name}/{'filters' if part == 'weight' else 'biases'}")
        if name in net.unseeded or (name in net.optional and not _fits(stored, shape)):
            checkpoint.declined.append(name)
            continue
        if stored is None:
            missing.append(name)
            continue
        if not _fits(stored, shape):
            found = format_shape(getattr(stored, "shape", None) or ()) or "no"
            raise InputError(
                f'{path} has {found} values for "{name}", where the net needs {format_shape(shape)} numbers. '
                f'Name the checkpoint of this net, or give that group "seeding 0".'
            )
        checkpoint.parameters[name, part] = _decode(stored, shape)
        if _fits(momentum := groups.get(f"{name}/momentum_vol"), shape):
            checkpoint.momenta[name, part] = _decode(momentum, shape)
    layers = [name for name in groups if any(f"{name}/{key}" in groups for key in ("filters", "biases"))]
    surplus = ", ".join(name for name in layers if name not in graph.nodes and name not in graph.edges)
    if not checkpoint.parameters:
        raise InputError(
            f"{path} has none of the net's layers. It holds {surplus or 'no other ZNN layers'}. "
            "Name the checkpoint of this net."
        )
    if missing:
        checkpoint.mismatches.append(f"it lacks {', '.join(missing)}, which would be untrained")
    if surplus:
        checkpoint.mismatches.append(f"it has {surplus}, which the net lacks")
    checkpoint.mismatches += _other_options(groups, net, checkpoint.declined)
    return checkpoint


def _other_options(groups: h5py.Group, net: ZnnNet, declined: list[str]) -> Iterator[str]:
    for group in (each for each in net.groups if each.name not in declined):
        for key in _STRUCTURE:
            stored = groups.get(f"{group.name}/{key}")
            ours = group.values.get(key)
            if key == "stride" and group.values["type"].lower() != "max_pool":
                ours = ours or "1"
            if ours and isinstance(stored, h5py.Dataset) and 0 < (stored.size or 0) <= 3:
                theirs = ",".join(np.ravel(stored[()]).astype("S").astype(str))
                if _meaning(ours) != _meaning(theirs):
                    yield f'"{key}" of {group} was {theirs[:60]} in training, and is {ours} in the net'


def _meaning(value: str) -> object:
    """The same for all spellings of a value that predict alike."""
    words = value.lower().replace("forward_logistics", "logistics").replace(",", " ").split()
    try:
        numbers = [f"{float(word):.5g}" for word in words]
    except ValueError:
        return words
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _fits(stored: object, shape: tuple[int, ...]) -> bool:
    if not isinstance(stored, h5py.Dataset) or stored.dtype.kind not in "fiu":
        return False
    return stored.shape == shape or (len(shape) == 1 and stored.size == math.prod(shape))


def _decode(stored: h5py.Dataset, shape: tuple[int, ...]) -> np.ndarray:
    with np.errstate(over="ignore"):  # a float64 beyond float32 becomes infinite, which is refused later
        values = np.asarray(stored[()]).astype(np.float32).reshape(shape)
    return (decode_filters(values) if values.ndim == 5 else values).copy()
