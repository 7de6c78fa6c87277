"""A model: a spec with its weights and all that inference needs, kept in one folder that can be moved.

PyTorch is imported only for the weights, which a command that finds its output finished never needs.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from volnet.affinities.layouts import Offsets, check_offsets
from volnet.errors import InputError
from volnet.geometry import Spacing, format_shape
from volnet.network.folder import read_file, replace_files
from volnet.network.manifest import MANIFEST, SPEC, WEIGHTS, Images, Manifest, is_model, read_manifest
from volnet.network.runtime import Runtime
from volnet.spec.dump import dump_spec, network_section
from volnet.spec.load import Spec, parse_spec
from volnet.spec.normalization import Normalization
from volnet.spec.text import decode_text
from volnet.targets import Target, predicted_target

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from volnet.network.module import Network

_IN_MANIFEST = ("normalization", "images", "voxel_size", "outputs", "engines", "edge")


@dataclass(frozen=True)
class Model:
    spec: Spec
    weights: Mapping[str, Tensor]
    """A `Network`'s state dict."""
    normalization: dict[str, Normalization] = field(default_factory=dict)
    """By input. One that is left out takes the spec's."""
    voxel_size: Spacing | None = None
    """Of the first input in training, in nm."""
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By output, the attributes to stamp on its predictions."""
    engines: dict[str, str] = field(default_factory=dict)
    """The `Network.choices` of training, which a resumed run needs to repeat bit for bit."""
    edge: str = "mirror"
    """What inference does at a volume's edge unless it is told: `mirror` or `valid`."""
    images: dict[str, Images] = field(default_factory=dict)
    """By input, for those that were trained on repaired images."""

    def __post_init__(self) -> None:
        for node in self.spec.graph.inputs:
            self.normalization.setdefault(node, self.spec.data.normalization(node))

    def network(self, runtime: Runtime) -> Network:
        """The net with these weights, in eval mode."""
        from volnet.network.build import build_network

        network = build_network(self.spec.graph, runtime)
        if runtime.device != "meta":
            network.load_state_dict(self.weights)
        return network.eval()

    def target(self, node: str) -> Target | None:
        """What an output holds, if anything says. An auxiliary target has no say in prediction."""
        stated, channels = self.spec.target.of(node), self.spec.graph.nodes[node].channels
        if stated.auxiliary:
            return None
        return predicted_target(stated, self.outputs.get(node, {}), channels, f'output "{node}" of the model')

    @property
    def offsets(self) -> dict[str, Offsets]:
        """Of each output that holds affinities."""
        stated = {node: attrs["offsets"] for node, attrs in self.outputs.items() if attrs.get("offsets")}
        return {node: check_offsets(rows, f'output "{node}" of the model') for node, rows in stated.items()}

    def digest(self) -> str:
        """Changes when the net or its weights do."""
        digest = hashlib.sha256(json.dumps(network_section(self.spec.graph)).encode())
        digest.update(
            self.weights.packed if isinstance(self.weights, _Stored) else pack_tensors(self.weights)
        )
        return digest.hexdigest()


class _Stored(Mapping[str, "Tensor"]):
    """Weights that are unpacked and checked when they are first used."""

    def __init__(self, packed: bytes, spec: Spec, name: Path) -> None:
        self.packed, self._spec, self._name = packed, spec, name

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        _check_weights(tensors := unpack_tensors(self.packed, self._name), self._spec, self._name)
        return tensors

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """The content of a safetensors file."""
    import safetensors.torch

    return safetensors.torch.save({key: value.detach().cpu().contiguous() for key, value in tensors.items()})


def unpack_tensors(content: bytes, name: object) -> dict[str, Tensor]:
    import safetensors.torch

    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError:
        raise InputError(f"{name} is cut short or damaged. Copy the model again.") from None


def write_model(
    path: str | os.PathLike[str], model: Model, extra_files: Mapping[str, bytes] | None = None
) -> None:
    """Write or replace a model. A kill leaves either the old files or the new, `extra_files` included.

    The old model's extra files are removed. Files that others put in the folder, such as a log, stay.
    """
    folder = Path(path)
    files = {
        SPEC: dump_spec(model.spec).encode(),
        WEIGHTS: pack_tensors(model.weights),
        **(extra_files or {}),
    }
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = Manifest(files=digests, **{key: getattr(model, key) for key in _IN_MANIFEST})
    try:
        stale = read_manifest(folder).files.keys() - files.keys()
    except InputError:
        stale = set()
    replace_files(folder, files | {MANIFEST: manifest.model_dump_json(indent=2).encode() + b"\n"})
    for old in folder.iterdir():
        if old.name in stale and old.name != MANIFEST:
            old.unlink()


def read_model(path: str | os.PathLike[str], overrides: Iterable[str] = (), *, lazy: bool = False) -> Model:
    """Read and check a model, with `overrides` applied to its spec. It opens none of the training data.

    With `lazy`, weights that are as they were written with the spec wait for their first use.
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    while True:
        text, content = _read_part(folder, SPEC), _read_part(folder, WEIGHTS)
        before, manifest = manifest, read_manifest(folder)
        if before == manifest:  # or else training saved in between
            break
    spec = parse_spec(decode_text(text, folder / SPEC), folder / SPEC, overrides)
    weights: Mapping[str, Tensor] = _Stored(content, spec, folder / WEIGHTS)
    written = [manifest.files.get(name) for name in (SPEC, WEIGHTS)]
    if not lazy or written != [hashlib.sha256(each).hexdigest() for each in (text, content)]:
        weights = dict(weights)
    return Model(spec, weights, **{key: getattr(manifest, key) for key in _IN_MANIFEST})


def read_extra(path: str | os.PathLike[str], name: str) -> bytes | None:
    """One of the `extra_files` that were written with the present weights, or None."""
    folder = Path(path)
    if not is_model(folder) or name not in (files := read_manifest(folder).files):
        return None
    try:
        content = read_file(folder, name)
    except FileNotFoundError:
        return None
    if hashlib.sha256(content).hexdigest() != files[name]:
        raise InputError(
            f"{folder / name} is cut short or damaged. Copy the model again, or delete that file."
        )
    return content


def load_model(
    path: str | os.PathLike[str],
    *,
    engine: str = "auto",
    device: str = "cpu",
    precision: str = "float32",
    threads: int | None = None,
) -> torch.nn.Module:
    """A model folder's net, in eval mode.

    It maps a normalised `(n, c, z, y, x)` tensor to the activated output. Where a net has several inputs
    or outputs, they are dicts by node name. `threads` defaults to PyTorch's present setting.
    """
    import torch

    return read_model(path).network(Runtime(engine, device, precision, threads or torch.get_num_threads()))


def check_finite(tensors: Mapping[str, Tensor], name: object) -> None:
    from volnet.network.module import layer_of

    layers = dict.fromkeys(layer_of(key) for key, value in tensors.items() if not value.isfinite().all())
    if layers:
        raise InputError(
            f"{name} holds NaN or infinite values in {', '.join(layers)}, so its training had diverged. "
            "Use an earlier checkpoint."
        )


def _read_part(folder: Path, name: str) -> bytes:
    try:
        return read_file(folder, name)
    except OSError as error:
        raise InputError(f"{folder / name}: {error.strerror}. Copy the whole model folder.") from None


def _check_weights(weights: Mapping[str, Tensor], spec: Spec, name: Path) -> None:
    from volnet.network.module import Network

    expected = Network(spec.graph).state_dict()
    for key in (*expected, *weights):
        has, needs = (
            format_shape(each[key].shape) if key in each else "nothing" for each in (weights, expected)
        )
        if has != needs:
            raise InputError(
                f'{name} has {has} for "{key}", where the spec needs {needs}. '
                "Restore the net that these weights were trained for."
            )
    check_finite({key: weights[key] for key in expected}, name)
