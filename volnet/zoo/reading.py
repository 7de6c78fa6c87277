"""A package with ONNX weights as a model, which must reproduce the package's test tensors."""

import contextlib
import hashlib
import io
import logging
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import pydantic
import yaml

from volnet.errors import InputError
from volnet.geometry import Spacing, format_shape, spacing, triple
from volnet.machine import format_bytes, usable_memory
from volnet.network.model import Model
from volnet.network.onnx_import.exported import exported_facts
from volnet.network.onnx_import.meaning import Meaning
from volnet.network.onnx_import.model import Facts, imported_model
from volnet.network.onnx_import.reading import parse_onnx
from volnet.network.onnx_import.reference import in_volnet_order
from volnet.spec.normalization import Normalization
from volnet.volumes.formats import blamed_on
from volnet.volumes.metadata import nanometres
from volnet.zoo.description import Axis, Description, Size, Tensor
from volnet.zoo.example import run_example
from volnet.zoo.preprocessing import from_steps

log = logging.getLogger(__name__)

_DESCRIPTIONS = ("rdf.yaml", "bioimageio.yaml")
_BY_HAND = "Unpack the package, and import its ONNX file with options that say how to use it."


def is_package(path: Path) -> bool:
    """A zip file, the folder that it unpacks to, or the description in that."""
    return path.is_dir() or path.suffix.lower() in (".zip", ".yaml")


class Package:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._root() as root:
            names = [path.name] if path.suffix.lower() == ".yaml" else _DESCRIPTIONS
            found = next((name for name in names if (root / name).is_file()), None)
        if not found:
            raise InputError(f"{path} is no bioimage.io package: it has no {' or '.join(_DESCRIPTIONS)}.")
        self.description = self._describe(found)
        if not (weights := self.description.weights.get("onnx")):
            raise InputError(
                f"{path} has weights only as {', '.join(self.description.weights) or 'nothing'}, which would "
                "run its code. Add ONNX weights with `bioimageio add-weights`, if you trust it."
            )
        folder = PurePosixPath(weights.source).parent
        content = self.read(weights.source, weights.sha256)
        self.net = parse_onnx(
            content, f"{path}: {weights.source}", lambda name: self.read(str(folder / name))
        )

    @contextlib.contextmanager
    def _root(self) -> Iterator[Path | zipfile.Path]:
        if self.path.suffix.lower() != ".zip" or self.path.is_dir():
            yield self.path if self.path.is_dir() else self.path.parent
            return
        with blamed_on(self.path, "it cannot be read"), zipfile.ZipFile(self.path) as file:
            if (size := sum(each.file_size for each in file.infolist())) > usable_memory():
                raise InputError(
                    f"{self.path} unpacks to {format_bytes(size)}, which is more than the memory."
                )
            # One that was unpacked and packed again has a folder around it.
            described = [name for name in file.namelist() if PurePosixPath(name).name in _DESCRIPTIONS]
            folder, slash, _ = min(described, key=len, default="").rpartition("/")
            yield zipfile.Path(file, folder + slash)

    def read(self, source: str, sha256: str | None = None) -> bytes:
        name = PurePosixPath(source.replace("\\", "/"))
        with self._root() as root:
            if name.is_absolute() or ".." in name.parts or ":" in source or not (root / str(name)).is_file():
                raise InputError(
                    f"{self.path} does not hold {source}. Download the whole package, or make one with "
                    "`bioimageio package`."
                )
            content = (root / str(name)).read_bytes()
        if sha256 and hashlib.sha256(content).hexdigest() != sha256.lower():
            raise InputError(f"{self.path}: {source} differs from its SHA-256. Download the package again.")
        return content

    def _describe(self, name: str) -> Description:
        with blamed_on(self.path, f"its {name} cannot be read"):
            try:
                description = Description.model_validate(yaml.safe_load(self.read(name)))
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                where = ".".join(map(str, first["loc"]))
                raise InputError(f"{self.path}: {where} in {name}: {first['msg']}. {_BY_HAND}") from None
        for tensor in (*description.inputs, *description.outputs):
            letters = [axis.letter for axis in tensor.axes]
            if not {"y", "x"} <= set(letters) <= set("nczyx") or len(set(letters)) < len(letters):
                raise InputError(
                    f"{self.path} has a tensor with the axes {', '.join(letters)}. volnet runs nets on "
                    "batch, channel, z, y and x."
                )
        return description

    def model(self, stated: Facts) -> Model:
        """What the user has `stated` overrules the package, once its test is passed."""
        images = list(map(self._test_tensor, self.description.inputs))
        own = replace(self._facts(images), tolerance=stated.tolerance)
        self._reproduce(model := imported_model(self.net, own), images)
        if stated == Facts():
            return model
        outputs = {
            name: replace(each, activation=each.activation or own.outputs.get(name, each).activation)
            for name, each in stated.outputs.items()
        }
        given = {key: value for key, value in vars(replace(stated, outputs=outputs)).items() if value}
        return imported_model(self.net, replace(own, **given), check=False)

    def _facts(self, images: list[np.ndarray]) -> Facts:
        if exported_facts(self.net).sizes:
            return Facts()  # volnet's own ONNX file says more, such as the thresholds and the repairs
        inputs, outputs = self.description.inputs, self.description.outputs
        if (len(inputs), len(outputs)) != (len(self.net.inputs), len(self.net.outputs)):
            raise InputError(f"{self.path} describes other inputs or outputs than its net has. {_BY_HAND}")
        halo = triple(axis.halo for axis in outputs[0].space)
        return Facts(
            axes=inputs[0].letters,
            normalization=self._normalization([image.shape[1] for image in images]),
            outputs={
                name: Meaning(activation=self._activation(tensor))
                for name, tensor in zip(self.net.outputs, outputs, strict=True)
            },
            patch=triple(map(_patch_side, inputs[0].space, images[0].shape[2:], halo)),
            halo=halo if any(halo) else None,
            voxel_size=_voxel_size(inputs[0]),
        )

    def _normalization(self, channels: list[int]) -> Normalization:
        try:
            first, *others = map(from_steps, self.description.inputs, channels)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path}: volnet lacks its preprocessing ({error}). {_BY_HAND}") from None
        if any(other != first for other in others):
            raise InputError(f"{self.path} scales each of its inputs in another way. {_BY_HAND}")
        return first

    def _activation(self, tensor: Tensor) -> str | None:
        """A last threshold is left to `segment`."""
        names = [step.id for step in tensor.postprocessing if step.id != "ensure_dtype"]
        names = names[:-1] if names[-1:] == ["binarize"] else names
        if names not in ([], ["sigmoid"], ["softmax"]):
            raise InputError(f"{self.path}: volnet lacks its postprocessing ({', '.join(names)}). {_BY_HAND}")
        return names[0] if names else None

    def _test_tensor(self, tensor: Tensor) -> np.ndarray:
        """As `(n, c, z, y, x)`."""
        if not (file := tensor.test_tensor):
            raise InputError(f"{self.path} has no test tensors, by which to check its import. {_BY_HAND}")
        with blamed_on(self.path, f"{file.source} is no array with the axes {tensor.letters}"):
            array = np.load(io.BytesIO(self.read(file.source, file.sha256)), allow_pickle=False)
            return in_volnet_order(array, tensor.letters)

    def _reproduce(self, model: Model, images: list[np.ndarray]) -> None:
        inputs, outputs = self.description.inputs, self.description.outputs
        # A 2D net's batch becomes the sections of one volume, and of a 3D net's the first is tried.
        flat = "z" not in inputs[0].letters
        given, expected = (
            [(each.swapaxes(0, 2) if flat else each)[0] for each in arrays]
            for arrays in (images, list(map(self._test_tensor, outputs)))
        )
        allowed, worst = self.description.tolerance, 0.0
        for tensor, ours, theirs in zip(outputs, run_example(model, given), expected, strict=True):
            for step in tensor.postprocessing:
                if step.id == "binarize":
                    ours = (ours > np.reshape(step.kwargs.get("threshold", np.nan), (-1, 1, 1, 1))).astype(
                        np.float32
                    )
            problem = f"has the shape {format_shape(ours.shape)}, and not {format_shape(theirs.shape)}"
            if ours.shape == theirs.shape:
                close = np.isclose(ours, theirs, allowed.relative_tolerance, allowed.absolute_tolerance)
                worst = max(worst, float(np.abs(ours - theirs).max()))
                problem = f"differs at {1 - close.mean():.2%} of the values, by up to {worst:.2g}"
                if (1 - close.mean()) * 1e6 <= allowed.mismatched_elements_per_million:
                    continue
            raise InputError(
                f"{self.path}: the output for its test input {problem}. Check the package with "
                "`bioimageio test --weight-format onnx`."
            )
        log.info("The package's test tensors are reproduced to %.1g.", worst)


def _patch_side(axis: Axis, tested: int, halo: int) -> int:
    """The tested size, enlarged where the net allows it until a patch keeps half of its side."""
    step = axis.size.step if isinstance(axis.size, Size) else 0
    return tested - (tested - max(tested, 4 * halo)) // step * step if step else tested


def _voxel_size(tensor: Tensor) -> Spacing | None:
    """A scale of 1 on every axis is the format's default, and says nothing."""
    sizes = [nanometres(f"{axis.scale:.7g}", axis.unit) for axis in tensor.space]
    is_stated = all(sizes) and any(axis.scale != 1 for axis in tensor.space)
    return spacing(size or 0 for size in sizes) if is_stated else None
