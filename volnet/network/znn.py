"""A model from ZNN's files: its checkpoint's weights, and the record by which a repeated import knows it."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import h5py
import numpy as np
import torch

from volnet.errors import InputError
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import format_shape
from volnet.network.model import Model, check_finite, pack_tensors
from volnet.network.module import Network, block_means, state_key
from volnet.network.output import MOMENTA, write_import
from volnet.spec.dump import dump_spec
from volnet.spec.znn.options import Options
from volnet.spec.znn.translate import Translation
from volnet.volumes import Name

STDIO_GROUP = "processing/znn/train/network"
# A checkpoint repeats each group's options. These change what the same weights compute.
_STRUCTURE = ("type", "input", "output", "function", "function_args", "size", "stride", "offset", "dense")


class Import:
    """A translated net, whose weights are untrained until it is given a checkpoint."""

    def __init__(self, translation: Translation) -> None:
        self.translation, self.graph = translation, translation.spec.graph
        self.left_out = translation.net.left_out
        self.weights = Network(self.graph).state_dict()
        self.momenta: dict[str, torch.Tensor] = {}

    def load(self, path: Path) -> list[str]:
        """Take what fits from a checkpoint, and say how it differs from the net."""
        if not path.is_file():
            raise InputError(f"{path} is not a file. Name a ZNN checkpoint, such as net_current.h5.")
        try:
            with h5py.File(path, "r") as file:
                groups = file.get(STDIO_GROUP)
                return self._read(groups if isinstance(groups, h5py.Group) else file, path)
        except (PermissionError, BlockingIOError):
            raise InputError(f"{path} is locked or not readable. Import a copy of it.") from None
        except (OSError, KeyError, RuntimeError, UnicodeError):
            problem = "is cut short or damaged" if h5py.is_hdf5(path) else "is not an HDF5 file"
            raise InputError(f"{path} {problem}. Copy it again, or use an earlier checkpoint.") from None

    def _read(self, groups: h5py.Group, path: Path) -> list[str]:
        graph, net, loaded, declined, missing = self.graph, self.translation.net, {}, [], []
        parts = [(name, "weight", "filters") for name in graph.edges]
        for name, part, dataset in parts + [(name, "bias", "biases") for name in graph.nodes]:
            if (key := state_key(name, part)) not in self.weights:
                continue
            size, stored = self.weights[key].shape, groups.get(f"{name}/{dataset}")
            shape = (*size[1::-1], *size[2:])  # ZNN has the inputs first
            if name in net.unseeded or (name in net.optional and not _fits(stored, shape)):
                declined.append(name)
            elif stored is None:
                missing.append(name)
            elif _fits(stored, shape):
                loaded[key] = self._decode(name, stored, shape)
                if _fits(momentum := groups.get(f"{name}/momentum_vol"), shape):
                    self.momenta[key] = self._decode(name, momentum, shape)
            else:
                found = format_shape(getattr(stored, "shape", None) or ()) or "no"
                raise InputError(
                    f'{path} has {found} values for "{name}", where the net needs {format_shape(shape)} '
                    'numbers. Name the checkpoint of this net, or give that group "seeding 0".'
                )
        layers = [name for name in groups if f"{name}/filters" in groups or f"{name}/biases" in groups]
        surplus = ", ".join(name for name in layers if name not in graph.nodes and name not in graph.edges)
        if not loaded:
            raise InputError(
                f"{path} has none of the net's layers. It holds {surplus or 'no other ZNN layers'}. "
                "Name the checkpoint of this net."
            )
        check_finite(loaded, path)
        check_finite(self.momenta, path)
        self.weights |= loaded
        mismatches = [f"it lacks {', '.join(missing)}, which would be untrained"] if missing else []
        if surplus:
            mismatches.append(f"it has {surplus}, which the net lacks")
        mismatches += _other_options(groups, [each for each in net.groups if each.name not in declined])
        self.left_out += [f"{path}: {line}" for line in mismatches]
        if declined:
            self.left_out.append(f"the weights of {', '.join(declined)}: they start untrained")
        return mismatches

    def _decode(self, name: str, stored: h5py.Dataset, shape: tuple[int, ...]) -> torch.Tensor:
        with np.errstate(over="ignore"):  # a float64 beyond float32 becomes infinite, which is refused later
            values = np.asarray(stored[()]).astype(np.float32).reshape(shape)
        if values.ndim == 1:
            return torch.from_numpy(values)
        repeat = self.translation.net.edges[name]["repeat"]
        return block_means(torch.from_numpy(decode_filters(values).copy()), repeat)

    def write(self, folder: Path, inputs: Iterable[Name | None], *, overwrite: bool) -> bool:
        """Whether the model was written, and was not there already."""
        spec, edge = self.translation.spec, self.translation.edge
        model = Model(spec, self.weights, outputs=self.translation.outputs, edge=edge)
        files = {MOMENTA: pack_tensors(self.momenta)} if self.momenta else {}
        momenta = [hashlib.sha256(content).hexdigest() for content in files.values()]
        values = {"weights": model.digest(), "spec": dump_spec(spec), "edge": edge, "momenta": momenta}
        recipe = Recipe("import-znn", 1, values=values, version_1=fingerprint(*values.values()))
        notes = {"left_out": self.left_out}
        return write_import(folder, model, recipe, inputs, overwrite=overwrite, files=files, notes=notes)


def decode_filters(filters: np.ndarray) -> np.ndarray:
    """From ZNN's `(in, out, z, y, x)` to a correlation's `(out, in, z, y, x)`.

    Whatever the shape says, the values within one of ZNN's kernels run with z fastest. And ZNN convolves,
    so each axis is reversed.
    """
    n_in, n_out, kz, ky, kx = filters.shape
    return filters.reshape(n_in, n_out, kx, ky, kz).transpose(1, 0, 4, 3, 2)[:, :, ::-1, ::-1, ::-1]


def _other_options(stored: h5py.Group, groups: list[Options]) -> Iterator[str]:
    for group, key in itertools.product(groups, _STRUCTURE):
        ours, value = group.get(key), stored.get(f"{group.name}/{key}")
        if key == "stride" and group["type"].lower() != "max_pool":
            ours = ours or "1"
        if ours and isinstance(value, h5py.Dataset) and 0 < (value.size or 0) <= 3:
            theirs = ",".join(np.ravel(value[()]).astype("S").astype(str))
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
