"""A model as a package: its ONNX file, a description, and a test on a generated image."""

import hashlib
import io
import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from volnet import __version__
from volnet.errors import InputError
from volnet.files.recipe import fingerprint, plain
from volnet.geometry import Box, Triple, triple
from volnet.network.model import Model
from volnet.network.onnx_export import OPSET, to_onnx
from volnet.spec.normalization import Normalization
from volnet.synthetic import generate_tissue
from volnet.zoo.example import run_example
from volnet.zoo.preprocessing import to_steps

FORMAT_VERSION = "0.5.5"  # the first that asks for no author and no licence
_EXAMPLE = (16, 64, 64)


def _digest(model: Model, credits: Mapping[str, Any]) -> bytes:
    """Stands in the zip file's comment."""
    scalings = [each.model_dump(mode="json") for each in model.normalization.values()]
    return (
        f"volnet {fingerprint(model.digest(), scalings, model.voxel_size, model.outputs, credits)}".encode()
    )


def is_package_of(path: Path, model: Model, credits: Mapping[str, Any]) -> bool:
    """Whether a file was exported from this model, and nothing has been added to it."""
    try:
        with zipfile.ZipFile(path) as file:
            return file.comment == _digest(model, credits) + b" %d" % len(file.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def to_package(model: Model, name: str, credits: Mapping[str, Any]) -> bytes:
    """`credits` are the description's `authors` and `license`, if it has any."""
    graph, files = model.spec.graph, {}
    if any(each.method == "unknown" for each in model.normalization.values()):
        raise InputError(
            "A package must say how its input is scaled, and this model does not. Import it again with "
            "--normalize, or export it as .onnx."
        )

    def add(name: str, content: bytes) -> dict[str, str]:
        files[name] = content
        return {"source": name, "sha256": hashlib.sha256(content).hexdigest()}

    def add_array(name: str, array: np.ndarray) -> dict[str, str]:
        np.save(content := io.BytesIO(), array[None])
        return add(name, content.getvalue())

    sizes = _Sizes(model)
    images = [
        _example(model.normalization[node], graph.nodes[node].channels, size)
        for node, size in graph.input_sizes(sizes.example).items()
    ]
    results = run_example(model, images)
    inputs, outputs = [], []
    for node, image in zip(graph.inputs, images, strict=True):
        steps = [step.model_dump() for step in to_steps(model.normalization[node])]
        test = add_array(f"test_{sizes.ids[node]}.npy", image)
        inputs.append(sizes.tensor(node) | {"test_tensor": test, "preprocessing": steps})
    for node, result in zip(graph.outputs, results, strict=True):
        outputs.append(sizes.tensor(node) | {"test_tensor": add_array(f"test_{sizes.ids[node]}.npy", result)})
    description = {
        "format_version": FORMAT_VERSION,
        "type": "model",
        "name": re.sub(r"[^\w() +-]", "_", f"{name[:50]} (volnet)", flags=re.ASCII),
        **credits,
        "description": "A convolutional net for 3D microscopy, exported from volnet.",
        "tags": ["3d", "segmentation", "onnx"],
        "documentation": add("README.md", _readme(model, sizes.ids).encode())["source"],
        "covers": [add("cover.png", _cover(images[0], results[0]))["source"]],
        "inputs": inputs,
        "outputs": outputs,
        "weights": {"onnx": add("weights.onnx", to_onnx(model)) | {"opset_version": OPSET}},
        "config": {"volnet": {"version": __version__}},
    }
    files["rdf.yaml"] = yaml.safe_dump(plain(description), sort_keys=False, allow_unicode=True).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as package:
        package.comment = _digest(model, credits) + b" %d" % len(files)
        for name, content in files.items():
            package.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


class _Sizes:
    """The sizes that the net takes, and the halo with which other programs' tiles have no seams."""

    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, model.spec.graph
        graph, patches = self.graph, self.graph.patches
        names = [re.sub(r"\W", "_", node.lower(), flags=re.ASCII) for node in (*graph.inputs, *graph.outputs)]
        usable = len(set(names)) == len(names) and all(re.fullmatch("[a-z].{0,31}", name) for name in names)
        ids = names if usable else [f"tensor{at}" for at in range(len(names))]
        self.ids = dict(zip((*graph.inputs, *graph.outputs), ids, strict=True))
        kept = Box.of(patches.step)
        covered = patches.cover(kept)
        reach = np.maximum(np.negative(covered.start), np.subtract(covered.stop, kept.stop))
        # A net that pads nothing may still need a larger patch than one step.
        self.halo = triple(np.where(covered.start, -(-reach // patches.step) * patches.step, 0))
        self.halo = graph.halo if graph.patch else self.halo
        patch = graph.patch or patches.round_up(kept.grow(self.halo).shape)
        self.least = patches.input_sizes(patch)[graph.inputs[0]]
        steps = -(-np.subtract(_EXAMPLE, self.least).clip(0) // graph.fit.step)
        self.example = self.least if graph.patch else triple(self.least + steps * graph.fit.step)

    def tensor(self, node: str) -> dict[str, Any]:
        channels = {"type": "channel", "channel_names": _channel_names(self.model, node)}
        axes = [{"type": "batch"}, channels, *(self._axis(node, at) for at in range(3))]
        return {"id": self.ids[node], "axes": axes, "data": {"type": "float32"}}

    def _axis(self, node: str, at: int) -> dict[str, Any]:
        graph, voxel_size, letter = self.graph, self.model.voxel_size, "zyx"[at]
        length, first = graph.fit.lengths[node][at], graph.inputs[0]
        if length.extra.denominator != 1 or not length.slope:
            raise InputError(
                f'A bioimage.io package cannot state how the size of "{node}" along {letter} follows from '
                "the input's. Export this net as .onnx."
            )
        # Readers divide by scales and round down, which is exact only with the few digits of a float32.
        scale = float(np.float32(voxel_size[at] if voxel_size else 1)) / length.slope
        axis: dict[str, Any] = {"type": "space", "id": letter, "scale": scale}
        axis["size"] = {"tensor_id": self.ids[first], "axis_id": letter, "offset": int(length.extra)}
        if node == first:
            least = self.least[at]
            axis["size"] = least if graph.patch else {"min": least, "step": graph.fit.step[at]}
        if node in graph.inputs:
            axis["concatenable"] = True
        elif self.halo[at]:
            axis["halo"] = math.ceil(self.halo[at] * graph.patches.scale(graph.outputs[0])[at] * length.slope)
        return axis | ({"unit": "nanometer"} if voxel_size else {})


def _channel_names(model: Model, node: str) -> list[str]:
    """Older readers take identifiers alone, so an offset of -1 is written m1."""
    if offsets := model.offsets.get(node):
        return ["affinity_z{}_y{}_x{}".format(*offset).replace("-", "m") for offset in offsets]
    if model.outputs.get(node, {}).get("layout") == "objects":
        return ["foreground", "depth"]
    return [f"channel{at}" for at in range(model.spec.graph.nodes[node].channels)]


def _example(scaling: Normalization, channels: int, size: Triple) -> np.ndarray:
    """Generated tissue, since a package is passed on and the training images may be private."""
    tissue = generate_tissue(_EXAMPLE, seed=0)[0].astype(np.float32)
    tissue = np.pad(
        tissue, [(0, max(n - own, 0)) for n, own in zip(size, _EXAMPLE, strict=True)], "symmetric"
    )
    image = np.stack([np.roll(tissue, 7 * at, -1)[Box.of(size).slices] for at in range(channels)])
    if scaling.measured:
        return image
    low, high = scaling.range or (-1, 1)
    mean, std = (np.reshape(each, (-1, 1, 1, 1)) for each in (scaling.mean, scaling.std))
    return (((image / 128 - 1) * std + mean) * (high - low) / 2 + (high + low) / 2).astype(np.float32)


def _cover(image: np.ndarray, result: np.ndarray) -> bytes:
    cover = Image.new("L", (512, 256))
    for at, array in enumerate((image, result)):
        section = array[0, array.shape[1] // 2]
        grey = np.interp(section, (section.min(), section.max()), (0, 255)).astype(np.uint8)
        cover.paste(Image.fromarray(grey).resize((256, 256)), (256 * at, 0))
    cover.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _readme(model: Model, ids: Mapping[str, str]) -> str:
    lines = ["# A net exported from volnet", "", "It takes images as batch, channel, z, y, x.", ""]
    for node in model.spec.graph.outputs:
        lines.append(f"- `{ids[node]}` has the channels {', '.join(_channel_names(model, node))}.")
    if model.offsets:
        lines += ["", "An affinity is near 1 where a voxel and its neighbour at that offset are one object."]
    lines += [
        "",
        "`volnet import-onnx` of this package, then `volnet predict`, gives labels.",
        "",
        "## Validation",
        "",
        "The test tensors are a generated image and the net's output for it. They check the installation,",
        "and say nothing of accuracy. Score the labels against your own with `volnet evaluate`.",
    ]
    return "\n".join(lines) + "\n"
